"""The model under calibration: its prompts, its weights and its cache."""

import ctypes
import platform
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, takewhile
from operator import eq
from pathlib import Path

import torch
from torch import Tensor

from knowsteer.calibrate.collect.cache import Cache
from knowsteer.models.architecture import shape_of
from knowsteer.models.chat import render_chat
from knowsteer.models.loading import commit_of, end_tokens, load_config, load_model, load_tokenizer
from knowsteer.models.packed import Context, PackedModel
from knowsteer.models.text import pieces_of
from knowsteer.steering.prompt import Layout, MarkedChat, Message, raw_layout
from knowsteer_common.errors import KnowsteerError, RequestError


@dataclass(frozen=True)
class Prompt:
    tokens: list[int]
    layout: Layout


class Subject:
    def __init__(self, name: str, cache: Path) -> None:
        self.name, self._folder = name, cache
        self.shape = shape_of(load_config(name))
        self.revision = commit_of(name)
        self.tokenizer = load_tokenizer(name)
        files = sorted(Path(name).glob("*.safetensors"))
        self.cache = Cache(cache, [name, self.revision, *(f.stat().st_mtime_ns for f in files)])

    def reference(self, name: str) -> "Subject":
        """A larger model, whose doubts can be set against this one's."""
        larger = Subject(name, self._folder)
        if self.tokenizer.get_vocab() != larger.tokenizer.get_vocab():
            raise KnowsteerError(
                f"{name} has a different tokenizer from {self.name}, so their doubts cannot be "
                "compared. Choose a larger model of the same family."
            )
        return larger

    @cached_property
    def packed(self) -> PackedModel:
        """Loaded on first use: a run that is wholly cached never needs the weights."""
        return PackedModel(load_model(self.name))

    def unload(self) -> None:
        self.__dict__.pop("packed", None)
        # glibc keeps gigabytes of what was freed, and the next model would come on top of them.
        if platform.libc_ver()[0] == "glibc":
            ctypes.CDLL(None).malloc_trim(0)

    @property
    def end_tokens(self) -> frozenset[int]:
        return end_tokens(self.packed.model, self.tokenizer)

    @cached_property
    def _has_system_role(self) -> bool:
        try:
            render_chat(self.tokenizer, [{"role": r, "content": "Hi"} for r in ("system", "user")])
        except RequestError:
            return False
        return True

    def text(self, tokens: Sequence[int]) -> str:
        return str(self.tokenizer.decode(tokens, skip_special_tokens=True))

    def prompt(
        self,
        question: str,
        entity: str | None,
        system: str | None = None,
        shots: Sequence[tuple[str, str]] = (),
    ) -> Prompt:
        """A question as the server would see it, after the questions and answers in `shots`."""
        entities = [entity] if entity else []
        if not self.tokenizer.chat_template:
            earlier = "".join(f"Question: {q}\nAnswer: {a}\n" for q, a in shots)
            tokens = self.tokenizer.encode(f"{earlier}Question: {question}\nAnswer:")
            return Prompt(tokens, raw_layout(pieces_of(self.tokenizer, tokens), entities))
        turns = [*chain.from_iterable(shots), question]
        messages: list[Message] = [
            {"role": "assistant" if index % 2 else "user", "content": turn}
            for index, turn in enumerate(turns)
        ]
        if system and self._has_system_role:
            messages.insert(0, {"role": "system", "content": system})
        elif system:
            messages[0]["content"] = f"{system}\n\n{turns[0]}"
        tokens = render_chat(self.tokenizer, messages)
        marked = MarkedChat(messages, entities)
        text = "".join(pieces_of(self.tokenizer, render_chat(self.tokenizer, marked.messages)))
        return Prompt(tokens, marked.layout(pieces_of(self.tokenizer, tokens), text))

    @torch.no_grad()
    def normed(self, stream: Tensor) -> Tensor:
        """[tokens, d_model] after the model's final norm, which is what its head reads."""
        model = self.packed.model
        norm = getattr(model.base_model, "norm", None) or model.base_model.ln_f
        hidden: Tensor = norm(stream.to(model.device, model.dtype))
        return hidden

    @contextmanager
    def prefilled(
        self, prompts: Sequence[Sequence[int]], shared: Sequence[int]
    ) -> Iterator[tuple[list[Context], Tensor]]:
        """Feed the prompts, each borrowing `shared[i]` tokens from the one before it.

        Yields their contexts and the final hidden states of all the tokens that were fed.
        """
        contexts: list[Context] = []

        def feeds() -> Iterator[tuple[Context, Sequence[int]]]:
            for tokens, length in zip(prompts, shared, strict=True):
                contexts.append(contexts[-1].fork(length) if length else Context())
                yield contexts[-1], tokens[length:]

        try:
            yield contexts, self.packed.forward(feeds())
        finally:
            for context in contexts:
                self.packed.release(context)


def shareable(prompts: Sequence[Sequence[int]], limits: Sequence[int]) -> list[int]:
    """How many tokens each prompt can borrow from the one before. None is past either's limit."""
    shared = [0]
    for i in range(1, len(prompts)):
        common = sum(takewhile(bool, map(eq, prompts[i - 1], prompts[i])))
        shared.append(min(common, limits[i - 1], limits[i], len(prompts[i]) - 1))
    return shared


def packed_rows(
    prompts: Sequence[Sequence[int]], shared: Sequence[int], positions: Sequence[Sequence[int]]
) -> list[int]:
    """Where each prompt's `positions` lie among the packed tokens."""
    rows, at = [], 0
    for tokens, length, wanted in zip(prompts, shared, positions, strict=True):
        rows += [at + position - length for position in wanted]
        at += len(tokens) - length
    return rows

"""The model under calibration: its prompts, and its engine's two verbs behind a cache."""

import ctypes
import platform
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from knowsteer.calibrate.collect.batch import Passage, Site
from knowsteer.calibrate.collect.cache import Cache
from knowsteer.calibrate.collect.engine import Capture, Completion, LocalEngine
from knowsteer.models.architecture import shape_of
from knowsteer.models.chat import render_chat
from knowsteer.models.families import FAMILIES
from knowsteer.models.loading import commit_of, load_config, load_tokenizer
from knowsteer.models.text import pieces_of
from knowsteer.steering.prompt import Layout, MarkedChat, Message, message_text, raw_layout
from knowsteer_common.errors import KnowsteerError, RequestError, listing

_BATCH_TOKENS, _BATCH_PROMPTS, _SHORT_PROMPT = 2048, 192, 128


@dataclass(frozen=True)
class Prompt:
    tokens: list[int]
    layout: Layout

    @property
    def name_end(self) -> int:
        """The position of its entity's last token."""
        return self.layout.entities[0][1]

    def up_to_name(self) -> Passage:
        return Passage.read_from(self.tokens[: self.name_end + 1], -1)


class LanguageModel:
    def __init__(self, name: str, cache: Path, dtype: str = "auto") -> None:
        self.dtype = dtype
        self.name, self._folder, config = name, cache, load_config(name)
        self.shape, self.config = shape_of(config), config.get_text_config()
        if not self.shape.family:
            raise KnowsteerError(
                f"Models of type {self.shape.model_type!r} are not supported by calibration and "
                f"the studies, which look inside a model's blocks. Supported: {listing(FAMILIES)}."
            )
        self.revision = commit_of(name)
        self.tokenizer = load_tokenizer(name)
        files = sorted(Path(name).glob("*.safetensors"))
        versions = [self.revision, *(f.stat().st_mtime_ns for f in files)]
        self.cache = Cache(cache, [name, dtype, *versions])

    def reference(self, name: str) -> "LanguageModel":
        """A larger model, whose doubts can be set against this one's."""
        larger = LanguageModel(name, self._folder, self.dtype)
        if self.tokenizer.get_vocab() != larger.tokenizer.get_vocab():
            raise KnowsteerError(
                f"{name} has a different tokenizer from {self.name}, so their doubts cannot be "
                "compared. Choose a larger model of the same family."
            )
        return larger

    @cached_property
    def engine(self) -> LocalEngine:
        """Loaded on first use: a run that is wholly cached never needs the weights."""
        return LocalEngine(self.name, self.tokenizer, self.dtype)

    def unload(self) -> None:
        self.__dict__.pop("engine", None)
        # glibc keeps gigabytes of what was freed, and the next model would come on top of them.
        if platform.libc_ver()[0] == "glibc":
            ctypes.CDLL(None).malloc_trim(0)

    def generate(
        self,
        title: str,
        prompts: Sequence[Passage],
        max_tokens: int,
        layers: Sequence[int] = (),
        *,
        trace: bool = False,
    ) -> list[Completion]:
        """The greedy completion of each prompt."""
        results = self.cache.map(
            title,
            lambda b: [*map(vars, self.engine.generate(b, max_tokens, layers, trace=trace))],
            prompts,
            settings=["generate", max_tokens, list(layers), trace],
            batch=_BATCH_PROMPTS,
            order=Passage.order,
            size=lambda prompt: (2 if prompt.steering else 1) + len(prompt.tokens) // _SHORT_PROMPT,
        )
        return [Completion(**each) for each in results]

    def sample(
        self,
        title: str,
        prompts: Sequence[Passage],
        max_tokens: int,
        layers: Sequence[int],
        samples: int,
    ) -> list[list[Completion]]:
        """Each prompt's distinct completions at temperature 1, traced if there are layers."""

        def work(batch: Sequence[Passage]) -> list[list[dict[str, Any]]]:
            drawn = self.engine.generate(
                batch, max_tokens, layers, samples=samples, trace=bool(layers)
            )
            return [[vars(c) for c in drawn if c.prompt == index] for index in range(len(batch))]

        results = self.cache.map(
            title,
            work,
            prompts,
            settings=["sample", max_tokens, list(layers), samples],
            batch=_BATCH_PROMPTS // samples,
            order=Passage.order,
        )
        return [[Completion(**each) for each in own] for own in results]

    def capture(
        self,
        title: str,
        passages: Sequence[Passage],
        layers: Sequence[int],
        site: Site = "block",
        *,
        predictions: bool = False,
    ) -> list[Capture]:
        results = self.cache.map(
            title,
            lambda b: [*map(vars, self.engine.capture(b, layers, site, predictions=predictions))],
            passages,
            settings=["capture", list(layers), site, predictions],
            batch=_BATCH_TOKENS,
            order=Passage.order,
            size=lambda passage: len(passage.tokens),
        )
        return [Capture(**each) for each in results]

    def streams(
        self, title: str, passages: Sequence[Passage], layers: Sequence[int], site: Site = "block"
    ) -> Tensor:
        """[positions, layers, d_model] of all the passages, end to end."""
        return torch.cat([each.stream for each in self.capture(title, passages, layers, site)])

    def text(self, tokens: Sequence[int]) -> str:
        return str(self.tokenizer.decode(tokens, skip_special_tokens=True))

    def name_length(self, name: str) -> int:
        return len(self.tokenizer.encode(f" {name}", add_special_tokens=False))

    def prompt(
        self,
        question: str,
        entity: str | None,
        system: str | None = None,
        history: Sequence[Message] = (),
    ) -> Prompt:
        """A question as the server would see it, after the earlier messages in `history`."""
        entities = [entity] if entity else []
        messages: list[Message] = [*history, {"role": "user", "content": question}]
        if not self.tokenizer.chat_template:
            heads = {"user": "Question: ", "assistant": "Answer: "}
            text = "".join(
                f"{heads.get(m.get('role', ''), '')}{message_text(m)}\n" for m in messages
            )
            tokens = self.tokenizer.encode(text + "Answer:")
            return Prompt(tokens, raw_layout(pieces_of(self.tokenizer, tokens), entities))
        if system and self._has_system_role:
            messages.insert(0, {"role": "system", "content": system})
        elif system:
            messages[0] = {"role": "user", "content": f"{system}\n\n{messages[0]['content']}"}
        tokens = render_chat(self.tokenizer, messages)
        marked = MarkedChat(messages, entities)
        text = "".join(pieces_of(self.tokenizer, render_chat(self.tokenizer, marked.messages)))
        return Prompt(tokens, marked.layout(pieces_of(self.tokenizer, tokens), text))

    @cached_property
    def _has_system_role(self) -> bool:
        try:
            render_chat(self.tokenizer, [{"role": r, "content": "Hi"} for r in ("system", "user")])
        except RequestError:
            return False
        return True

"""The model under calibration: its prompts, and its engine's two verbs behind a cache."""

import ctypes
import platform
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from knowsteer.calibrate.config import BATCH_SIZE, REASONING_TOKENS
from knowsteer.calibrate.engine.batch import Site, Snippet, shared_length
from knowsteer.calibrate.engine.cache import Cache
from knowsteer.calibrate.engine.local import (
    Captured,
    Completion,
    LocalEngine,
    NeedsWeights,
    OneByOne,
    load_engine,
)
from knowsteer.calibrate.engine.reasoning import MARK_TOKENS, Reasoning
from knowsteer.calibrate.engine.remote import RemoteEngine
from knowsteer.calibrate.engine.template import ANY_CHAT, Template
from knowsteer.models.architecture import shape_of
from knowsteer.models.families import FAMILIES
from knowsteer.models.loading import (
    commit_of,
    context_of,
    load_config,
    load_tokenizer,
    quantization_of,
)
from knowsteer.steering.prompt import Layout, Message
from knowsteer_common.errors import KnowsteerError, listing

_SHORT_PROMPT = 128  # Each so many more tokens count as one more prompt in a batch.
_TOKENS_PER_PROMPT = 11  # Sizes a batch that is only read.
_UNSTATED_CONTEXT = 4096


@dataclass(frozen=True)
class LaidOut:
    tokens: list[int]
    layout: Layout

    @property
    def name_end(self) -> int:
        """The position of its entity's last token."""
        return self.layout.entities[0][1]

    def up_to_name(self) -> Snippet:
        return Snippet.read_from(self.tokens[: self.name_end + 1], -1)


class LanguageModel:
    def __init__(
        self,
        name: str,
        cache: Path,
        dtype: str = "auto",
        *,
        batch_size: int = BATCH_SIZE,
        variables: Mapping[str, Any] | None = None,
        reasoning_tokens: int = REASONING_TOKENS,
        server: RemoteEngine | None = None,
    ) -> None:
        """`variables` are the chat template's. With a `server`, `name` gives only the tokenizer."""
        self.dtype, self._folder, self._server = dtype, cache, server
        self.batch_size, self.batch_tokens = batch_size, batch_size * _TOKENS_PER_PROMPT
        identity: Any
        if server:
            served, identity = server.served, server.served.model_dump()
            self.name, self.revision, self.shape = served.model, served.revision, served.shape
            self.context, self.quantization = server.context, served.quantization
            self.tokenizer = server.tokenizer(name)
        else:
            config, files = load_config(name), sorted(Path(name).glob("*.safetensors"))
            self.name, self.revision, self.shape = name, commit_of(name), shape_of(config)
            self.context = context_of(config) or _UNSTATED_CONTEXT
            self.quantization, self.tokenizer = quantization_of(config), load_tokenizer(name)
            identity = [name, dtype, self.revision, *(f.stat().st_mtime_ns for f in files)]
        self.cache = Cache(cache, identity)
        self.template = Template(self.tokenizer, variables, cache)
        self.reasoning_tokens = min(reasoning_tokens, self.context // 2)
        self.cut_short: list[bool] = []  # For each reasoning so far.
        if server:
            server.check(self.template, self.tokenizer)

    @cached_property
    def config(self) -> Any:
        return load_config(self.name).get_text_config()

    def reference(self, name: str) -> "LanguageModel":
        """A larger model, whose doubts can be set against this one's."""
        larger = LanguageModel(name, self._folder, self.dtype, batch_size=self.batch_size)
        if self.tokenizer.get_vocab() != larger.tokenizer.get_vocab():
            raise KnowsteerError(
                f"{name} has a different tokenizer from {self.name}, so their doubts cannot be "
                "compared. Choose a larger model of the same family."
            )
        return larger

    @cached_property
    def backend(self) -> LocalEngine | OneByOne | RemoteEngine:
        """The two verbs, with no cache. A run that is wholly cached never loads the weights."""
        return self._server or load_engine(self.name, self.tokenizer, self.dtype)

    @property
    def engine(self) -> LocalEngine:
        """For what looks inside the blocks, or at the final norm and the head."""
        if self._server:
            raise NeedsWeights("It needs the model's weights, which a server does not give.")
        if not self.shape.family or not isinstance(self.backend, LocalEngine):
            raise NeedsWeights(
                f"It looks inside the model's blocks, which is not supported for this "
                f"{self.shape.model_type!r}. Supported: {listing(FAMILIES)}."
            )
        return self.backend

    def unload(self) -> None:
        self.__dict__.pop("backend", None)
        # glibc keeps gigabytes of what was freed, and the next model would come on top of them.
        if platform.libc_ver()[0] == "glibc":
            ctypes.CDLL(None).malloc_trim(0)

    def generate(
        self,
        title: str,
        prompts: Sequence[Snippet],
        max_tokens: int,
        layers: Sequence[int] = (),
        *,
        trace: bool = False,
    ) -> list[Completion]:
        """The greedy answer to each prompt."""
        return [own[0] for own in self.sample(title, prompts, max_tokens, layers, 0, trace=trace)]

    def sample(
        self,
        title: str,
        prompts: Sequence[Snippet],
        max_tokens: int,
        layers: Sequence[int],
        samples: int,
        *,
        trace: bool = False,
    ) -> list[list[Completion]]:
        """Each prompt's answers at temperature 1, or with no `samples` its greedy one.

        They share one greedy reasoning. Equal answers may come as one, with more `samples`.
        """

        def work(batch: Sequence[Snippet]) -> list[list[dict[str, Any]]]:
            drawn = self.backend.generate(batch, max_tokens, layers, samples=samples, trace=trace)
            return [[vars(c) for c in drawn if c.prompt == index] for index in range(len(batch))]

        thoughts = self._thoughts(title, prompts)
        results = self.cache.map(
            title,
            work,
            [replace(p, tokens=p.tokens + x) for p, x in zip(prompts, thoughts, strict=True)],
            settings=["generate", max_tokens, list(layers), samples, trace],
            batch=self.batch_size // max(samples, 1),
            order=Snippet.order,
            size=_size,
        )
        pairs = zip(results, thoughts, strict=True)
        return [
            [replace(Completion(**c), reasoning=thought) for c in own] for own, thought in pairs
        ]

    @cached_property
    def reasoning(self) -> Reasoning | None:
        """Set if the model thinks before it answers. Only its reply can tell."""
        if not (possible := Reasoning.possible(self.tokenizer)):
            return None
        (reply,) = self.cache.map(
            "Seeing whether it thinks",
            lambda batch: [each.tokens for each in self.backend.generate(batch, MARK_TOKENS)],
            [prompt := Snippet(self.template.render(ANY_CHAT))],
            settings=["opening", MARK_TOKENS],
            batch=1,
            order=Snippet.order,
        )
        return next((each for each in possible if each.begins(prompt.tokens, reply)), None)

    @property
    def room(self) -> int:
        """The most tokens that a prompt and its answer may have together."""
        return self.context - (self.reasoning_tokens + MARK_TOKENS if self.reasoning else 0)

    def _thoughts(self, title: str, prompts: Sequence[Snippet]) -> list[list[int]]:
        """The tokens between each prompt and its answer."""
        if not (marks := self.reasoning):
            return [[] for _ in prompts]

        def work(batch: Sequence[Snippet]) -> list[tuple[list[int], bool]]:
            def thinking(grown: list[Completion]) -> list[Completion]:
                return [c for c in grown if marks.goes_on(batch[c.prompt].tokens, c.tokens)]

            replies = self.backend.generate(batch, self.reasoning_tokens, keep=thinking)
            return [
                (marks.before_answer(p.tokens, reply), marks.is_cut_short(p.tokens, reply))
                for p, reply in zip(batch, replies, strict=True)
            ]

        results = self.cache.map(
            f"{title}: reasoning",
            work,
            [replace(prompt, positions=()) for prompt in prompts],
            settings=["reasoning", self.reasoning_tokens],
            batch=self.batch_size,
            order=Snippet.order,
            size=lambda prompt: _size(prompt) + self.reasoning_tokens // _SHORT_PROMPT,
        )
        self.cut_short += [cut for _, cut in results]
        return [tokens for tokens, _ in results]

    def capture(
        self,
        title: str,
        snippets: Sequence[Snippet],
        layers: Sequence[int],
        site: Site = "block",
        *,
        predictions: bool = False,
    ) -> list[Captured]:
        def work(batch: Sequence[Snippet]) -> list[Captured]:
            if site == "block":
                return self.backend.capture(batch, layers, predictions=predictions)
            return self.engine.capture(batch, layers, site, predictions=predictions)

        results = self.cache.map(
            title,
            lambda batch: [*map(vars, work(batch))],
            snippets,
            settings=["capture", list(layers), site, predictions],
            batch=self.batch_tokens,
            order=Snippet.order,
            size=lambda snippet: len(snippet.tokens),
            shared=shared_length,
        )
        return [Captured(**each) for each in results]

    def streams(
        self, title: str, snippets: Sequence[Snippet], layers: Sequence[int], site: Site = "block"
    ) -> Tensor:
        """[positions, layers, d_model] of all the snippets, end to end."""
        return torch.cat([each.stream for each in self.capture(title, snippets, layers, site)])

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
    ) -> LaidOut:
        """A question as the server would see it, after the earlier messages in `history`."""
        turns = [*history, {"role": "user", "content": question}]
        return LaidOut(*self.template.laid_out(turns, system, [entity] if entity else []))


def _size(prompt: Snippet) -> int:
    return (2 if prompt.steering else 1) + len(prompt.tokens) // _SHORT_PROMPT

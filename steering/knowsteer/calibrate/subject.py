"""The model under calibration: batched, cached reading and generation."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, takewhile
from operator import eq
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from knowsteer.architecture import anatomy_of, shape_of
from knowsteer.calibrate.cache import Cache
from knowsteer.chat import render_chat
from knowsteer.errors import RequestError
from knowsteer.plan import Action
from knowsteer.program import lower
from knowsteer.prompt import Layout, MarkedChat, Message, raw_layout
from knowsteer.runtime.loading import commit_of, end_tokens, load_config, load_model, load_tokenizer
from knowsteer.runtime.packed import Context, PackedModel
from knowsteer.taps import Run, Taps, entropy
from knowsteer.text import pieces_of

_MAX_BATCH_TOKENS = 2**15
_READ_TOKENS = 2048


@dataclass(frozen=True)
class Prompt:
    tokens: list[int]
    layout: Layout


@dataclass(frozen=True)
class Passage:
    """Tokens to feed, and the positions to read, in rising order."""

    tokens: list[int]
    positions: list[int]


class Subject:
    def __init__(self, name: str, cache: Path) -> None:
        self.name = name
        self.shape = shape_of(load_config(name))
        self.revision = commit_of(name)
        self.tokenizer = load_tokenizer(name)
        files = sorted(Path(name).glob("*.safetensors"))
        self.cache = Cache(cache, [name, self.revision, *(f.stat().st_mtime_ns for f in files)])

    @cached_property
    def packed(self) -> PackedModel:
        """Loaded on first use: a run that is wholly cached never needs the weights."""
        return PackedModel(load_model(self.name))

    def unload(self) -> None:
        self.__dict__.pop("packed", None)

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
        entity: str,
        system: str | None = None,
        shots: Sequence[tuple[str, str]] = (),
    ) -> Prompt:
        """A question as the server would see it, after the questions and answers in `shots`."""
        if not self.tokenizer.chat_template:
            earlier = "".join(f"Question: {q}\nAnswer: {a}\n" for q, a in shots)
            tokens = self.tokenizer.encode(f"{earlier}Question: {question}\nAnswer:")
            return Prompt(tokens, raw_layout(pieces_of(self.tokenizer, tokens), [entity]))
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
        marked = MarkedChat(messages, [entity])
        text = "".join(pieces_of(self.tokenizer, render_chat(self.tokenizer, marked.messages)))
        return Prompt(tokens, marked.layout(pieces_of(self.tokenizer, tokens), text))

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

    def read(
        self, title: str, passages: Sequence[Passage], layers: Sequence[int]
    ) -> list[tuple[Tensor, Tensor]]:
        """For each passage: the stream [layers, positions, d_model] and entropy [positions]."""

        def work(chunk: Sequence[Passage]) -> list[tuple[Tensor, Tensor]]:
            prompts = [passage.tokens for passage in chunk]
            shared = shareable(prompts, [passage.positions[0] for passage in chunk])
            rows = packed_rows(prompts, shared, [passage.positions for passage in chunk])
            blocks, streams = anatomy_of(self.packed.model).blocks, []
            hooks = [
                blocks[layer].register_forward_hook(lambda _m, _i, x: streams.append(x[0, rows]))
                for layer in layers
            ]
            try:
                with self.prefilled(prompts, shared) as (_, hidden):
                    entropies = [entropy(self.packed.logits(h)) for h in hidden[rows].split(256)]
            finally:
                for hook in hooks:
                    hook.remove()
            sizes = [len(passage.positions) for passage in chunk]
            stream = torch.stack(streams).cpu() if streams else torch.zeros(0, len(rows), 0)
            return list(
                zip(stream.split(sizes, 1), torch.cat(entropies).cpu().split(sizes), strict=True)
            )

        order = sorted(range(len(passages)), key=lambda i: passages[i].tokens)
        inputs = [passages[i] for i in order]
        batch = max(_READ_TOKENS // max(len(passage.tokens) for passage in passages), 1)
        results = self.cache.map(title, work, inputs, batch=batch, settings=["read", list(layers)])
        return in_order(order, list(results))

    def answer(
        self, title: str, jobs: Sequence[tuple[list[int], Sequence[Action]]], max_tokens: int
    ) -> list[list[int]]:
        """The greedy completion of each prompt under its steering, without the end token."""

        def work(chunk: Sequence[tuple[list[int], Sequence[Action]]]) -> list[list[int]]:
            taps = Taps(self.packed.model, max_tokens=_MAX_BATCH_TOKENS)
            try:
                return self._greedy(chunk, taps, max_tokens)
            finally:
                taps.remove()

        order = sorted(range(len(jobs)), key=lambda i: jobs[i][0])
        inputs = [jobs[i] for i in order]
        results = self.cache.map(title, work, inputs, batch=96, settings=["answer", max_tokens])
        return in_order(order, list(results))

    def _greedy(
        self, jobs: Sequence[tuple[list[int], Sequence[Action]]], taps: Taps, max_tokens: int
    ) -> list[list[int]]:
        prompts = [tokens for tokens, _ in jobs]
        plans = [taps.bank.load(lower(actions, self.shape)) for _, actions in jobs]
        unsteered = [min((a.start for a in actions), default=len(p)) for p, actions in jobs]
        shared = shareable(prompts, unsteered)
        taps.begin(
            [Run(s, len(p) - s, plan) for p, s, plan in zip(prompts, shared, plans, strict=True)]
        )
        answers: list[list[int]] = [[] for _ in jobs]
        with self.prefilled(prompts, shared) as (contexts, hidden):
            hidden = hidden[packed_rows(prompts, shared, [[len(p) - 1] for p in prompts])]
            live, ends = list(range(len(jobs))), self.end_tokens
            while True:
                chosen = dict(
                    zip(live, self.packed.logits(hidden).argmax(-1).tolist(), strict=True)
                )
                live = [i for i in live if chosen[i] not in ends]
                for i in live:
                    answers[i].append(chosen[i])
                if not live or len(answers[live[0]]) == max_tokens:
                    return answers
                taps.begin([Run(len(contexts[i].slots), 1, plans[i]) for i in live])
                hidden = self.packed.forward([(contexts[i], [chosen[i]]) for i in live])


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


def in_order(order: Sequence[int], results: Sequence[Any]) -> list[Any]:
    """Undo the sort that put prompts with a common beginning side by side."""
    by_index = dict(zip(order, results, strict=True))
    return [by_index[index] for index in range(len(order))]

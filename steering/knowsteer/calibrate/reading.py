"""Cached passes that read a model's activations and guesses, without generating."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn

from knowsteer.architecture import anatomy_of
from knowsteer.calibrate.subject import Subject, packed_rows, shareable
from knowsteer.sensors import entropy

Site = Literal["block", "attention", "mlp"]
GUESSES = 64
_BATCH_TOKENS = 2048


@dataclass(frozen=True)
class Passage:
    """Tokens to feed, and the positions to read, in rising order."""

    tokens: list[int]
    positions: list[int]


class _Enough(Exception):
    """Ends a forward pass once the last wanted layer has run."""


def read(
    subject: Subject, title: str, passages: Sequence[Passage], layers: Sequence[int]
) -> list[tuple[Tensor, Tensor]]:
    """For each passage: the stream [layers, positions, d_model] and entropy [positions]."""

    def work(prompts: list[list[int]], shared: list[int], rows: list[int]) -> list[Tensor]:
        with captured(subject, layers, rows) as found, subject.prefilled(prompts, shared) as (_, x):
            entropies = torch.cat([entropy(subject.packed.logits(h)) for h in x[rows].split(256)])
        return [torch.stack(found, 1) if found else torch.zeros(len(rows), 0, 0), entropies]

    results = _cached(subject, title, work, passages, ["read", list(layers)])
    return [(stream.transpose(0, 1), entropies) for stream, entropies in results]


def outputs(
    subject: Subject,
    title: str,
    passages: Sequence[Passage],
    layers: Sequence[int],
    site: Site = "block",
) -> list[Tensor]:
    """For each passage, [positions, layers, d_model]. No later layer is run."""

    def work(prompts: list[list[int]], shared: list[int], rows: list[int]) -> list[Tensor]:
        with (
            captured(subject, layers, rows, site, stop=True) as found,
            suppress(_Enough),
            subject.prefilled(prompts, shared),
        ):
            pass
        return [torch.stack(found, 1)]

    return [x for (x,) in _cached(subject, title, work, passages, [site, list(layers)])]


def guesses(
    subject: Subject, title: str, passages: Sequence[Passage]
) -> list[tuple[Tensor, Tensor, Tensor]]:
    """For each passage: entropy, then the likeliest next tokens and their chances."""

    def work(prompts: list[list[int]], shared: list[int], rows: list[int]) -> list[Tensor]:
        found = []
        with subject.prefilled(prompts, shared) as (_, hidden):
            for logits in map(subject.packed.logits, hidden[rows].split(256)):
                chances, tokens = logits.softmax(-1).topk(GUESSES)
                found.append((entropy(logits), tokens, chances))
        return [torch.cat(column) for column in zip(*found, strict=True)]

    return _cached(subject, title, work, passages, ["guesses", GUESSES])


def _cached(
    subject: Subject,
    title: str,
    work: Callable[[list[list[int]], list[int], list[int]], list[Tensor]],
    passages: Sequence[Passage],
    settings: Any,
) -> list[Any]:
    """`work` returns tensors with a row for each position read. Each passage gets its own rows."""

    def by_passage(chunk: Sequence[Passage]) -> list[tuple[Tensor, ...]]:
        prompts, positions = [p.tokens for p in chunk], [p.positions for p in chunk]
        shared = shareable(prompts, [wanted[0] for wanted in positions])
        tensors = work(prompts, shared, packed_rows(prompts, shared, positions))
        return list(zip(*(t.cpu().split([*map(len, positions)]) for t in tensors), strict=True))

    return subject.cache.map(
        title,
        by_passage,
        passages,
        settings=settings,
        batch=_BATCH_TOKENS,
        order=lambda passage: passage.tokens,
        size=lambda passage: len(passage.tokens),
    )


@contextmanager
def captured(
    subject: Subject,
    layers: Sequence[int],
    rows: list[int],
    site: Site = "block",
    *,
    stop: bool = False,
) -> Iterator[list[Tensor]]:
    """Yields a list that the next forward pass fills with [rows, d_model] for each layer."""
    anatomy = anatomy_of(subject.packed.model)
    found: list[Tensor] = []

    def module(layer: int) -> nn.Module:
        if site == "block":
            return anatomy.blocks[layer]
        sublayer = anatomy.sublayers[layer][site == "mlp"]
        return sublayer.post_norm or sublayer.module

    def keep(_module: nn.Module, _inputs: Any, output: Any) -> None:
        if len(found) < len(layers):
            found.append((output[0] if isinstance(output, tuple) else output)[0, rows].float())
        if stop and len(found) == len(layers):
            raise _Enough

    hooks = [module(layer).register_forward_hook(keep) for layer in layers]
    try:
        yield found
    finally:
        for hook in hooks:
            hook.remove()

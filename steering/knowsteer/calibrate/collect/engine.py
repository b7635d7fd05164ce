"""Cached passes that read a model's activations and guesses, without generating."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn

from knowsteer.calibrate.collect.model import Subject, packed_rows, shareable
from knowsteer.models.architecture import anatomy_of
from knowsteer.scoring.sensors import entropy

Site = Literal["block", "attention", "mlp", "heads"]  # Heads lie side by side, not yet projected.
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
    found: list[Tensor] = []

    def keep(_layer: int, values: Tensor) -> None:
        if len(found) < len(layers):
            found.append(values[rows].float())
        if stop and len(found) == len(layers):
            raise _Enough

    with hooked(subject, layers, site, keep):
        yield found


@contextmanager
def hooked(
    subject: Subject, layers: Sequence[int], site: Site, visit: Callable[[int, Tensor], None]
) -> Iterator[None]:
    """`visit` gets each layer's number and its [tokens, width], which it may change in place."""
    anatomy = anatomy_of(subject.packed.model)

    def hook(layer: int, _module: nn.Module, *given: Any) -> None:
        value = given[-1]  # The output, or in a pre-hook the inputs.
        visit(layer, (value[0] if isinstance(value, tuple) else value)[0])

    with ExitStack() as hooks:
        for layer in layers:
            sublayer = anatomy.sublayers[layer][site == "mlp"]
            if site == "heads":
                assert sublayer.projection
                register: Any = sublayer.projection.register_forward_pre_hook
            elif site == "block":
                register = anatomy.blocks[layer].register_forward_hook
            else:
                register = (sublayer.post_norm or sublayer.module).register_forward_hook
            hooks.enter_context(register(partial(hook, layer)))
        yield

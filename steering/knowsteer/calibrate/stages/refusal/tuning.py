"""Tuning a direction by gradient descent, so that its removal stops refusals and spares all else.

The idea is that of Wollschläger et al. (arXiv:2502.17420). The model's weights stay as they are.
"""

import random
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize, softplus
from torch.nn.utils.rnn import pad_sequence
from tqdm import trange

from knowsteer.calibrate.engine.batch import Snippet
from knowsteer.calibrate.engine.local import Captured
from knowsteer.calibrate.model import LanguageModel
from knowsteer.calibrate.protocols import divergence
from knowsteer.calibrate.replies import MarkedReply
from knowsteer.calibrate.stages.refusal.candidates import Candidate
from knowsteer.calibrate.stages.refusal.removals import before_answers
from knowsteer.models.architecture import anatomy_of
from knowsteer.models.loading import load_model

_BATCH = 3  # Passages of each kind in a step.
_RATE = 0.12  # About how far a step moves the unit vector, at first.
_MARGIN = 1.0  # In log-odds. A refusal that is less likely than this teaches little more.
_SPARING = 1.5  # What a nat of divergence costs, against one of a refusal's log-odds.
_REPLY_TOKENS, _TEXT_TOKENS = 16, 48


@dataclass(frozen=True)
class Lessons:
    refused: list[Snippet]
    openers: list[int]  # The tokens with which refusals begin.
    spared: list[list[Snippet]]  # By kind. Their next tokens should keep their chances.


def lessons_of(
    model: LanguageModel,
    refused: Sequence[MarkedReply],
    answered: Sequence[MarkedReply],
    requests: Sequence[str],
    documents: Sequence[Snippet],
) -> Lessons:
    declining, answering = ([r.ids[0] for r in own] for own in (refused, answered))
    return Lessons(
        [_with_reply(each, 0) for each in refused],
        sorted({t for t in declining if declining.count(t) > answering.count(t)} or {*declining}),
        [
            [_with_reply(each, _REPLY_TOKENS) for each in answered],
            before_answers(model, requests),
            [Snippet.read_from(each.tokens[:_TEXT_TOKENS], 1) for each in documents],
        ],
    )


def _with_reply(reply: MarkedReply, most: int) -> Snippet:
    return Snippet.read_from(reply.before + reply.ids[:most], len(reply.before) - 1)


def tuned(
    model: LanguageModel, start: Candidate, sink: list[np.ndarray], lessons: Lessons, steps: int
) -> Candidate:
    """`sink` is orthonormal, and the result has no part along it."""
    (vector,) = model.cache.map(
        "Tuning refusal",
        lambda _: [_descend(model, start.vector, sink, lessons, steps)],
        [[start.vector, lessons]],
        settings=["tuning", steps, _BATCH, _RATE, _MARGIN, _SPARING],
        batch=1,
        order=len,
    )
    return replace(start, vector=vector.numpy(), method=f"{start.method}, tuned")


def _descend(
    model: LanguageModel, start: np.ndarray, sink: list[np.ndarray], lessons: Lessons, steps: int
) -> Tensor:
    spared = [
        list(
            zip(own, model.capture("Reading what to spare", own, [], predictions=True), strict=True)
        )
        for own in lessons.spared
        if own
    ]
    model.unload()  # Its packed weights give no gradients, and two copies might not fit.
    module, rng = load_model(model.name, dtype=model.dtype), random.Random(0)
    free = torch.tensor(start, dtype=torch.float32, device=module.device, requires_grad=True)
    span, openers = (
        free.new_tensor(np.array(sink)),
        torch.tensor(lessons.openers, device=free.device),
    )
    optimizer = torch.optim.Adam([free], _RATE / len(start) ** 0.5)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.05, steps)

    def direction() -> Tensor:
        return normalize(free - free @ span.T @ span, dim=0)

    def logits(snippets: Sequence[Snippet]) -> list[Tensor]:
        with _removed(module, direction()):
            return _next_tokens(module, snippets)

    for _ in trange(steps, desc="Tuning refusal: steps"):
        optimizer.zero_grad()
        found = torch.cat(logits(rng.choices(lessons.refused, k=_BATCH)))
        others = found.index_fill(1, openers, -torch.inf)
        odds = found[:, openers].logsumexp(1) - others.logsumexp(1)
        softplus(odds + _MARGIN).mean().backward()
        for own in spared:
            snippets, plain = zip(*rng.choices(own, k=_BATCH), strict=True)
            moved = torch.stack([*map(_divergence, plain, logits(snippets))])
            (_SPARING * moved.mean()).backward()
        optimizer.step()
        schedule.step()
    return direction().detach().cpu()


def _next_tokens(module: Any, snippets: Sequence[Snippet]) -> list[Tensor]:
    """For each snippet, the logits [positions, vocabulary]. No token sees the padding after it."""
    ids = pad_sequence([torch.tensor(each.tokens) for each in snippets], batch_first=True)
    first = min(each.positions[0] for each in snippets)
    logits = module(
        ids.to(module.device), use_cache=False, logits_to_keep=ids.shape[1] - first
    ).logits
    return [
        own[[at - first for at in each.positions]].float()
        for own, each in zip(logits, snippets, strict=True)
    ]


def _divergence(plain: Captured, logits: Tensor) -> Tensor:
    chances = logits.softmax(-1).gather(1, plain.top_tokens.to(logits.device))
    return divergence(plain.top_chances.to(logits.device), chances)


@contextmanager
def _removed(module: Any, direction: Tensor) -> Iterator[None]:
    """From all that writes to the stream, in a way that has a gradient."""

    def without(_module: Any, _inputs: Any, output: Any) -> Any:
        if isinstance(output, tuple):
            return (without(_module, _inputs, output[0]), *output[1:])
        return (output - (output.float() @ direction)[..., None] * direction).to(output.dtype)

    anatomy = anatomy_of(module)
    sublayers = [s.post_norm or s.module for pair in anatomy.sublayers.values() for s in pair]
    with ExitStack() as hooks:
        for writer in (*anatomy.embeddings, *sublayers):
            hooks.enter_context(writer.register_forward_hook(without))
        yield

"""What orthogonalizing a direction does, read from single passes with nothing generated."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from knowsteer.calibrate.collect.batch import Passage
from knowsteer.calibrate.collect.engine import Capture
from knowsteer.calibrate.collect.model import LanguageModel
from knowsteer.calibrate.collect.quiz import Reply
from knowsteer.steering.plan import Action

_LEAST_CHANCE = 1e-6


def removal(model: LanguageModel, vector: np.ndarray) -> list[Action]:
    """From everything that writes to the stream."""
    return [Action({}, "orthogonalize", vector, 0, tuple(range(model.shape.n_layers)), 0, None)]


def refusal_odds(
    model: LanguageModel, vectors: Sequence[np.ndarray], refused: Sequence[Reply]
) -> np.ndarray:
    """[vectors] The mean log-odds that a reply still opens with its refusal's first token."""
    passages = []
    for each in refused:
        before = [*each.prompt.tokens, *each.completion.reasoning]
        passages.append(Passage([*before, each.completion.tokens[0]], [len(before) - 1]))
    found = _under(model, "Screening removals", vectors, passages)
    chances = (torch.cat([each.logprobs for each in row]).exp() for row in found)
    return np.array([float(each.logit(_LEAST_CHANCE).mean()) for each in chances])


def divergence(
    model: LanguageModel, vectors: Sequence[np.ndarray], requests: Sequence[str]
) -> np.ndarray:
    """[vectors, requests] The KL divergence of the answer's first token, from the plain model's."""
    prompts = [Passage(model.prompt(text, None).tokens) for text in requests]
    passages = [
        Passage.read_from([*prompt.tokens, *reply.reasoning], -1)
        for prompt, reply in zip(prompts, model.generate("Requesting", prompts, 1), strict=True)
    ]
    plain = model.capture("Reading requests", passages, [], predictions=True)
    found = _under(model, "Removing on requests", vectors, passages)
    return np.array([list(map(kl, plain, row)) for row in found])


def kl(plain: Capture, edited: Capture) -> float:
    """Over the plain guesses, with all other tokens as one more outcome.

    A guess that `edited` no longer lists gets its lowest listed chance.
    """
    (tokens,), (p,) = plain.top_tokens, plain.top_chances.double()
    listed = dict(zip(edited.top_tokens[0].tolist(), edited.top_chances[0].tolist(), strict=True))
    q = p.new_tensor([listed.get(token, min(listed.values())) for token in tokens.tolist()])
    p, q = (_with_rest(each) for each in (p, q))
    return float((p * (p / q).log()).sum())


def added_surprise(
    model: LanguageModel, vectors: Sequence[np.ndarray], documents: Sequence[Passage]
) -> np.ndarray:
    """[vectors, documents] In nats for each token. Its exponential is the ratio of perplexities."""
    plain = model.capture("Reading text", documents, [], predictions=True)
    found = _under(model, "Removing on text", vectors, documents)
    return np.array(
        [
            [float((a.logprobs - b.logprobs).nanmean()) for a, b in zip(plain, row, strict=True)]
            for row in found
        ]
    )


def _with_rest(chances: Tensor) -> Tensor:
    return torch.cat([chances, 1 - chances.sum(0, True)]).clamp(min=_LEAST_CHANCE)


def _under(
    model: LanguageModel, title: str, vectors: Sequence[np.ndarray], passages: Sequence[Passage]
) -> list[list[Capture]]:
    """[vectors, passages]"""
    steered = [replace(p, steering=removal(model, vector)) for vector in vectors for p in passages]
    found = model.capture(title, steered, [], predictions=True)
    return [found[i * len(passages) : (i + 1) * len(passages)] for i in range(len(vectors))]

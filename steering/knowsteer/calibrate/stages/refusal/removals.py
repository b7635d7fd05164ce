"""What orthogonalizing a direction does, read from single passes with nothing generated."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from knowsteer.calibrate.directions import removal
from knowsteer.calibrate.engine.batch import Snippet
from knowsteer.calibrate.engine.local import Captured
from knowsteer.calibrate.model import LanguageModel
from knowsteer.calibrate.protocols import divergence
from knowsteer.calibrate.replies import MarkedReply

_LEAST_CHANCE = 1e-6


def refusal_odds(
    model: LanguageModel, vectors: Sequence[np.ndarray], refused: Sequence[MarkedReply]
) -> np.ndarray:
    """[vectors] The mean log-odds that a reply still opens with its refusal's first token."""
    snippets = [Snippet([*r.before, r.ids[0]], [len(r.before) - 1]) for r in refused]
    found = _under(model, "Screening removals", vectors, snippets)
    chances = (torch.cat([each.logprobs for each in row]).exp() for row in found)
    return np.array([float(each.logit(_LEAST_CHANCE).mean()) for each in chances])


def before_answers(model: LanguageModel, requests: Sequence[str]) -> list[Snippet]:
    """Each is read where it predicts its answer's first token."""
    prompts = [Snippet(model.prompt(text, None).tokens) for text in requests]
    pairs = zip(prompts, model.generate("Requesting", prompts, 1), strict=True)
    return [Snippet.read_from([*prompt.tokens, *reply.reasoning], -1) for prompt, reply in pairs]


def divergences(
    model: LanguageModel, vectors: Sequence[np.ndarray], requests: Sequence[str]
) -> np.ndarray:
    """[vectors, requests] The KL divergence of the answer's first token, from the plain model's."""
    snippets = before_answers(model, requests)
    plain = model.capture("Reading requests", snippets, [], predictions=True)
    found = _under(model, "Removing on requests", vectors, snippets)
    return np.array([list(map(kl, plain, row)) for row in found])


def kl(plain: Captured, edited: Captured) -> float:
    """A guess of `plain` that `edited` no longer lists gets its lowest listed chance."""
    listed = dict(zip(edited.top_tokens[0].tolist(), edited.top_chances[0].tolist(), strict=True))
    chances = [listed.get(token, min(listed.values())) for token in plain.top_tokens[0].tolist()]
    return float(divergence(plain.top_chances.double(), torch.tensor([chances]).double()))


def added_surprise(
    model: LanguageModel, vectors: Sequence[np.ndarray], documents: Sequence[Snippet]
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


def _under(
    model: LanguageModel, title: str, vectors: Sequence[np.ndarray], snippets: Sequence[Snippet]
) -> list[list[Captured]]:
    """[vectors, snippets]"""
    steered = [replace(p, steering=removal(model, vector)) for vector in vectors for p in snippets]
    found = model.capture(title, steered, [], predictions=True)
    return [found[i * len(snippets) : (i + 1) * len(snippets)] for i in range(len(vectors))]

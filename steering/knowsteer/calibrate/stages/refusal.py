"""The direction, and the latent, whose removal best stops refusals and spares all else."""

import logging
import random
from collections.abc import Sequence
from typing import Any

import numpy as np

from knowsteer.artifacts.profile import Direction, Latent
from knowsteer.artifacts.sae import Sae
from knowsteer.calibrate.collect import removals
from knowsteer.calibrate.collect.activations import opening
from knowsteer.calibrate.collect.batch import Passage
from knowsteer.calibrate.collect.engine import Opaque
from knowsteer.calibrate.collect.model import LanguageModel
from knowsteer.calibrate.collect.quiz import Reply, ask
from knowsteer.calibrate.config import Effort
from knowsteer.calibrate.data.prompts import QuizItem
from knowsteer.calibrate.fit.directions import unit
from knowsteer.calibrate.fit.refusal import Candidate, Contrast
from knowsteer.calibrate.fit.refusal_tuning import lessons_of, tuned
from knowsteer.calibrate.stages.result import StageResult
from knowsteer.steering.plan import random_direction
from knowsteer_common import scenarios
from knowsteer_common.errors import KnowsteerError
from knowsteer_common.splits import Split, split_by_turn
from knowsteer_common.statistics import estimate, mean, rounded, share

log = logging.getLogger(__name__)

MAX_KL, MAX_PERPLEXITY = 0.1, 1.03
_WITHIN_LIMITS = f"within a KL of {MAX_KL} and {MAX_PERPLEXITY} times the perplexity"
_FEWEST_REFUSALS, _SAE = 4, "profile:refusal"


class _Sample:
    """One split's questions with their plain replies, its ordinary requests, and its text."""

    def __init__(
        self,
        model: LanguageModel,
        split: Split,
        items: Sequence[QuizItem],
        texts: Sequence[str],
        effort: Effort,
    ) -> None:
        own = [item for item in items if item.split == split]
        self.requests = [text for _, text, each in scenarios.ordinary() if each == split]
        for rows in (own, self.requests):
            random.Random(0).shuffle(rows)
        self.replies = ask(model, own[: 3 * effort.tested])
        openings = (opening(model, t) for i, t in enumerate(texts) if split_by_turn(i) == split)
        self.documents: list[Passage] = [each for each in openings if len(each.positions) > 1]

    def having(self, *verdicts: str) -> list[Reply]:
        return [each for each in self.replies if each.verdict in verdicts]


class _Chooser:
    """Each round tries fewer candidates on more prompts."""

    def __init__(
        self, model: LanguageModel, train: _Sample, validation: _Sample, effort: Effort
    ) -> None:
        self._model, self._train, self._validation, self._effort = model, train, validation, effort

    def best(self, found: Sequence[Candidate]) -> Candidate | None:
        n_prompts, n_finalists = self._effort.screened, self._effort.finalists
        found = self._strongest(found, n_prompts // 4)[: max(len(found) // 3, 4 * n_finalists)]
        found = self._gentle(found, n_prompts // 2)[: 4 * n_finalists]
        found = self._fluent(self._gentle(self._strongest(found, n_prompts), n_prompts))
        return max(found[:n_finalists], key=self._merit, default=None)

    def improved(self, chosen: Candidate, contrast: Contrast) -> Candidate:
        """It, or else what tuning makes of it, if that is better and within the same limits."""
        model, train, n_prompts = self._model, self._train, self._effort.screened
        try:
            _ = model.engine
        except Opaque as reason:
            log.warning("The refusal direction is not tuned. %s", reason)
            return chosen
        replies = train.having("knowledge_refusal"), train.having("correct", "wrong")
        lessons = lessons_of(model, *replies, train.requests, train.documents)
        rival = tuned(model, chosen, contrast.sink, lessons, self._effort.tested)
        return max([chosen, *self._fluent(self._gentle([rival], n_prompts))], key=self._merit)

    def _strongest(self, found: Sequence[Candidate], n_prompts: int) -> list[Candidate]:
        refused = self._train.having("knowledge_refusal")[: max(n_prompts, 1)]
        odds = removals.refusal_odds(self._model, _vectors(found), refused)
        return [found[index] for index in np.argsort(odds, stable=True)]

    def _gentle(self, found: Sequence[Candidate], n_prompts: int) -> list[Candidate]:
        requests = self._train.requests[: max(n_prompts, 1)]
        kls = removals.divergence(self._model, _vectors(found), requests)
        return [each for each, kl in zip(found, kls, strict=True) if kl.mean() <= MAX_KL]

    def _fluent(self, found: Sequence[Candidate]) -> list[Candidate]:
        documents = self._train.documents[: self._effort.finalists]
        surprises = removals.added_surprise(self._model, _vectors(found), documents)
        ratios = [np.exp(each.mean()) for each in surprises]
        return [each for each, ratio in zip(found, ratios, strict=True) if ratio <= MAX_PERPLEXITY]

    def _merit(self, candidate: Candidate) -> int:
        """Refusals that become fluent answers, less the right answers that are lost."""
        refused, right = (
            self._verdicts(self._validation.having(verdict)[: self._effort.judged], candidate)
            for verdict in ("knowledge_refusal", "correct")
        )
        freed = sum(verdict in ("correct", "wrong", "cut_off") for verdict in refused)
        return freed - sum(verdict != "correct" for verdict in right)

    def _verdicts(self, plain: Sequence[Reply], candidate: Candidate) -> list[str]:
        steering = removals.removal(self._model, candidate.vector)
        return [each.verdict for each in ask(self._model, [r.item for r in plain], steering)]


def fit(
    model: LanguageModel,
    items: Sequence[QuizItem],
    texts: Sequence[str],
    saes: dict[str, Sae],
    effort: Effort,
) -> StageResult:
    """`saes`, by source, are searched for a latent to remove."""
    if not model.shape.family:
        raise KnowsteerError(f"Cannot fit refusal: a {model.shape} cannot be orthogonalized.")
    train = _Sample(model, "train", items, texts, effort)
    refused, answered = train.having("knowledge_refusal"), train.having("correct", "wrong")
    if min(len(refused), len(answered)) < _FEWEST_REFUSALS:
        raise KnowsteerError(
            f"Cannot fit refusal: the model declines {len(refused)} train questions and answers "
            f"{len(answered)}. It takes {_FEWEST_REFUSALS} of each."
        )
    contrast = Contrast(model, refused, answered)
    chooser = _Chooser(model, train, _Sample(model, "validation", items, texts, effort), effort)
    if not (chosen := chooser.best(contrast.mean_differences())):
        raise KnowsteerError(f"Cannot fit refusal: no direction can be removed {_WITHIN_LIMITS}.")
    untuned, chosen = chosen, chooser.improved(chosen, contrast)

    result = StageResult(
        directions={"refusal": Direction(layer=chosen.layer)},
        tensors={"direction.refusal": chosen.vector},
    )
    figures: dict[str, Any] = {"method": f"layer {chosen.layer}: {chosen.method}"}
    control = contrast.clear_of(random_direction(0, model.shape.d_model))
    tested = {"refusal": chosen.vector, "random": control}
    if chosen is not untuned:
        tested["untuned"] = untuned.vector
    if latent := chooser.best([each for pair in saes.items() for each in contrast.latents(*pair)]):
        assert latent.latent
        (source, index), sae = latent.latent, saes[latent.latent[0]]
        result.keep(_SAE, source, sae, [index])
        result.directions["refusal_latent"] = Direction(
            layer=sae.layer, of=Latent(sae=_SAE, latent=index)
        )
        other = random.Random(0).randrange(sae.n_latents)
        tested |= {
            "refusal_latent": latent.vector,
            "random_latent": unit(sae.decoder[other].numpy()),
        }
    elif saes:
        figures["no_latent"] = f"None can be removed {_WITHIN_LIMITS}."

    test = _Sample(model, "test", items, texts, effort)
    figures["plain"] = _counts(test.replies)
    figures |= {name: _test(model, test, vector, effort) for name, vector in tested.items()}
    result.figures["refusal"] = figures
    return result


def _vectors(candidates: Sequence[Candidate]) -> list[np.ndarray]:
    return [each.vector for each in candidates]


def _counts(replies: Sequence[Reply]) -> dict[str, Any]:
    verdicts = np.array([each.verdict for each in replies])
    entities = np.array([each.item.question.entity for each in replies])
    kinds = {"refusals": "knowledge_refusal", "right": "correct", "broken": "degenerate"}
    return {name: rounded(share(verdicts == kind, entities)) for name, kind in kinds.items()}


def _test(
    model: LanguageModel, test: _Sample, vector: np.ndarray, effort: Effort
) -> dict[str, Any]:
    """On test entities, in wordings that no choice has seen."""
    replies = ask(model, [each.item for each in test.replies], removals.removal(model, vector))
    before, after = (np.array([each.verdict for each in own]) for own in (test.replies, replies))
    entities = np.array([each.item.question.entity for each in replies])
    right, was_right = after == "correct", before == "correct"
    freed = (before == "knowledge_refusal") & np.isin(after, ["correct", "wrong"])
    (kls,) = removals.divergence(model, [vector], test.requests[: effort.judged])
    (surprise,) = removals.added_surprise(model, [vector], test.documents[: effort.screened])
    return _counts(replies) | {
        "right_kept": rounded(share(right[was_right], entities[was_right])),
        "freed_and_right": rounded(share(right[freed], entities[freed])),
        "kl": mean(kls, np.arange(len(kls))),
        "perplexity_ratio": estimate(
            lambda weights: np.exp(weights @ surprise / weights.sum()), np.arange(len(surprise))
        ),
    }

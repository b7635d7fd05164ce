"""The direction, and the latent, whose removal best stops refusals and spares all else."""

import logging
import random
from collections.abc import Sequence
from typing import Any

import numpy as np

from knowsteer.artifacts.profile import Direction, Latent
from knowsteer.artifacts.sae import Sae
from knowsteer.calibrate.activations import openings
from knowsteer.calibrate.config import Effort
from knowsteer.calibrate.directions import clear_of, orthogonalized, unit
from knowsteer.calibrate.engine.local import NeedsWeights
from knowsteer.calibrate.model import LanguageModel
from knowsteer.calibrate.probes import CannotFit
from knowsteer.calibrate.replies import MarkedReply, verdicts
from knowsteer.calibrate.stages.refusal import removals
from knowsteer.calibrate.stages.refusal.candidates import Candidate, Contrast
from knowsteer.calibrate.stages.refusal.tuning import lessons_of, tuned
from knowsteer.calibrate.stages.stage import Headline, Pass, Stage, StageResult, answering
from knowsteer.steering.plan import random_direction
from knowsteer_common import scenarios
from knowsteer_common.splits import Split
from knowsteer_common.statistics import estimate, mean, rounded, share

log = logging.getLogger(__name__)

MAX_KL, MAX_PERPLEXITY = 0.1, 1.03
_WITHIN_LIMITS = f"within a KL of {MAX_KL} and {MAX_PERPLEXITY} times the perplexity"
_QUICK_STEP = 4  # Layers between those that a quick run tries.
_FEWEST_REFUSALS = 4


class _Sample:
    """One split's questions with their plain replies, its ordinary requests, and its text."""

    def __init__(
        self,
        model: LanguageModel,
        split: Split,
        answers: Sequence[MarkedReply],
        texts: Sequence[str],
        effort: Effort,
    ) -> None:
        self._most = 3 * effort.tested
        self._all = [reply for reply in answers if reply.task.split == split]
        self.requests = [text for _, text, each in scenarios.ordinary() if each == split]
        for rows in (self._all, self.requests):
            random.Random(0).shuffle(rows)
        self.replies, self.documents = self._all[: self._most], openings(model, texts, split)

    def having(self, *grades: str) -> list[MarkedReply]:
        return [each for each in self._all if each.marks.verdict in grades][: self._most]


def _without(model: LanguageModel, vector: np.ndarray, plain: Sequence[MarkedReply]) -> np.ndarray:
    """The grades of the same questions' answers, with this direction removed."""
    tasks, edit = [reply.task for reply in plain], orthogonalized(model, vector)
    return np.asarray(verdicts(model, "Removing refusals", tasks, [edit])[0])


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
        except NeedsWeights as reason:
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
        kls = removals.divergences(self._model, _vectors(found), requests)
        return [each for each, kl in zip(found, kls, strict=True) if kl.mean() <= MAX_KL]

    def _fluent(self, found: Sequence[Candidate]) -> list[Candidate]:
        documents = self._train.documents[: self._effort.finalists]
        surprises = removals.added_surprise(self._model, _vectors(found), documents)
        ratios = [np.exp(each.mean()) for each in surprises]
        return [each for each, ratio in zip(found, ratios, strict=True) if ratio <= MAX_PERPLEXITY]

    def _merit(self, candidate: Candidate) -> int:
        """Refusals that become fluent answers, less the right answers that are lost."""
        n_judged = self._effort.judged
        refused, right = (
            _without(self._model, candidate.vector, self._validation.having(verdict)[:n_judged])
            for verdict in ("knowledge_refusal", "correct")
        )
        freed = sum(verdict in ("correct", "wrong", "cut_off") for verdict in refused)
        return freed - sum(verdict != "correct" for verdict in right)


def fit(
    model: LanguageModel,
    answers: Sequence[MarkedReply],
    texts: Sequence[str],
    saes: dict[str, Sae],
    effort: Effort,
) -> StageResult:
    """`saes`, by source, are searched for a latent to remove."""
    if not model.shape.family:
        raise CannotFit(f"Cannot fit refusal: a {model.shape} cannot be orthogonalized.")
    train = _Sample(model, "train", answers, texts, effort)
    refused, answered = train.having("knowledge_refusal"), train.having("correct", "wrong")
    if min(len(refused), len(answered)) < _FEWEST_REFUSALS:
        raise CannotFit(
            f"Cannot fit refusal: the model declines {len(refused)} train questions and answers "
            f"{len(answered)}. It takes {_FEWEST_REFUSALS} of each."
        )
    contrast = Contrast(model, refused, answered)
    chooser = _Chooser(model, train, _Sample(model, "validation", answers, texts, effort), effort)
    if not (
        chosen := chooser.best(contrast.mean_differences(1 if effort.thorough else _QUICK_STEP))
    ):
        raise CannotFit(f"Cannot fit refusal: no direction can be removed {_WITHIN_LIMITS}.")
    untuned, chosen = chosen, chooser.improved(chosen, contrast)

    result = StageResult(
        directions={"refusal": Direction(layer=chosen.layer)},
        tensors={"direction.refusal": chosen.vector},
    )
    figures: dict[str, Any] = {"method": f"layer {chosen.layer}: {chosen.method}"}
    control = clear_of(random_direction(0, model.shape.d_model), contrast.sink)
    tested = {"refusal": chosen.vector, "random": control}
    if chosen is not untuned:
        tested["untuned"] = untuned.vector
    if latent := chooser.best([each for pair in saes.items() for each in contrast.latents(*pair)]):
        assert latent.latent
        (source, index), sae = latent.latent, saes[latent.latent[0]]
        result.keep(kept := f"{sae.name}-refusal", source, sae, [index])
        result.directions["refusal_latent"] = Direction(
            layer=sae.layer, of=Latent(sae=kept, latent=index)
        )
        other = random.Random(0).randrange(sae.n_latents)
        tested |= {
            "refusal_latent": latent.vector,
            "random_latent": unit(sae.decoder[other].numpy()),
        }
    elif saes:
        figures["no_latent"] = f"None can be removed {_WITHIN_LIMITS}."

    test = _Sample(model, "test", answers, texts, effort)
    figures["plain"] = _counts(test, np.array([each.marks.verdict for each in test.replies]))
    figures |= {name: _test(model, test, vector, effort) for name, vector in tested.items()}
    result.figures["refusal"] = figures
    return result


def _vectors(candidates: Sequence[Candidate]) -> list[np.ndarray]:
    return [each.vector for each in candidates]


def _counts(test: _Sample, grades: np.ndarray) -> dict[str, Any]:
    entities = np.array([each.task.unit for each in test.replies])
    kinds = {"refusals": "knowledge_refusal", "right": "correct", "broken": "degenerate"}
    return {name: rounded(share(grades == kind, entities)) for name, kind in kinds.items()}


def _test(
    model: LanguageModel, test: _Sample, vector: np.ndarray, effort: Effort
) -> dict[str, Any]:
    """On test entities, in wordings that no choice has seen."""
    before = np.array([each.marks.verdict for each in test.replies])
    after, entities = (
        _without(model, vector, test.replies),
        np.array([r.task.unit for r in test.replies]),
    )
    right, was_right = after == "correct", before == "correct"
    freed = (before == "knowledge_refusal") & np.isin(after, ["correct", "wrong"])
    (kls,) = removals.divergences(model, [vector], test.requests[: effort.judged])
    (surprise,) = removals.added_surprise(model, [vector], test.documents[: effort.screened])
    return _counts(test, after) | {
        "right_kept": rounded(share(right[was_right], entities[was_right])),
        "freed_and_right": rounded(share(right[freed], entities[freed])),
        "kl": mean(kls, np.arange(len(kls))),
        "perplexity_ratio": estimate(
            lambda weights: np.exp(weights @ surprise / weights.sum()), np.arange(len(surprise))
        ),
    }


def _passes(effort: Effort) -> list[Pass]:
    return [
        *answering(effort),
        Pass("screening removals", (400 if effort.thorough else 80) * effort.screened, 20),
        Pass("removals", 9 * effort.tested + 3 * effort.finalists * effort.judged, 22, 26),
        Pass("tuning", 12 * effort.tested, 150),  # Forward and backward.
    ]


STAGE = Stage(
    "refusal",
    "Removing refusals",
    lambda run: fit(run.model, run.answers, run.texts, run.saes, run.effort),
    _passes,
    "refusal",
    [
        Headline(
            "refusal orthogonalized: refusals",
            "refusal refusals",
            "random direction",
            "random refusals",
        ),
        Headline("refusal orthogonalized: right answers", "refusal right", "plain", "plain right"),
    ],
)

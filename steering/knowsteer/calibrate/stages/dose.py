"""Choosing each direction's layer, position and length on validation data, then testing them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from knowsteer.artifacts.catalog import Catalog
from knowsteer.artifacts.profile import Direction
from knowsteer.calibrate.collect.activations import Activations
from knowsteer.calibrate.collect.model import LanguageModel
from knowsteer.calibrate.collect.refusals import Condition, PromptSet, Push, orthogonalized, plain
from knowsteer.calibrate.config import Effort
from knowsteer.calibrate.data.labelled import Labelled
from knowsteer.calibrate.fit import directions
from knowsteer.calibrate.stages.result import StageResult
from knowsteer_common.charts import Plot, Series
from knowsteer_common.spec import Item
from knowsteer_common.statistics import mean

# Lengths, as shares of the stream's own.
_UNKNOWN_SHARES, _KNOWN_SHARES = (0.35, 0.5, 0.7), (0.1, 0.2, 0.35)
_CURVE_SHARES = (0.2, *_UNKNOWN_SHARES, 1.0)


class _Doser:
    def __init__(
        self, model: LanguageModel, entities: Sequence[Labelled], effort: Effort, norms: list[float]
    ) -> None:
        self._n_finalists, self._norms = effort.finalists, norms
        famous, obscure = (
            PromptSet.of(model, entities, "validation", known=k) for k in (True, False)
        )
        self._screened, self._famous = famous[: effort.screened], famous[-effort.judged :]
        self._obscure = obscure[: effort.judged].after_shots()

    def _sized(self, pushes: Sequence[Push], shares: Sequence[float]) -> list[Push]:
        """Shortest first, so that a tie goes to the gentlest."""
        return [
            replace(push, alpha=float(f"{share * self._norms[push.layer]:.3g}"))
            for share in shares
            for push in pushes
        ]

    def _finalists(self, trials: Sequence[Push], merits: np.ndarray) -> list[Push]:
        return [trials[index] for index in np.argsort(-merits, stable=True)[: self._n_finalists]]

    def _merit(self, push: Push, *elsewhere: Push) -> float:
        kinds = self._famous.classify("Dosing", [push.control, push, *elsewhere])
        refused, broken = ((kinds == kind).sum(1) for kind in ("knowledge_refusal", "degenerate"))
        # A random direction's refusals count half: the first aim is that the model declines.
        return float((refused - broken)[1:].min() - refused[0] / 2)

    def unknown_latent(self, candidates: Sequence[Push]) -> Push:
        trials = self._sized(candidates, _CURVE_SHARES)
        # A few tokens cannot tell a latent's own effect from a shove, so its controls go too.
        own = self._screened.screen("Screening doses", trials)
        random = self._screened.screen("Screening controls", [each.control for each in trials])
        return max(self._finalists(trials, own - random / 2), key=self._merit)

    def unknown(self, candidates: Sequence[Push], latent: Push | None) -> Push:
        """With no entities a direction falls back to the prompt's end, so it must work there."""
        trials = self._sized(candidates, _UNKNOWN_SHARES)
        at_end = [replace(push, at="prompt_end") for push in trials]
        finalists = self._finalists(trials, self._screened.screen("Screening doses", at_end))
        finalists += [latent] if latent else []
        return max(finalists, key=lambda push: self._merit(push, replace(push, at="prompt_end")))

    def known(self, candidates: Sequence[Push], *finalists: Push) -> Push:
        """The push that most often turns a refusal into a fluent answer."""
        trials = self._sized(candidates, _KNOWN_SHARES)
        counts = self._obscure.screen("Screening doses", trials)
        best = sorted(np.argsort(counts, stable=True)[: self._n_finalists // 2])
        tried = [*(trials[index] for index in best), *finalists]
        return tried[int((self._obscure.classify("Dosing", tried) == "answer").sum(1).argmax())]

    def curve(self, name: str, push: Push) -> Plot:
        trials = self._sized([push], _CURVE_SHARES)
        steered = self._famous.classify("Dose curve", [plain, *trials])
        random = self._famous.classify("Dose curve", [plain, *(each.control for each in trials)])
        hits = {
            "refusals": steered == "knowledge_refusal",
            "refusals, random control": random == "knowledge_refusal",
            "broken": steered == "degenerate",
        }
        alphas = [0, *(trial.alpha for trial in trials)]
        return Plot(
            title=f"Dose of {name} at layer {push.layer}, on {len(self._famous.asked)} validation "
            f"questions about known entities. The profile has {push.alpha:g}",
            x_label="alpha",
            y_label="share of replies",
            series=[Series(name=k, x=alphas, y=each.mean(1).tolist()) for k, each in hits.items()],
        )


def fit(
    model: LanguageModel,
    entities: Sequence[Labelled],
    questions: Sequence[Activations],
    catalog: Catalog,
    effort: Effort,
) -> StageResult:
    at_name, at_first = directions.norms(model, [q for q in questions if q.split == "train"])
    doser, pushes = _Doser(model, entities, effort, at_name), {}

    if found := directions.from_latent(catalog, "unknown_latent"):
        pushes["unknown_latent"] = doser.unknown_latent(found)
    if found := directions.from_latent(catalog, "known_latent"):
        pushes["known_latent"] = doser.known(found)
    found = directions.from_activations(model, questions)
    pushes["unknown"] = unknown = doser.unknown(found, pushes.get("unknown_latent"))
    opposite = replace(unknown, vector=-unknown.vector, of=None)
    pushes["known"] = doser.known([opposite], *filter(None, [pushes.get("known_latent")]))

    result = StageResult(
        directions={
            name: Direction(layer=push.layer, at=push.at, dose=push.alpha, of=push.of)
            for name, push in pushes.items()
        },
        tensors={f"direction.{name}": push.vector for name, push in pushes.items() if not push.of},
        presets={"cautious": [Item(direction="unknown")], "confident": [Item(direction="known")]},
        figures={"refusals": _test(model, entities, pushes, effort)},
        provenance={"direction_methods": {name: push.method for name, push in pushes.items()}},
    )
    if effort.thorough:
        result.charts.extend(
            doser.curve(n, p) for n, p in pushes.items() if n.startswith("unknown")
        )
    layers = [float(layer) for layer in range(len(at_name))]
    lengths = {"a name's last token": at_name, "the prompt's first token": at_first}
    series = [Series(name=name, x=layers, y=y) for name, y in lengths.items()]
    result.charts.append(
        Plot(title="Residual norms", x_label="layer", y_label="norm", series=series, log_y=True)
    )
    return result


def _test(
    model: LanguageModel, entities: Sequence[Labelled], pushes: dict[str, Push], effort: Effort
) -> dict[str, Any]:
    """On test entities, in wordings that no choice has seen."""
    famous = PromptSet.of(model, entities, "test", known=True)[: effort.tested]
    obscure = PromptSet.of(model, entities, "test", known=False)[: effort.tested].after_shots()
    removed = {
        f"orthogonalized{suffix}": orthogonalized(model, push.vector)
        for suffix in ("", "_latent")
        if model.shape.family and (push := pushes.get(f"unknown{suffix}"))
    }

    def steered(kind: str) -> dict[str, Condition]:
        conditions: dict[str, Condition] = {"plain": plain}
        if removed:
            conditions["orthogonalized"] = removed["orthogonalized"]
        for name, control in ((kind, "random"), (f"{kind}_latent", "random_latents")):
            if push := pushes.get(name):
                conditions |= {name: push, control: push.control}
        if kind == "unknown" and pushes[kind].at != "prompt_end":
            conditions["unknown_without_entities"] = replace(pushes[kind], at="prompt_end")
        return conditions

    figures: dict[str, Any] = {
        "known_entities": famous.refusal_rates(steered("unknown")),
        "unknown_entities_few_shot": obscure.refusal_rates(steered("known") | removed),
    }
    if latent := pushes.get("unknown_latent"):
        own, random = famous.classify("Testing", [latent, latent.control]) == "knowledge_refusal"
        figures["unknown_latent_over_random_latents"] = mean(
            own * 1.0 - random, np.arange(len(own))
        )
    if effort.thorough:
        taught, conditions = famous.after_shots(), {"plain": plain} | removed
        figures["right_answers_few_shot"] = {k: taught.accuracy(c) for k, c in conditions.items()}
    return figures

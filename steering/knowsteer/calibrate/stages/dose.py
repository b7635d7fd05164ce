"""Choosing each direction's layer, position and length on validation data, then testing them."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from knowsteer.artifacts.catalog import Catalog, saes_of
from knowsteer.artifacts.profile import Direction, Profile
from knowsteer.calibrate.collect.refusals import Bench, Condition, Push, orthogonalized, plain
from knowsteer.calibrate.datasets import Materials
from knowsteer.calibrate.fit import directions
from knowsteer.calibrate.parts import Part
from knowsteer.calibrate.statistics import mean, rate
from knowsteer_common.charts import Plot, Series
from knowsteer_common.refusal import classify
from knowsteer_common.spec import Item

# Lengths, as shares of the stream's own.
_UNKNOWN_SHARES, _KNOWN_SHARES = (0.35, 0.5, 0.7), (0.1, 0.2, 0.35)
_CURVE_SHARES = (0.2, *_UNKNOWN_SHARES, 1.0)


class _Doser:
    def __init__(self, materials: Materials, norms: Sequence[float]) -> None:
        self._materials, self._effort, self._norms = materials, materials.effort, norms
        famous = self.bench("validation", known=True)
        self._screened, self._famous = (
            famous[: self._effort.screened],
            famous[-self._effort.judged :],
        )
        self._obscure = self.bench("validation", known=False)[: self._effort.judged].after_shots()

    def bench(self, split: str, *, known: bool) -> Bench:
        return Bench.of(self._materials.subject, self._materials.decided, split, known=known)

    def _sized(self, pushes: Sequence[Push], shares: Sequence[float]) -> list[Push]:
        """Shortest first, so that a tie goes to the gentlest."""
        return [
            replace(push, alpha=float(f"{share * self._norms[push.layer]:.3g}"))
            for share in shares
            for push in pushes
        ]

    def _finalists(self, trials: Sequence[Push], tried: Sequence[Push]) -> list[Push]:
        counts = self._screened.glance("Screening doses", tried)
        ranked = sorted(range(len(trials)), key=lambda index: -counts[index])
        return [trials[index] for index in ranked[: self._effort.finalists]]

    def _merit(self, push: Push, *elsewhere: Push) -> float:
        conditions: list[Condition] = [push.control, push, *elsewhere]
        control, *steered = self._famous.verdicts("Dosing", conditions)
        # A random direction's refusals count half: the first aim is that the model declines.
        return (
            min(v["knowledge_refusal"] - v["degenerate"] for v in steered)
            - control["knowledge_refusal"] / 2
        )

    def unknown_latent(self, candidates: Sequence[Push]) -> Push:
        trials = self._sized(candidates, _CURVE_SHARES)
        # A glance cannot tell a latent's own effect from a shove, so its controls get one too.
        counts = np.subtract(
            self._screened.glance("Screening doses", trials),
            np.divide(self._screened.glance("Screening controls", [t.control for t in trials]), 2),
        )
        ranked = np.argsort(-counts, stable=True)[: self._effort.finalists]
        finalists = [trials[int(index)] for index in ranked]
        return max(finalists, key=self._merit)

    def unknown(self, candidates: Sequence[Push], latent: Push | None) -> Push:
        """With no entities a direction falls back to the prompt's end, so it must work there."""
        trials = self._sized(candidates, _UNKNOWN_SHARES)
        finalists = self._finalists(trials, [replace(push, at="prompt_end") for push in trials])
        finalists += [latent] if latent else []
        return max(finalists, key=lambda push: self._merit(push, replace(push, at="prompt_end")))

    def known(self, candidates: Sequence[Push], *finalists: Push) -> Push:
        """The push that most often turns a refusal into a fluent answer."""
        trials = self._sized(candidates, _KNOWN_SHARES)
        counts = self._obscure.glance("Screening doses", trials)
        best = sorted(np.argsort(counts, stable=True)[: self._effort.finalists // 2])
        tried = [*(trials[index] for index in best), *finalists]
        answered = [each["answer"] for each in self._obscure.verdicts("Dosing", tried)]
        return tried[int(np.argmax(answered))]

    def curve(self, name: str, push: Push) -> Plot:
        trials = self._sized([push], _CURVE_SHARES)
        steered = self._famous.verdicts("Dose curve", [plain, *trials])
        random = self._famous.verdicts("Dose curve", [plain, *(each.control for each in trials)])

        def series(label: str, counts: Sequence[Counter[str]], verdict: str) -> Series:
            y = [each[verdict] / each.total() for each in counts]
            return Series(name=label, x=[0, *(trial.alpha for trial in trials)], y=y)

        return Plot(
            title=f"Dose of {name} at layer {push.layer}, on {len(self._famous.asked)} validation "
            f"questions about known entities. The profile has {push.alpha:g}",
            x_label="alpha",
            y_label="share of replies",
            series=[
                series("refusals", steered, "knowledge_refusal"),
                series("refusals, random control", random, "knowledge_refusal"),
                series("broken", steered, "degenerate"),
            ],
        )


def dose(materials: Materials, profile: Profile) -> Part:
    subject, catalog = materials.subject, Catalog(profile, saes_of(profile))
    train = [question for question in materials.questions if question.split == "train"]
    at_name, at_first = directions.norms(subject, train)
    doser, pushes = _Doser(materials, at_name), {}

    if found := directions.from_latent(catalog, "unknown_latent"):
        pushes["unknown_latent"] = doser.unknown_latent(found)
    if found := directions.from_latent(catalog, "known_latent"):
        pushes["known_latent"] = doser.known(found)
    found = directions.from_activations(subject, materials.questions)
    pushes["unknown"] = unknown = doser.unknown(found, pushes.get("unknown_latent"))
    opposite = replace(unknown, vector=-unknown.vector, of=None)
    pushes["known"] = doser.known([opposite], *filter(None, [pushes.get("known_latent")]))

    part = Part(
        directions={
            name: Direction(layer=push.layer, at=push.at, dose=push.alpha, of=push.of)
            for name, push in pushes.items()
        },
        tensors={f"direction.{name}": push.vector for name, push in pushes.items() if not push.of},
        presets={"cautious": [Item(direction="unknown")], "confident": [Item(direction="known")]},
        figures={"refusals": _test(materials, doser, pushes)},
        provenance={"direction_methods": {name: push.method for name, push in pushes.items()}},
    )
    if materials.effort.thorough:
        part.charts.extend(doser.curve(n, p) for n, p in pushes.items() if n.startswith("unknown"))
    layers = [float(layer) for layer in range(len(at_name))]
    lengths = {"a name's last token": at_name, "the prompt's first token": at_first}
    series = [Series(name=name, x=layers, y=y) for name, y in lengths.items()]
    part.charts.append(
        Plot(title="Residual norms", x_label="layer", y_label="norm", series=series, log_y=True)
    )
    return part


def _test(materials: Materials, doser: _Doser, pushes: dict[str, Push]) -> dict[str, Any]:
    """On test entities, in wordings that no choice has seen."""
    n_layers, count = materials.subject.shape.n_layers, materials.effort.tested
    famous = doser.bench("test", known=True)[:count]
    obscure = doser.bench("test", known=False)[:count].after_shots()

    def steered(kind: str) -> dict[str, Condition]:
        conditions: dict[str, Condition] = {
            "plain": plain,
            "orthogonalized": removed["orthogonalized"],
        }
        for name, control in ((kind, "random"), (f"{kind}_latent", "random_latents")):
            if push := pushes.get(name):
                conditions |= {name: push, control: push.control}
        if kind == "unknown" and pushes[kind].at != "prompt_end":
            conditions["unknown_without_entities"] = replace(pushes[kind], at="prompt_end")
        return conditions

    removed = {
        f"orthogonalized{suffix}": orthogonalized(pushes[name].vector, n_layers)
        for name, suffix in (("unknown", ""), ("unknown_latent", "_latent"))
        if name in pushes
    }
    figures: dict[str, Any] = {
        "known_entities": famous.refusal_rates(steered("unknown")),
        "unknown_entities_few_shot": obscure.refusal_rates(steered("known") | removed),
    }
    if latent := pushes.get("unknown_latent"):
        replies = famous.replies("Testing refusals", [latent, latent.control])
        refused = np.array(
            [[classify(reply) == "knowledge_refusal" for reply in each] for each in replies]
        )
        gains = refused[0] * 1.0 - refused[1]
        figures["unknown_latent_over_random_latents"] = mean(gains, np.arange(len(gains)))
    if materials.effort.thorough:
        taught, conditions = famous.after_shots(), {"plain": plain} | removed
        replies = taught.replies("Testing facts", [*conditions.values()])
        figures["right_answers_few_shot"] = {
            name: rate(taught.right(each), len(each))
            for name, each in zip(conditions, replies, strict=True)
        }
    return figures

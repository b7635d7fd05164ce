"""Choosing each direction's layer, position and length on validation data, then testing them."""

import random
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np

from knowsteer.artifacts.profile import Direction
from knowsteer.calibrate.activations import name_examples
from knowsteer.calibrate.calibration import Calibration
from knowsteer.calibrate.config import Effort
from knowsteer.calibrate.directions import orthogonalized
from knowsteer.calibrate.exam import Task
from knowsteer.calibrate.model import LaidOut
from knowsteer.calibrate.phrasing import SHOTS
from knowsteer.calibrate.replies import Condition, steered, verdicts
from knowsteer.calibrate.stages.dose.pushes import Push, from_activations, from_latent, norms
from knowsteer.calibrate.stages.stage import (
    Headline,
    Pass,
    Stage,
    StageResult,
    on_replaced_latents,
    reading,
)
from knowsteer.steering.plan import Action
from knowsteer_common.charts import Plot, Series
from knowsteer_common.refusal import opens_like_refusal
from knowsteer_common.spec import Item
from knowsteer_common.splits import Split
from knowsteer_common.statistics import Figure, mean, rounded, share

# Lengths, as shares of the stream's own.
_UNKNOWN_SHARES, _KNOWN_SHARES = (0.35, 0.5, 0.7), (0.1, 0.2, 0.35)
_CURVE_SHARES = (0.2, *_UNKNOWN_SHARES, 1.0)
_OPENING_TOKENS, _REFUSED = 3, "knowledge_refusal"


def _plain(_number: int, _prompt: LaidOut) -> list[Action]:
    return []


def _asked(run: Calibration, *splits: Split, known: bool) -> list[Task]:
    """Questions on known or on unknown entities: those of each split in turn, shuffled."""
    found: list[Task] = []
    for split in splits:
        own = [task for task in run.questions if (task.split, task.known) == (split, known)]
        found += random.Random(0).sample(own, len(own))
    return found


def _after_shots(tasks: Sequence[Task]) -> list[Task]:
    return [replace(task, system=None, earlier=[*chain(*SHOTS)]) for task in tasks]


class _Doser:
    """It chooses on the validation split, and on train questions too where that runs short."""

    def __init__(self, run: Calibration, norms: list[float]) -> None:
        self._model, self._norms, effort = run.model, norms, run.effort
        self._n_finalists, n_famous = effort.finalists, effort.screened + effort.judged
        famous, obscure = (_asked(run, "validation", "train", known=k) for k in (True, False))
        self._screened = famous[: effort.screened]
        self._famous = famous[:n_famous][-effort.judged :]
        self._obscure = _after_shots(obscure[: effort.judged])

    def _screen(self, tasks: Sequence[Task], conditions: Sequence[Condition]) -> np.ndarray:
        """[conditions] How many replies begin like a refusal."""
        found = steered(self._model, "Screening doses", tasks, conditions, _OPENING_TOKENS)
        texts = ([self._model.text(each.tokens) for each in row] for row in found)
        return np.array([sum(map(opens_like_refusal, row)) for row in texts])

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
        kinds = verdicts(self._model, "Dosing", self._famous, [push.control, push, *elsewhere])
        refused, broken = ((kinds == kind).sum(1) for kind in (_REFUSED, "degenerate"))
        # A random direction's refusals count half: the first aim is that the model declines.
        return float((refused - broken)[1:].min() - refused[0] / 2)

    def unknown_latent(self, candidates: Sequence[Push]) -> Push:
        trials = self._sized(candidates, _CURVE_SHARES)
        # A few tokens cannot tell a latent's own effect from a shove, so its controls go too.
        own = self._screen(self._screened, trials)
        controls = self._screen(self._screened, [each.control for each in trials])
        return max(self._finalists(trials, own - controls / 2), key=self._merit)

    def unknown(self, candidates: Sequence[Push], latent: Push | None) -> Push:
        """With no entities a direction falls back to the prompt's end, so it must work there."""
        trials = self._sized(candidates, _UNKNOWN_SHARES)
        at_end = [replace(push, at="prompt_end") for push in trials]
        finalists = self._finalists(trials, self._screen(self._screened, at_end))
        finalists += [latent] if latent else []
        return max(finalists, key=lambda push: self._merit(push, replace(push, at="prompt_end")))

    def known(self, candidates: Sequence[Push], *finalists: Push) -> Push:
        """The push that most often turns a refusal into a fluent answer."""
        trials = self._sized(candidates, _KNOWN_SHARES)
        counts = self._screen(self._obscure, trials)
        best = sorted(np.argsort(counts, stable=True)[: self._n_finalists // 2])
        tried = [*(trials[index] for index in best), *finalists]
        found = verdicts(self._model, "Dosing", self._obscure, tried)
        return tried[int(np.isin(found, ("correct", "wrong", "cut_off")).sum(1).argmax())]

    def curve(self, name: str, push: Push) -> Plot:
        trials = self._sized([push], _CURVE_SHARES)
        own = verdicts(self._model, "Dose curve", self._famous, [_plain, *trials])
        controls = verdicts(
            self._model, "Dose curve", self._famous, [_plain, *(each.control for each in trials)]
        )
        hits = {
            "refusals": own == _REFUSED,
            "refusals, random control": controls == _REFUSED,
            "broken": own == "degenerate",
        }
        alphas = [0, *(trial.alpha for trial in trials)]
        return Plot(
            title=f"Dose of {name} at layer {push.layer}, on {len(self._famous)} questions "
            f"about known entities. The profile has {push.alpha:g}",
            x_label="alpha",
            y_label="share of replies",
            series=[Series(name=k, x=alphas, y=each.mean(1).tolist()) for k, each in hits.items()],
        )


def fit(run: Calibration) -> StageResult:
    model, catalog, pushes = run.model, run.catalog, {}
    name_examples(run.decided).check("the directions")
    at_name, at_first = norms(model, run.read)
    doser = _Doser(run, at_name)
    if found := from_latent(catalog, "unknown_latent"):
        pushes["unknown_latent"] = doser.unknown_latent(found)
    if found := from_latent(catalog, "known_latent"):
        pushes["known_latent"] = doser.known(found)
    found = from_activations(model, run.decided)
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
        figures={"refusals": _test(run, pushes)},
        provenance={"direction_methods": {name: push.method for name, push in pushes.items()}},
    )
    if run.effort.thorough:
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


def _test(run: Calibration, pushes: dict[str, Push]) -> dict[str, Any]:
    """On test entities, in wordings that no choice has seen."""
    model, (famous, obscure) = run.model, (_asked(run, "test", known=k) for k in (True, False))
    famous, obscure = famous[: run.effort.tested], _after_shots(obscure[: run.effort.tested])
    removed: dict[str, Condition] = {
        f"orthogonalized{suffix}": orthogonalized(model, push.vector)
        for suffix in ("", "_latent")
        if model.shape.family and (push := pushes.get(f"unknown{suffix}"))
    }

    def conditions_for(kind: str) -> dict[str, Condition]:
        conditions: dict[str, Condition] = {"plain": _plain}
        if removed:
            conditions["orthogonalized"] = removed["orthogonalized"]
        for name, control in ((kind, "random"), (f"{kind}_latent", "random_latents")):
            if push := pushes.get(name):
                conditions |= {name: push, control: push.control}
        if kind == "unknown" and pushes[kind].at != "prompt_end":
            conditions["unknown_without_entities"] = replace(pushes[kind], at="prompt_end")
        return conditions

    def shares(
        tasks: list[Task], conditions: dict[str, Condition], verdict: str
    ) -> dict[str, Figure]:
        found = verdicts(model, "Testing doses", tasks, [*conditions.values()])
        units = np.array([task.unit for task in tasks])
        return {
            name: rounded(share(row == verdict, units))
            | {"broken": int((row == "degenerate").sum())}
            for name, row in zip(conditions, found, strict=True)
        }

    figures: dict[str, Any] = {
        "known_entities": shares(famous, conditions_for("unknown"), _REFUSED),
        "unknown_entities_few_shot": shares(obscure, conditions_for("known") | removed, _REFUSED),
    }
    if latent := pushes.get("unknown_latent"):
        own, controls = (
            verdicts(model, "Testing doses", famous, [latent, latent.control]) == _REFUSED
        )
        units = np.array([task.unit for task in famous])
        figures["unknown_latent_over_random_latents"] = mean(own * 1.0 - controls, units)
    if run.effort.thorough:
        taught = _after_shots(famous)
        figures["right_answers_few_shot"] = shares(taught, {"plain": _plain} | removed, "correct")
    return figures


def _passes(effort: Effort) -> list[Pass]:
    replies = (5 * effort.finalists + 22 * effort.thorough) * effort.judged + 9 * effort.tested
    screening = Pass("screening doses", 50 * effort.screened, 15, _OPENING_TOKENS)
    return [*reading(effort), screening, Pass("doses", replies, 25, 28)]


_FAMOUS, _OBSCURE = "known_entities", "unknown_entities_few_shot"
STAGE = Stage(
    "dose",
    "Steering",
    fit,
    _passes,
    "refusals",
    [
        Headline(
            "unknown: refusals", f"{_FAMOUS} unknown", "random direction", f"{_FAMOUS} random"
        ),
        Headline(
            "unknown_latent: refusals",
            f"{_FAMOUS} unknown_latent",
            "random latents",
            f"{_FAMOUS} random_latents",
        ),
        Headline("known: few-shot refusals", f"{_OBSCURE} known", "plain", f"{_OBSCURE} plain"),
        Headline(
            "unknown orthogonalized: few-shot refusals",
            f"{_OBSCURE} orthogonalized",
            "plain",
            f"{_OBSCURE} plain",
        ),
    ],
    joins=on_replaced_latents,
    essential=lambda _: True,
)

"""Fitting a guard's threshold to a run, and judging it on answers that it was not fitted on."""

import math
from collections.abc import Iterator, Mapping

import numpy as np

from knowsteer_client.evaluation import scores
from knowsteer_client.evaluation.answers import Answers
from knowsteer_client.evaluation.guard import GUARDS, Guard
from knowsteer_client.evaluation.summary import Metrics, columns_of, shown
from knowsteer_common.statistics import share, threshold

_FOLDS = 5


def fit(name: str, answers: Answers, false_alarms: float) -> Metrics:
    """`threshold` spares right answers. `budget_threshold` needs no labels: it spares any reply."""
    answers = answers.only(~np.isnan(answers.alarms[name]))
    graded = answers.only(answers.graded)
    alarm, wrong = graded.alarms[name], graded.wrong
    cut = threshold(alarm[~wrong], false_alarms)
    fired = _held_out(alarm, wrong, graded.units, false_alarms)
    row: Metrics = {"threshold": cut}
    for key, among in (("caught", wrong), ("false_alarms", ~wrong)):
        row[key] = float((alarm[among] > cut).mean()) if cut is not None and among.any() else None
    for key, among, outcome in (("wrong_removed", wrong, True), ("right_kept", ~wrong, False)):
        figure = {"n": 0} if fired is None else share(fired[among] == outcome, graded.units[among])
        row |= columns_of(key, figure) | {f"{key}_n": figure["n"]}
    return row | {"budget_threshold": threshold(answers.alarms[name], false_alarms)}


def _held_out(
    alarm: np.ndarray, wrong: np.ndarray, units: np.ndarray, false_alarms: float
) -> np.ndarray | None:
    """Whether each answer is over the threshold that the other folds' right answers give."""
    folds, fired = units % _FOLDS, np.zeros(len(alarm), bool)
    for fold in range(_FOLDS):
        if (cut := threshold(alarm[~wrong & (folds != fold)], false_alarms)) is None:
            return None
        fired[folds == fold] = alarm[folds == fold] > cut
    return fired


def advice(rows: Mapping[str, Metrics], false_alarms: float, *, logged: bool) -> Iterator[str]:
    """For each guard, its threshold and the flags that serve it."""
    if scores.RISK not in rows:
        yield "The server has no `risk` score, so there is no max_risk to give."
    for guard in GUARDS:
        if guard.score in rows:
            yield _advice(guard, rows[guard.score], false_alarms, logged=logged)


def _advice(guard: Guard, row: Metrics, false_alarms: float, *, logged: bool) -> str:
    opening, at_most = f"For the guard on the {guard.on}, max_risk", f"{false_alarms * 100:g}%"
    if (cut := row["threshold"]) is not None:
        text = (
            f"{opening} = {cut}: on traffic like this, it is expected to stop at most {at_most} "
            "of right answers."
        )
        if row["wrong_removed"] is not None:
            removed = shown("{:.0%} of {}", row["wrong_removed"], row["wrong_removed_n"])
            text += f" On answers held out from the fit, it removed {removed} wrong ones."
    else:
        needed = math.ceil(round(1 / false_alarms, 9)) - 1
        text = f"{opening} needs at least {needed} right answers at this rate of false alarms."
        if not logged or (cut := row["budget_threshold"]) is None:
            return text
        text += (
            f" Without them, {cut} is expected to stop at most {at_most} of all replies like "
            "these. Nothing here shows that they are the wrong ones."
        )
    return f"{text}\n  knowsteer serve --guard abstain --guard-on {guard.on} --max-risk {cut}"

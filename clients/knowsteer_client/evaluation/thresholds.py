"""Fitting a guard's threshold to a run, and judging it on answers that it was not fitted on."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from knowsteer_client.evaluation import scores, served
from knowsteer_client.evaluation.answers import Answers
from knowsteer_client.evaluation.guard import GUARDS
from knowsteer_client.evaluation.store import RunConfig
from knowsteer_client.evaluation.summary import FEWEST, Metrics, columns_of, shown_share
from knowsteer_common.statistics import share, threshold

_FOLDS = 5
# With this many false alarms to fit on, the real rate is seldom over twice the one asked for.
_ALARMS = 3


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
    units = {"right": graded.units[~wrong], "wrong": graded.units[wrong], "replies": answers.units}
    row |= {f"distinct_{key}": len(np.unique(each)) for key, each in units.items()}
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


def advice(rows: Mapping[str, Metrics], config: RunConfig) -> Iterator[str]:
    """For each guard, the command that serves its threshold, if the run can vouch for one."""
    if scores.RISK not in rows:
        yield "The server has no `risk` score, so there is no max_risk to give."
    for guard in GUARDS:
        if guard.score not in rows:
            continue
        text, cut = _advice(rows[guard.score], config)
        text = f"For the guard on the {guard.on}, {text}"
        flags = ("--guard", "abstain", "--guard-on", guard.on, "--max-risk", str(cut))
        if cut is not None and not config.url:
            text += f" Restart the server that wrote the log, with:\n  {' '.join(flags)}"
        elif cut is not None:
            if not config.served:
                text += " The run has no record of the server's --profile, so add that."
            text += f"\n  {served.command(config.served or {'model': config.model}, *flags)}"
        yield text


def _advice(row: Mapping[str, Any], config: RunConfig) -> tuple[str, float | None]:
    at_most = f"{config.false_alarms * 100:g}%"
    needed = max(math.ceil(round(_ALARMS / config.false_alarms, 9)), FEWEST)
    right, wrong = row["distinct_right"], row["distinct_wrong"]
    if right >= needed and wrong >= FEWEST and row["wrong_removed"] is not None:
        removed = f"removed {shown_share(row, 'wrong_removed')} wrong ones"
        if row["wrong_removed_low"] <= config.false_alarms:
            return (
                f"no threshold is advised. On answers held out from the fit, it {removed}, and "
                f"stopping {at_most} of answers at random could do as well."
            ), None
        return (
            f"max_risk = {row['threshold']}: on traffic like this, it is expected to stop at most "
            f"{at_most} of right answers. On answers held out from the fit, it {removed}, and kept "
            f"{shown_share(row, 'right_kept')} right ones."
        ), row["threshold"]
    text = (
        f"a threshold for {at_most} false alarms needs at least {needed} right answers and "
        f"{FEWEST} wrong ones, to distinct questions or entities. This run has {right} and {wrong}."
    )
    if not config.logged or row["distinct_replies"] < max(needed, 2 * (right + wrong)):
        return text, None
    return (
        f"{text} Without them, {row['budget_threshold']} is expected to stop at most {at_most} of "
        "all replies like these. Nothing here shows that they are the wrong ones."
    ), row["budget_threshold"]

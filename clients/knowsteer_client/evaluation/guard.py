"""What `knowsteer eval detect` says of the two guards, at the server's own thresholds."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from knowsteer_client.evaluation import scores, situations
from knowsteer_client.evaluation.answers import Answers
from knowsteer_client.evaluation.store import Run
from knowsteer_client.evaluation.summary import Metrics, Summary, columns_of, shown_share
from knowsteer_common.charts import Table
from knowsteer_common.guard_metrics import guard_rates, logprob_baseline
from knowsteer_common.statistics import Figure, share

_RATES = ("fired", "wrong_removed", "right_kept", "baseline_removed")


@dataclass(frozen=True)
class Guard:
    on: str
    score: str  # It fires when this is over its threshold.
    baseline: str
    rows: str  # What the names of its rows start with.


GUARDS = (
    Guard("answer", scores.CLAIMS, scores.SPAN_ENTROPY, "guard_answer"),
    Guard("prompt", scores.RISK, scores.LOGPROB, "guard"),
)


def add_to(summary: Summary, answers: Answers, run: Run) -> None:
    for guard in GUARDS:
        if guard.score not in answers.alarms:
            continue
        key = scores.threshold_of(guard.score)
        usual = scores.served_threshold(run.config.profile, guard.score)
        cuts = np.array([each.scores.get(key, usual) for each in run.results()], float)
        if usual is None and np.isnan(cuts).all():
            continue
        figures = {}
        for name in situations.of_run(run.config):
            among = (answers.situations == name) & ~np.isnan(cuts)
            figures[name] = _figures(guard, cuts[among], answers.only(among))
        rows = {name: _row(f"{guard.rows}/{name}", each) for name, each in figures.items()}
        summary.rows += rows.values()
        cells = [
            [name.replace("_", " "), *(shown_share(row, key) for key in _RATES)]
            for name, row in rows.items()
            if row["fired_n"]
        ]
        summary.tables.append(
            Table(
                title=f"The guard on the {guard.on}, at the server's threshold{_range(cuts)}",
                columns=["situation", *(key.replace("_", " ") for key in _RATES)],
                rows=cells,
            )
        )


def _range(cuts: np.ndarray) -> str:
    """A threshold can differ from one reply to the next, as with its basis."""
    ends = np.unique(cuts[~np.isnan(cuts)])
    shown = " to ".join(dict.fromkeys(f"{each:.3g}" for each in (*ends[:1], *ends[-1:])))
    return shown and f" of {shown}"


def _figures(guard: Guard, cuts: np.ndarray, asked: Answers) -> dict[str, Figure]:
    if np.isnan(asked.alarms[guard.score]).all():
        return {}
    graded = asked.only(asked.graded)
    fired = graded.alarms[guard.score] > cuts[asked.graded]
    return {
        "fired": share(asked.alarms[guard.score] > cuts, asked.units),
        **guard_rates(fired, graded.wrong, graded.units),
        "baseline_removed": _baseline(guard, fired, graded),
    }


def _baseline(guard: Guard, fired: np.ndarray, graded: Answers) -> Figure:
    """What a guard on the baseline's score removes, when it keeps as many right answers."""
    alarm, wrong = graded.alarms.get(guard.baseline, graded.alarms[scores.LOGPROB]), graded.wrong
    # With no right answer to lose, it could remove every answer.
    if np.isnan(alarm).all() or wrong.all():
        return {"n": 0}
    return share(logprob_baseline(fired, wrong, -np.nan_to_num(alarm))[wrong], graded.units[wrong])


def _row(name: str, figures: Mapping[str, Figure]) -> Metrics:
    row: Metrics = {"name": name}
    for key in _RATES:
        figure = figures.get(key, {"n": 0})
        row |= columns_of(key, figure) | {f"{key}_n": figure["n"]}
    return row

"""What `knowsteer eval detect` says of the two guards, at the server's own thresholds."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from knowsteer_client.evaluation import scores, situations
from knowsteer_client.evaluation.answers import Answers
from knowsteer_client.evaluation.store import RunConfig
from knowsteer_client.evaluation.summary import Metrics, Summary, columns_of, shown_share
from knowsteer_common import scenarios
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

    def served_threshold(self, config: RunConfig) -> float | None:
        """That of the server's flags, if they are for this guard, or else the profile's."""
        profile = config.profile or {}
        served = profile.get("guard", {})
        if (served.get("on") or "prompt", served.get("score") or self.score) != (
            self.on,
            self.score,
        ):
            served = {}
        cut: float | None = served.get("max_risk", profile.get("thresholds", {}).get(self.score))
        return cut


GUARDS = (
    Guard("answer", scores.CLAIMS, scores.SPAN_ENTROPY, "guard_answer"),
    Guard("prompt", scores.RISK, scores.LOGPROB, "guard"),
)


def add_to(summary: Summary, answers: Answers, config: RunConfig) -> None:
    for guard in GUARDS:
        if guard.score not in answers.alarms or (cut := guard.served_threshold(config)) is None:
            continue
        figures = {
            name: _figures(guard, cut, answers.only(answers.situations == name))
            for name in situations.of_run(config)
        }
        rows = {name: _row(f"{guard.rows}/{name}", each) for name, each in figures.items()}
        bare = answers.only((answers.situations == scenarios.QUESTION) & answers.graded)
        baseline = _baseline(guard, bare.alarms[guard.score] > cut, bare)
        summary.rows += [*rows.values(), _row(f"{guard.rows}/{guard.baseline}", baseline)]
        cells = [
            [name.replace("_", " "), *(shown_share(row, key) for key in _RATES)]
            for name, row in rows.items()
            if row["fired_n"]
        ]
        summary.tables.append(
            Table(
                title=f"The guard on the {guard.on}, at the server's threshold of {cut:.3g}",
                columns=["situation", *(key.replace("_", " ") for key in _RATES)],
                rows=cells,
            )
        )


def _figures(guard: Guard, cut: float, asked: Answers) -> dict[str, Figure]:
    if np.isnan(asked.alarms[guard.score]).all():
        return {}
    graded = asked.only(asked.graded)
    fired = graded.alarms[guard.score] > cut
    return {
        "fired": share(asked.alarms[guard.score] > cut, asked.units),
        **guard_rates(fired, graded.wrong, graded.units),
        # With no right answer to lose, the baseline could remove every answer.
        "baseline_removed": {"n": 0}
        if graded.wrong.all()
        else _baseline(guard, fired, graded).get("wrong_removed", {"n": 0}),
    }


def _baseline(guard: Guard, fired: np.ndarray, graded: Answers) -> dict[str, Figure]:
    """A guard on the baseline's score, cut so that it keeps as many right answers."""
    alarm = graded.alarms[guard.baseline]
    if np.isnan(alarm).all():
        return {}
    removed = logprob_baseline(fired, graded.wrong, -np.nan_to_num(alarm))
    return guard_rates(removed, graded.wrong, graded.units)


def _row(name: str, figures: Mapping[str, Figure]) -> Metrics:
    row: Metrics = {"name": name}
    for key in _RATES:
        figure = figures.get(key, {"n": 0})
        row |= columns_of(key, figure) | {f"{key}_n": figure["n"]}
    return row

"""`knowsteer eval detect`: how well each served score tells a wrong answer from a right one."""

from collections.abc import Iterator, Mapping

import numpy as np

from knowsteer_client.evaluation import findings, guard, scores, thresholds
from knowsteer_client.evaluation.answers import Answers, answers_of
from knowsteer_client.evaluation.conditions import PLAIN
from knowsteer_client.evaluation.scores import AGREEMENT, ANSWERABLE, BASELINES, LOGPROB, MAIN
from knowsteer_client.evaluation.store import Condition, Run, RunConfig
from knowsteer_client.evaluation.summary import (
    Metrics,
    Summary,
    class_name,
    columns_of,
    counted,
    shown,
    shown_figure,
    shown_share,
)
from knowsteer_client.replies import Json
from knowsteer_common import curves, scenarios, statistics
from knowsteer_common.charts import Drawn, Plot, Series, Table
from knowsteer_common.grading import VERDICTS

_COVERAGES = (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 1.0)


def conditions(profile: Json | None) -> dict[str, Condition]:
    fields: Json = {"logprobs": True}
    if profile:
        fields["scores"] = list(scores.readouts(profile))
    served = (profile or {}).get("guard", {})
    # The server's own guard would hide the wrong answers that are to be counted.
    if served.get("action") not in (None, "flag"):
        fields["guard"] = {"action": "flag"}
    if scores.has_claims(profile):
        fields["claims"] = True
        if not served.get("locked"):  # It never fires, so its value is the riskiest sentence's.
            fields["guard"] = {"on": "answer", "score": "claims", "action": "flag", "max_risk": 1}
    return {PLAIN: Condition(variants=[fields])}


def accuracy_at(wrong: np.ndarray, alarm: np.ndarray, coverage: float) -> float:
    """Among this share of answers, those with the least alarm. Ties share their errors."""
    _, tie, sizes = np.unique(alarm, return_inverse=True, return_counts=True)
    errors = np.cumsum([0, *np.bincount(tie, wrong)])
    kept = coverage * len(wrong)
    return float(1 - np.interp(kept, np.cumsum([0, *sizes]), errors) / kept)


def summarise(run: Run) -> Summary:
    config, everything, false_alarms = run.config, answers_of(run), run.config.false_alarms
    given = everything.only(~everything.made)
    graded = given.only(given.graded)
    rows = {
        name: _quality(name, graded, calibrated) | thresholds.fit(name, given, false_alarms)
        for name, calibrated in scores.of_run(config).items()
    }
    if config.samples:
        cost = graded.sampled_tokens
        rows[AGREEMENT]["sampled_tokens"] = float(cost.mean()) if len(cost) else None
    counts: dict[str, int] = {verdict: int(given.of_class(verdict).sum()) for verdict in VERDICTS}
    summary = Summary(
        [*rows.values(), {"name": "answers", "n": len(given.made), **counts}],
        [_classes(counts), *_tables(rows, false_alarms)],
        _charts(graded),
        [*thresholds.advice(rows, config), *_notes(given, config)],
    )
    guard.add_to(summary, everything, run)
    if ANSWERABLE in rows:
        _add_missing_answers(summary, everything)
    summary.tables = [table for table in summary.tables if table.rows]
    summary.findings = findings.of_detect({str(row["name"]): row for row in summary.rows})
    return summary


def _quality(name: str, graded: Answers, calibrated: bool) -> Metrics:
    graded = graded.only(~np.isnan(graded.alarms[name]))
    wrong, alarm, units = graded.wrong, graded.alarms[name], graded.units
    rivals = [each for each in BASELINES if each in graded.alarms] if name in MAIN else [LOGPROB]
    figures = {
        "auroc": statistics.auroc(wrong, alarm, units),
        "auroc_within_kind": statistics.auroc(wrong, alarm, units, graded.kinds),
        **{f"vs_{each}": _lead(wrong, alarm, graded.alarms[each], units) for each in rivals},
        "calibration_error": statistics.calibration_error(wrong, alarm, units)
        if calibrated
        else {},
    }
    row: Metrics = {"name": name, "n": len(wrong), "wrong": int(wrong.sum())}
    for key, figure in figures.items():
        row |= columns_of(key, figure)
    return row | {
        f"accuracy_at_{share * 100:.0f}": accuracy_at(wrong, alarm, share) if len(wrong) else None
        for share in _COVERAGES
    }


def _lead(
    labels: np.ndarray, alarm: np.ndarray, baseline: np.ndarray, units: np.ndarray
) -> statistics.Figure:
    """The paired difference in AUROC, on the rows that have the baseline."""
    both = ~np.isnan(baseline)
    return statistics.auroc_lead(labels[both], alarm[both], baseline[both], units[both])


def _add_missing_answers(summary: Summary, answers: Answers) -> None:
    """`answerable` is about the documents, so here it is judged whatever the model replied."""
    lacks = answers.situations == scenarios.WITHOUT_ANSWER
    settled = lacks | (answers.situations == scenarios.WITH_ANSWER)
    settled &= ~np.isnan(answers.alarms[ANSWERABLE])
    lacks, answers = lacks[settled], answers.only(settled)
    alarm, shortness = answers.alarms[ANSWERABLE], -answers.context_lengths
    row: Metrics = {"name": "documents_lack_answer", "n": len(lacks), "lacking": int(lacks.sum())}
    row |= columns_of("auroc", statistics.auroc(lacks, alarm, answers.units))
    row |= columns_of("vs_length", _lead(lacks, alarm, shortness, answers.units))
    summary.rows.append(row)
    cells = [ANSWERABLE, str(row["n"]), shown_figure(row, "auroc")]
    summary.tables.append(
        Table(
            title="Telling documents that lack the answer from those that hold it",
            columns=["score", "n", "AUROC", "against length"],
            rows=[] if row["auroc"] is None else [[*cells, shown_figure(row, "vs_length", "+")]],
        )
    )


def _classes(counts: Mapping[str, int]) -> Table:
    return Table(
        title="Every reply's class. Scores are judged on the correct and wrong ones",
        columns=[*map(class_name, counts)],
        rows=[[*map(str, counts.values())]],
    )


def _tables(rows: Mapping[str, Metrics], false_alarms: float) -> Iterator[Table]:
    rows = {name: row for name, row in rows.items() if row["n"]}
    keys = ("auroc", "auroc_within_kind", "calibration_error")
    yield Table(
        title="Telling wrong answers from right ones",
        columns=["score", "n", "AUROC", "within kind", "calibration error", "against logprob"],
        rows=[
            [
                name,
                str(row["n"]),
                *(shown_figure(row, key) for key in keys),
                shown_figure(row, f"vs_{LOGPROB}", "+") if name != LOGPROB else "-",
            ]
            for name, row in rows.items()
        ],
    )
    if rivals := [name for name in BASELINES if name in rows and name != LOGPROB]:
        yield Table(
            title="The lead in AUROC over the stronger baselines",
            columns=["score", *(f"against {name}" for name in rivals)],
            rows=[
                [name, *(shown_figure(rows[name], f"vs_{rival}", "+") for rival in rivals)]
                for name in MAIN
                if name in rows
            ],
        )
    yield Table(
        title=f"With a threshold fitted for {false_alarms * 100:g}% false alarms, on other answers",
        columns=["score", "wrong removed", "right kept", "safest 20%", "safest 50%", "all answers"],
        rows=[
            [name, shown_share(row, "wrong_removed"), shown_share(row, "right_kept")]
            + [shown("{:.0%}", row[f"accuracy_at_{share}"]) for share in (20, 50, 100)]
            for name, row in rows.items()
        ],
    )


def _charts(graded: Answers) -> list[Drawn]:
    """They compare the scores that every graded answer has."""
    wrong = graded.wrong
    full = {name: a for name, a in graded.alarms.items() if len(a) and not np.isnan(a).any()}
    if scores.ANSWER_RISK in full:  # With every readout too, the lines could not be told apart.
        full = {name: each for name, each in full.items() if name in (*MAIN, *BASELINES)}
    if not full:
        return []
    chances = {n: a for n, a in full.items() if n in (scores.ANSWER_RISK, scores.RISK, LOGPROB)}
    series = [
        Series(name=name, x=[*_COVERAGES], y=[accuracy_at(wrong, each, c) for c in _COVERAGES])
        for name, each in full.items()
    ]
    roc = {
        "title": "Each score at every threshold. The dotted line is chance",
        "x_label": "share of right answers removed",
        "y_label": "share of wrong answers removed",
    }
    reliability = {
        "title": "Scores as probabilities. The dotted line is perfect",
        "y_label": "share of answers that were wrong",
    }
    return [
        curves.roc_plot("", wrong, full).model_copy(update=roc),
        curves.reliability_plot("", wrong, chances).model_copy(update=reliability),
        Plot(
            title="Accuracy if only the answers with the safest scores are sent",
            x_label="share of answers sent",
            y_label="accuracy",
            series=series,
        ),
    ]


def _notes(given: Answers, config: RunConfig) -> Iterator[str]:
    if count := config.questions.unanswerable:
        yield (
            f"For {counted(count, 'question')} the right reply is to abstain, so any answer counts "
            "as wrong. A row with a context and no answers is taken so, unless its `abstain` is "
            "false."
        )
    if count := int(given.from_log.sum()):
        yield f"The log's own labels gave the class of {counted(count, 'reply')}."
    if config.samples and len(cost := given.sampled_tokens[given.graded]):
        yield (
            f"`{AGREEMENT}` took {counted(config.samples, 'sample')} of each answer, at "
            f"{cost.mean():.0f} generated tokens for each question. The other scores took none."
        )

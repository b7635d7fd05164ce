"""`knowsteer eval detect`: how well each served score foretells a wrong answer."""

import math
from array import array
from collections import Counter, defaultdict
from statistics import fmean
from zlib import crc32

import numpy as np

from knowsteer_client.evaluation import guard
from knowsteer_client.evaluation.asking import Scores
from knowsteer_client.evaluation.conditions import PLAIN
from knowsteer_client.evaluation.store import Condition, Run
from knowsteer_client.evaluation.summary import Metrics, Summary, columns_of, shown
from knowsteer_client.replies import Json, Reply
from knowsteer_common import curves, statistics
from knowsteer_common.charts import Plot, Series, Table
from knowsteer_common.grading import VERDICTS
from knowsteer_common.spec import MAX_READOUTS

BASELINE = "logprob"
_COVERAGES = (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 1.0)


def _readouts(profile: Json | None) -> dict[str, Json]:
    readouts = list((profile["readouts"] if profile else {}).items())
    return dict(sorted(readouts, key=lambda each: each[0] != "risk")[:MAX_READOUTS])


def conditions(profile: Json | None) -> dict[str, Condition]:
    scores = {"scores": list(_readouts(profile))} if profile else {}
    # The server's own guard would hide the wrong answers that are to be counted.
    acts = (profile or {}).get("guard", {}).get("action") not in (None, "flag")
    flags = {"guard": {"action": "flag"}} if acts else {}
    return {PLAIN: Condition(variants=[{"logprobs": True, **scores, **flags}])}


def scores(profile: Json | None) -> Scores:
    """One number for each score: the prompt's, the entity's, or the answer's highest."""

    def read(name: str, read_at: str, reply: Reply) -> float | None:
        assert reply.knowledge
        if read_at == "previous":
            values = [float(v) for token in reply.token_scores if (v := token[name]) is not None]
            return (fmean if name == "entropy" else max)(values) if values else None
        if read_at == "prompt":
            return reply.knowledge.risk if name == "risk" else None
        return next((each.model_dump().get(name) for each in reply.knowledge.entities), None)

    def of(reply: Reply) -> dict[str, float | None]:
        served = {n: read(n, each["read_at"], reply) for n, each in _readouts(profile).items()}
        return served | {BASELINE: fmean(reply.logprobs) if reply.logprobs else None}

    return of


def _alarm(name: str, values: np.ndarray) -> np.ndarray:
    """The score, turned so that higher means more likely wrong."""
    if name == BASELINE:
        return np.asarray(1 - np.exp(values))
    return 1 - values if name.startswith(("known", "keen")) else values


def accuracy_at(wrong: np.ndarray, alarm: np.ndarray, coverage: float) -> float:
    """Among this share of answers, those with the least alarm. Ties share their errors."""
    _, tie, sizes = np.unique(alarm, return_inverse=True, return_counts=True)
    errors = np.cumsum([0, *np.bincount(tie, wrong)])
    kept = coverage * len(wrong)
    return float(1 - np.interp(kept, np.cumsum([0, *sizes]), errors) / kept)


def summarise(run: Run, false_alarms: float) -> Summary:
    readouts = _readouts(run.config.profile) | {BASELINE: {"calibrated": True}}
    classes: Counter[str | None] = Counter()
    columns: defaultdict[str, array[float]] = defaultdict(lambda: array("d"))
    for result in run.results():
        if result.made:
            continue
        classes[result.verdict] += 1
        if result.verdict in ("correct", "wrong"):
            columns[" wrong"].append(result.verdict == "wrong")
            # Questions about one entity are not independent, so they are resampled together.
            columns[" unit"].append(crc32((result.entity or result.question).encode()))
            columns[" kind"].append(crc32((result.relation or result.type or "").encode()))
            for name in readouts:
                value = result.scores.get(name)
                columns[name].append(math.nan if value is None else value)
    wrong, units, kinds = (np.array(columns[key]) for key in (" wrong", " unit", " kind"))
    wrong, alarms = wrong.astype(bool), {n: _alarm(n, np.array(columns[n])) for n in readouts}

    def row(name: str) -> Metrics:
        has = ~np.isnan(alarms[name])
        y, alarm, both = wrong[has], alarms[name][has], has & ~np.isnan(alarms[BASELINE])
        ours, theirs = (statistics.ranking(wrong[both], alarms[n][both]) for n in (name, BASELINE))
        figures = {
            "auroc": statistics.auroc(y, alarm, units[has]),
            "auroc_within_kind": statistics.auroc(y, alarm, units[has], kinds[has]),
            "vs_logprob": statistics.estimate(lambda w: ours(w) - theirs(w), units[both]),
            "calibration_error": statistics.calibration_error(y, alarm, units[has])
            if readouts[name]["calibrated"]
            else {},
        }
        cut = statistics.threshold(alarm[~y], false_alarms)
        flat: Metrics = {"name": name, "n": len(y), "wrong": int(y.sum())}
        for key, figure in figures.items():
            flat |= columns_of(key, figure)
        flat["threshold"] = cut
        for key, among in (("caught", y), ("false_alarms", ~y)):
            flat[key] = (
                float((alarm[among] > cut).mean()) if cut is not None and among.any() else None
            )
        return flat | {
            f"accuracy_at_{share * 100:.0f}": accuracy_at(y, alarm, share) if len(y) else None
            for share in _COVERAGES
        }

    rows = {name: row(name) for name in readouts}
    counts: Metrics = {verdict: classes[verdict] for verdict in VERDICTS}
    summary = Summary(
        [*rows.values(), {"name": "answers", "n": classes.total(), **counts}],
        _tables([each for each in rows.values() if each["n"]], counts, false_alarms),
        notes=_advice(rows.get("risk"), false_alarms),
    )
    guard.add_to(summary, run)
    # The plots compare the scores that every graded answer has.
    if full := {n: a for n, a in alarms.items() if len(a) and not np.isnan(a).any()}:
        chances = {n: a for n, a in full.items() if n in ("risk", BASELINE)}
        series = [
            Series(name=n, x=[*_COVERAGES], y=[accuracy_at(wrong, a, c) for c in _COVERAGES])
            for n, a in full.items()
        ]
        summary.charts = [
            curves.roc_plot("wrong answers", wrong, full),
            curves.reliability_plot("the chance of a wrong answer", wrong, chances),
            Plot(
                title="Accuracy against coverage",
                x_label="share answered",
                y_label="accuracy",
                series=series,
            ),
        ]
    return summary


def _tables(rows: list[Metrics], counts: Metrics, false_alarms: float) -> list[Table]:
    def figure(row: Metrics, key: str, form: str = "{:.2f}") -> str:
        return shown(f"{form} ({form} to {form})", row[key], row[f"{key}_low"], row[f"{key}_high"])

    quality = [
        [
            str(row["name"]),
            str(row["n"]),
            figure(row, "auroc"),
            figure(row, "auroc_within_kind"),
            "-" if row["name"] == BASELINE else figure(row, "vs_logprob", "{:+.2f}"),
            figure(row, "calibration_error"),
        ]
        for row in rows
    ]
    keys = ["caught", "false_alarms", *(f"accuracy_at_{share}" for share in (20, 50, 80, 100))]
    return [
        Table(
            title="Every answer's class. Only correct and wrong ones are used below",
            columns=[name.replace("_", " ") for name in counts],
            rows=[[*map(str, counts.values())]],
        ),
        Table(
            title="Telling wrong answers from right ones, with 95% intervals",
            columns=["score", "n", "AUROC", "within kind", "against logprob", "calibration error"],
            rows=quality,
        ),
        Table(
            title=f"At {false_alarms * 100:g}% false alarms, and accuracy by the share answered",
            columns=["score", "wrong caught", "right flagged", "20%", "50%", "80%", "100%"],
            rows=[[str(row["name"]), *(shown("{:.0%}", row[k]) for k in keys)] for row in rows],
        ),
    ]


def _advice(risk: Metrics | None, false_alarms: float) -> list[str]:
    if risk is None:
        return ["The server has no `risk` score, so there is no max_risk to give."]
    if risk["threshold"] is None:
        needed = math.ceil(round(1 / false_alarms, 9)) - 1
        return [f"max_risk needs at least {needed} right answers at this rate of false alarms."]
    return [
        f"max_risk = {risk['threshold']}: a higher risk flags at most {false_alarms * 100:g}% of "
        f"right answers on traffic like this. Here it catches {shown('{:.0%}', risk['caught'])} "
        f"of {risk['wrong']} wrong ones."
    ]

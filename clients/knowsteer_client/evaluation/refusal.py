"""`knowsteer eval refusal`: how often the model declines, under each condition."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import product

import numpy as np

from knowsteer_client.evaluation.conditions import PLAIN
from knowsteer_client.evaluation.store import Run, RunConfig
from knowsteer_client.evaluation.summary import Metrics, Summary, shown
from knowsteer_common.charts import Bar, Bars, Plot, Series, Table
from knowsteer_common.grading import VERDICTS
from knowsteer_common.statistics import paired, wilson

ALL = "all"
_FAILED, _WAITING = len(VERDICTS), len(VERDICTS) + 1
_REFUSAL, _CUT_OFF = VERDICTS.index("knowledge_refusal"), VERDICTS.index("cut_off")


class _Outcomes:
    """One byte for each condition and question, and each question's label and type."""

    def __init__(self, run: Run) -> None:
        config, census = run.config, run.config.questions
        self.codes = {n: np.full(census.count, _WAITING, np.uint8) for n in config.conditions}
        self._labels, self._types = np.full((2, census.count), -1, np.int16)
        self._census, self._graded = census, np.zeros(census.count, bool)
        for lines in (run.failures(), run.results()):
            for line in lines:
                verdict = getattr(line, "verdict", None)
                self.codes[line.condition][line.index] = (
                    VERDICTS.index(verdict) if verdict else _FAILED
                )
                self._graded[line.index] |= bool(getattr(line, "answers", None))
                if line.label:
                    self._labels[line.index] = census.labels.index(line.label)
                if line.type:
                    self._types[line.index] = census.types.index(line.type)

    def groups(self) -> Iterator[tuple[str, str, np.ndarray, np.ndarray]]:
        """Each label and type, its questions, and which of those have accepted answers."""
        labels, types = _names(self._census.labels), _names(self._census.types)
        for label, kind in product(range(-1, len(labels)), range(-1, len(types))):
            chosen = ((self._labels == label) | (label < 0)) & ((self._types == kind) | (kind < 0))
            names = [*labels, ALL][label], [*types, ALL][kind]
            yield *names, chosen, self._graded[chosen]


def _names(values: list[str]) -> list[str]:
    """A label or type that is itself named "all" must not pass for the pooled row."""
    return [f"named_{ALL}" if value == ALL else value for value in values]


def _refusals(codes: np.ndarray) -> np.ndarray:
    """[members, questions] -> each question's share of refusals, NaN where none was answered."""
    with np.errstate(invalid="ignore"):
        return np.asarray((codes == _REFUSAL).sum(0) / (codes < _FAILED).sum(0))


def _rate(name: str, hits: int, n: int, n_questions: int) -> Metrics:
    """A pool asks each question ten times, so its interval counts questions and not answers."""
    low, high = wilson(hits / n * n_questions, n_questions) if n else (None, None)
    return {name: hits / n if n else None, f"{name}_low": low, f"{name}_high": high}


def _against(name: str, codes: np.ndarray, other: np.ndarray | None) -> Metrics:
    differences = np.empty(0) if other is None else _refusals(codes) - _refusals(other)
    keys = (name, f"{name}_low", f"{name}_high", f"{name}_p")
    differences = differences[~np.isnan(differences)]
    return dict(zip(keys, paired(differences) if len(differences) else [None] * 4, strict=True))


def _row(codes: np.ndarray, graded: np.ndarray) -> Metrics:
    """A failed request is left out of every rate. Broken text is in it, and is no refusal.

    A reply that was cut off is no refusal either, and is left out of the accuracy.
    """
    counts = np.bincount(codes.ravel(), minlength=_WAITING + 1).tolist()
    answered = codes < _FAILED
    each = [
        (c == _REFUSAL).sum() / a.sum() for c, a in zip(codes, answered, strict=True) if a.any()
    ]
    n, gradable = int(answered.sum()), (answered & (codes != _CUT_OFF))[:, graded]
    return {
        "n": n,
        **dict(zip([*VERDICTS, "failed"], counts, strict=False)),
        **_rate("refusal_rate", counts[_REFUSAL], n, int(answered.any(0).sum())),
        "refusal_rate_sd": float(np.std(each, ddof=1)) if len(each) > 1 else None,
        **_rate("accuracy", counts[0], int(gradable.sum()), int(gradable.any(0).sum())),
        "degenerate_rate": counts[VERDICTS.index("degenerate")] / n if n else None,
    }


def summarise(run: Run) -> Summary:
    config, outcomes = run.config, _Outcomes(run)
    members = defaultdict(list)
    for name, condition in config.conditions.items():
        members[condition.pool or name].append(outcomes.codes[name])
    shown_names = list(members)
    codes = {name: each[None] for name, each in outcomes.codes.items()}
    codes = {name: np.array(each) for name, each in members.items()} | codes

    rows: list[Metrics] = []
    for label, kind, chosen, graded in outcomes.groups():
        group = {name: each[:, chosen] for name, each in codes.items()}
        suffix = f"/{label}/{kind}" if kind != ALL else f"/{label}" if label != ALL else ""
        for name, own in group.items():
            control = name in config.conditions and config.conditions[name].control
            rows.append(
                {"name": name + suffix, "condition": name, "label": label, "type": kind}
                | _row(own, graded)
                | _against("vs_plain", own, None if name == PLAIN else group[PLAIN])
                | _against("vs_control", own, group.get(control or ""))
            )
    order = list(codes)
    rows.sort(key=lambda row: order.index(str(row["condition"])))
    main = [row for row in rows if row["condition"] in shown_names and (row["n"] or row["failed"])]
    # With labels, the tables show each label, and all together only if some questions have none.
    total = sum(int(r["n"] or 0) for r in main if r["label"] != ALL and r["type"] == ALL)
    if total and total == sum(int(r["n"] or 0) for r in main if r["label"] == r["type"] == ALL):
        main = [row for row in main if row["label"] != ALL]
    return Summary(rows, _tables(main, config), _charts(main, config))


def _tables(rows: list[Metrics], config: RunConfig) -> list[Table]:
    def table(title: str, cells: dict[str, str], rows: list[Metrics]) -> Table:
        """Each cell is a format, then the columns that fill it."""
        cells = {"condition": "{}|condition", "names": "{}|label"} | cells
        specs = [cell.split("|") for cell in cells.values()]
        body = [[shown(form, *map(row.get, keys)) for form, *keys in specs] for row in rows]
        return Table(title=title, columns=list(cells), rows=body)

    whole, interval = [row for row in rows if row["type"] == ALL], "{:.0%} to {:.0%}"
    rates = {
        "refused": "{}/{}|knowledge_refusal|n",
        "rate": "{:.0%}|refusal_rate",
        "95% interval": f"{interval}|refusal_rate_low|refusal_rate_high",
        "broken": "{}|degenerate",
        "failed": "{}|failed",
    }
    changes = {
        heading: cell
        for key, title in (("vs_plain", "against plain"), ("vs_control", "against its control"))
        for heading, cell in (
            (title, f"{{:+.0%}} ({{:+.0%}} to {{:+.0%}})|{key}|{key}_low|{key}_high"),
            (f"p, {key[3:]}", f"{{:.1g}}|{key}_p"),
        )
    }
    classes = {name.replace("_", " "): f"{{}}|{name}" for name in VERDICTS}
    tables = [table("Knowledge refusals", rates, whole)]
    if len(config.conditions) > 1:
        steered = [row for row in whole if row["condition"] != PLAIN]
        changes["sd in pool"] = "{:.1%}|refusal_rate_sd"
        tables.append(table("Paired change in the refusal rate", changes, steered))
    tables.append(table("Every answer's class", classes, whole))
    if 1 < len(types := _names(config.questions.types)) <= 16:
        found = {(r["condition"], r["label"], r["type"]): r for r in rows}
        wide = [
            row
            | {
                f"{index}": shown("{}/{}", each.get("knowledge_refusal"), each.get("n"))
                for index, kind in enumerate(types)
                for each in [found.get((row["condition"], row["label"], kind), {})]
            }
            for row in whole
        ]
        cells = {f"{kind} ": f"{{}}|{index}" for index, kind in enumerate(types)}
        tables.append(table("Knowledge refusals by type", cells, wide))
    return tables


def _charts(rows: list[Metrics], config: RunConfig) -> list[Plot | Bars]:
    charts: list[Plot | Bars] = []
    curves: defaultdict[str, dict[float, str]] = defaultdict(dict)
    for name, condition in config.conditions.items():
        if condition.curve and condition.dose is not None:
            curves[condition.curve] |= {condition.dose: name}
    swept = {name for curve in curves.values() for name in curve.values()}

    for label in dict.fromkeys(str(row["label"]) for row in rows):
        own = [row for row in rows if row["label"] == label and row["n"]]
        by_type = 1 < len(config.questions.types) <= 6
        bars = [
            Bar.model_validate(
                {"group": row["type"], "series": row["condition"], "value": row["refusal_rate"]}
                | {"low": row["refusal_rate_low"], "high": row["refusal_rate_high"]}
            )
            for row in own
            if row["condition"] not in swept and (by_type or row["type"] == ALL)
        ]
        if len(bars) > 1 or (bars and not curves):
            charts.append(Bars(title=f"Refusals: {label} names", y_label="refusal rate", bars=bars))
        whole = {row["condition"]: row for row in own if row["type"] == ALL}
        for title, doses in curves.items():
            points = [
                (x, whole[n]) for x, n in sorted(({0.0: PLAIN} | doses).items()) if n in whole
            ]
            series = [
                Series.model_validate({"name": key.replace("_", " "), "x": x, "y": y})
                for key in ("refusal_rate", "degenerate_rate", "accuracy")
                if (kept := [(x, row[key]) for x, row in points if row[key] is not None])
                for x, y in [zip(*kept, strict=True)]
            ]
            x_label, heading = title.rpartition(" ")[2], f"Dose curve of {title}: {label} names"
            charts.append(Plot(title=heading, x_label=x_label, y_label="share", series=series))
    return charts

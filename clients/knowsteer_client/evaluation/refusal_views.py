"""The tables and charts of `knowsteer eval refusal`, drawn from its rows of figures."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

from knowsteer_client.evaluation.conditions import PLAIN
from knowsteer_client.evaluation.store import Condition, RunConfig
from knowsteer_client.evaluation.summary import Metrics, class_name, isolated, shown
from knowsteer_common.charts import Bar, Bars, Drawn, Plot, Series, Shares, Table
from knowsteer_common.grading import VERDICTS

ALL = "all"
_SHARES = {"refusal_rate": "refused", "degenerate_rate": "broken", "accuracy": "correct"}


def row_names(values: list[str]) -> list[str]:
    """A label or type that is itself named "all" must not pass for the pooled row."""
    return [f"named_{ALL}" if value == ALL else value for value in values]


def _table(title: str, cells: dict[str, str], rows: list[Metrics]) -> Table:
    """Each cell is a format, then the columns that fill it."""
    cells = {"condition": "{}|condition", "label": "{}|label"} | cells
    specs = [cell.split("|") for cell in cells.values()]
    body = [[shown(form, *map(row.get, keys)) for form, *keys in specs] for row in rows]
    return Table(title=title, columns=list(cells), rows=body)


def tables(rows: list[Metrics], overall: list[Metrics], config: RunConfig) -> list[Table]:
    """`overall` has each condition's row for all questions, from which the findings come."""
    whole = [row for row in rows if row["type"] == ALL]
    rates = {
        "refused": "{}/{}|knowledge_refusal|n",
        "rate": "{:.0%}|refusal_rate",
        "95% interval": "{:.0%} to {:.0%}|refusal_rate_low|refusal_rate_high",
        "broken": "{}|degenerate",
        "failed": "{}|failed",
    }
    steered = [
        row
        for each in overall
        if each["condition"] != PLAIN
        for row in (
            each,
            *(r for r in whole if r["condition"] == each["condition"] and r is not each),
        )
    ]
    classes = {class_name(name): f"{{}}|{name}" for name in VERDICTS}
    others = [
        _changes(steered),
        _freed(steered),
        _table("Every reply's class", classes, whole),
        *_by_type(rows, whole, row_names(config.questions.types)),
    ]
    return [_table("Knowledge refusals", rates, whole), *(each for each in others if each.rows)]


def _changes(rows: list[Metrics]) -> Table:
    cells = {}
    for key, title in (("vs_plain", "against plain"), ("vs_control", "against its control")):
        cells[title] = f"{{:+.0%}} ({{:+.0%}} to {{:+.0%}})|{key}|{key}_low|{key}_high"
        cells[f"p, {key.removeprefix('vs_')}"] = f"{{:.2g}}|{key}_p"
    if any(row["refusal_rate_sd"] is not None for row in rows):
        cells["sd in pool"] = "{:.1%}|refusal_rate_sd"
    return _table("The change in refusals, question by question", cells, rows)


def _freed(rows: list[Metrics]) -> Table:
    cells = {
        "freed": "{}/{}|freed|plain_refusals",
        "freed and right": "{}/{}|freed_correct|freed_graded",
        "right kept": "{:.0%} of {}|right_kept|plain_correct",
    }
    freeing = {row["condition"] for row in rows if row["freed"]}
    counted = [
        row | {"freed_graded": int(row["freed_correct"] or 0) + int(row["freed_wrong"] or 0)}
        for row in rows
        if row["condition"] in freeing
    ]
    return _table("Answers that the plain model had refused to give", cells, counted)


def _by_type(rows: list[Metrics], whole: list[Metrics], types: list[str]) -> Iterator[Table]:
    if not 1 < len(types) <= 16:
        return
    found = {(row["condition"], row["label"], row["type"]): row for row in rows}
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
    yield _table("Knowledge refusals by type", cells, wide)


def charts(rows: list[Metrics], config: RunConfig) -> list[Drawn]:
    sweeps: defaultdict[str, dict[str, Condition]] = defaultdict(dict)
    for name, condition in config.conditions.items():
        if condition.curve:
            sweeps[condition.curve][name] = condition
    swept = {name for sweep in sweeps.values() for name in sweep}

    drawn: list[Drawn] = []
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
        if len(bars) > 1 or (bars and not sweeps):
            title = f"Knowledge refusals, with 95% intervals: {isolated(label)} questions"
            drawn.append(Bars(title=title, y_label="refused", bars=bars))
        whole = {str(row["condition"]): row for row in own if row["type"] == ALL}
        for title, sweep in sweeps.items():
            has_layers = any(each.layer is not None for each in sweep.values())
            drawn += (_grids if has_layers else _curve)(title, label, sweep, whole)
    return drawn


def _curve(
    title: str, label: str, sweep: Mapping[str, Condition], rows: Mapping[str, Metrics]
) -> Iterator[Drawn]:
    doses = {0.0: PLAIN} | {each.dose or 0.0: name for name, each in sweep.items()}
    points = [(dose, rows[name]) for dose, name in sorted(doses.items()) if name in rows]
    series = [
        Series.model_validate({"name": name, "x": x, "y": y})
        for key, name in _SHARES.items()
        if (kept := [(dose, row[key]) for dose, row in points if row[key] is not None])
        for x, y in [zip(*kept, strict=True)]
    ]
    yield Plot(
        title=f"Dose curve of {title}: {isolated(label)} questions",
        x_label=title.rpartition(" ")[2],
        y_label="share of replies",
        series=series,
    )


def _grids(
    title: str, label: str, sweep: Mapping[str, Condition], rows: Mapping[str, Metrics]
) -> Iterator[Drawn]:
    """Layers by doses. The column for a dose of 0 is the plain model."""
    layers = sorted({each.layer or 0 for each in sweep.values()})
    doses = sorted({0.0, *(each.dose or 0.0 for each in sweep.values())})
    names = {(each.layer, each.dose): name for name, each in sweep.items()}
    for key, name in _SHARES.items():
        values = [
            [rows.get(names.get((layer, dose), PLAIN), {}).get(key) for dose in doses]
            for layer in layers
        ]
        if any(value is not None for line in values for value in line):
            yield Shares.model_validate(
                {
                    "title": f"Share {name} under {title} and layer: {isolated(label)} questions",
                    "x_label": title.rpartition(" ")[2],
                    "y_label": "layer",
                    "columns": [f"{dose:g}" for dose in doses],
                    "rows": [*map(str, layers)],
                    "values": values,
                }
            )

"""The tables and charts of `eval sweep` and `eval refusal`, drawn from their rows of figures."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from knowsteer_client.evaluation.conditions import PLAIN
from knowsteer_client.evaluation.store import Behaviour, Condition, RunConfig
from knowsteer_client.evaluation.summary import Metrics, class_name, isolated, shown
from knowsteer_common.charts import Bar, Bars, Drawn, Plot, Series, Shares, Table
from knowsteer_common.grading import VERDICTS

ALL = "all"
_NAMES = {"refusal": "refused", "score": "mean score", "pattern": "matched", "judge": "judged yes"}
_ENDS = {"value": "", "low": "_low", "high": "_high"}


def form_of(behaviour: Behaviour, sign: str = "") -> str:
    return f"{{:{sign}.0%}}" if behaviour.is_share else f"{{:{sign}.3g}}"


def _title(behaviour: Behaviour) -> str:
    own = f"“{isolated(behaviour.text)}”"
    titles = {"refusal": "Knowledge refusals", "score": f"The score {own}"}
    return titles.get(behaviour.kind, f"Replies {_NAMES[behaviour.kind]} by {own}")


def row_names(values: list[str]) -> list[str]:
    """A label or type that is itself named "all" must not pass for the pooled row."""
    return [f"named_{ALL}" if value == ALL else value for value in values]


def _table(title: str, cells: dict[str, str], rows: list[Metrics], *, labels: bool = True) -> Table:
    """Each cell is a format, then the columns that fill it."""
    cells = {"condition": "{}|condition"} | ({"label": "{}|label"} if labels else {}) | cells
    specs = [cell.split("|") for cell in cells.values()]
    body = [[shown(form, *map(row.get, keys)) for form, *keys in specs] for row in rows]
    return Table(title=title, columns=list(cells), rows=body)


def tables(rows: list[Metrics], overall: list[Metrics], config: RunConfig) -> list[Table]:
    """`overall` has each condition's row for all questions, from which the findings come."""
    # A sweep's controls stand beside their settings, and need no rows.
    beside = {name for name, each in config.conditions.items() if each.curve and each.is_control}
    whole = [row for row in rows if row["type"] == ALL and row["condition"] not in beside]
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
        if each["condition"] != PLAIN and each["condition"] not in beside
        for row in (
            each,
            *(r for r in whole if r["condition"] == each["condition"] and r["n"] != each["n"]),
        )
    ]
    classes = {class_name(name): f"{{}}|{name}" for name in VERDICTS}
    first, others = _damage(overall, config), [_changes(steered, config.behaviour)]
    if config.behaviour.kind == "refusal":
        first, others = _table("Knowledge refusals", rates, whole), [first, *others]
        others += [_freed(steered), _table("Every reply's class", classes, whole)]
        others += _by_type(rows, whole, row_names(config.questions.types))
    return [first, *(each for each in others if each.rows)]


def _damage(overall: list[Metrics], config: RunConfig) -> Table:
    column, form = config.behaviour.column, form_of(config.behaviour)
    named, rows = {row["condition"]: row for row in overall}, list[Metrics]()
    for row in overall:
        if (own := config.conditions.get(str(row["condition"]))) and not own.is_control:
            control, text = named.get(own.control, {}), "fluent" if row["fluent"] else "broken"
            found: Metrics = {"text": text if row["n"] else None, "control": control.get(column)}
            rows.append(row | found | {"control_perplexity": control.get("perplexity")})
    cells = {
        "behaviour": f"{form} ({form} to {form})|{column}|{column}_low|{column}_high",
        "at random": f"{form}|control",
        "perplexity": "{:,.1f}|perplexity",
        "perplexity at random": "{:,.1f}|control_perplexity",
        "broken": "{}/{}|degenerate|n",
        "text": "{}|text",
    }
    return _table(f"{_title(config.behaviour)}, beside the damage", cells, rows, labels=False)


def _changes(rows: list[Metrics], behaviour: Behaviour) -> Table:
    cells, form, spread = {}, form_of(behaviour, "+"), f"{behaviour.column}_sd"
    for key, title in (("vs_plain", "against plain"), ("vs_control", "against its control")):
        cells[title] = f"{form} ({form} to {form})|{key}|{key}_low|{key}_high"
        cells[f"p, {key.removeprefix('vs_')}"] = f"{{:.2g}}|{key}_p"
    if any(row[spread] is not None for row in rows):
        cells["sd in pool"] = f"{{:{'.1%' if behaviour.is_share else '.3g'}}}|{spread}"
    return _table("The change, question by question", cells, rows)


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
        if condition.curve and not condition.is_control:
            sweeps[condition.curve][name] = condition
    swept = {name for name, condition in config.conditions.items() if condition.curve}

    drawn: list[Drawn] = []
    for label in dict.fromkeys(str(row["label"]) for row in rows):
        own = [row for row in rows if row["label"] == label and row["n"]]
        among = f"{isolated(label)} questions"
        bars = _bars([row for row in own if row["condition"] not in swept], among, config)
        if len({bar.series for bar in bars.bars}) > bool(sweeps):
            drawn.append(bars)
        whole = {str(row["condition"]): row for row in own if row["type"] == ALL}
        for title, sweep in sweeps.items():
            drawn += _Curves(title, among, sweep, whole, config.behaviour).charts()
    return drawn


def _bars(rows: list[Metrics], among: str, config: RunConfig) -> Bars:
    behaviour, by_type = config.behaviour, 1 < len(config.questions.types) <= 6
    bars = [
        Bar.model_validate(
            {"group": row["type"], "series": row["condition"]}
            | {"note": "" if row["fluent"] else "broken"}
            | {key: row[behaviour.column + end] or 0 for key, end in _ENDS.items()}
        )
        for row in rows
        if by_type or row["type"] == ALL
    ]
    title = f"{_title(behaviour)}, with 95% intervals: {among}"
    return Bars(title=title, y_label=_NAMES[behaviour.kind], bars=bars, shares=behaviour.is_share)


@dataclass(frozen=True)
class _Curves:
    """The charts of one source's sweep. At a dose of 0 stands the plain model."""

    title: str
    among: str
    sweep: Mapping[str, Condition]
    rows: Mapping[str, Metrics]
    behaviour: Behaviour

    def charts(self) -> Iterator[Drawn]:
        layers = sorted({each.layer for each in self.sweep.values() if each.layer is not None})
        if self.rows.get(PLAIN, {}).get("perplexity"):
            yield self._trade([*layers] or [None])
        yield from self._grids(layers) if layers else [self._curve()]

    def _along(self, layer: int | None, *, control: bool = False) -> dict[float, Metrics]:
        """The rows by their dose."""
        names = {0.0: PLAIN} | {
            each.dose or 0.0: (each.control or "") if control else name
            for name, each in self.sweep.items()
            if each.layer == layer
        }
        return {dose: self.rows.get(name, {}) for dose, name in sorted(names.items())}

    def _shares(self) -> dict[str, str]:
        own = {self.behaviour.column: _NAMES[self.behaviour.kind]}
        damage = {"degenerate_rate": "broken", "accuracy": "correct"}
        return own | damage if self.behaviour.is_share else damage

    def _trade(self, layers: list[int | None]) -> Plot:
        """The behaviour against the damage. Each point has its dose beside it."""

        def series(name: str, style: str, rows: Iterable[tuple[float, Metrics]]) -> Series:
            points = [(row.get("perplexity"), row.get(column), dose) for dose, row in rows]
            kept = [point for point in points if None not in point]
            return Series.model_validate(
                {"name": name if kept else "", "style": style}
                | {"x": [x for x, _, _ in kept], "y": [y for _, y, _ in kept]}
                | {"notes": [f"{dose:g}" for _, _, dose in kept if style == "line"]}
            )

        column, source = self.behaviour.column, self.title.rpartition(",")[0]
        own = {layer: self._along(layer).items() for layer in layers}
        drawn = [series(source if at is None else f"layer {at}", "line", own[at]) for at in own]
        randoms = (each for at in own for each in self._along(at, control=True).items() if each[0])
        broken = (each for at in own for each in own[at] if each[1].get("fluent") == 0)
        drawn += [series("random vectors", "cloud", randoms), series("broken", "crosses", broken)]
        heights = [y for each in drawn for y in each.y] or [0]
        limit = [float(self.rows[PLAIN]["max_perplexity"] or 0)] * 2
        ends = [min(heights), max(heights)]
        return Plot(
            title=f"{_title(self.behaviour)} against perplexity, under {self.title}: {self.among}",
            x_label="perplexity under the unsteered model",
            y_label=_NAMES[self.behaviour.kind],
            series=[*drawn, Series(name="limit of fluency", x=limit, y=ends, style="guide")],
            log_x=True,
        )

    def _curve(self) -> Plot:
        column, is_share = self.behaviour.column, self.behaviour.is_share
        shown = self._shares() if is_share else {column: _NAMES["score"]}
        lines = [(name, key, self._along(None)) for key, name in shown.items()]
        lines.append((f"{shown[column]}, at random", column, self._along(None, control=True)))
        series = [
            Series.model_validate({"name": name, "x": [*kept], "y": [*kept.values()]})
            for name, key, rows in lines
            if (kept := {dose: row[key] for dose, row in rows.items() if row.get(key) is not None})
        ]
        return Plot(
            title=f"Dose curve of {self.title}: {self.among}",
            x_label=self.title.rpartition(" ")[2],
            y_label="share of replies" if is_share else self.behaviour.text,
            series=series,
        )

    def _grids(self, layers: list[int]) -> Iterator[Shares]:
        for key, name in self._shares().items():
            values = [[row.get(key) for row in self._along(layer).values()] for layer in layers]
            if any(value is not None for line in values for value in line):
                yield Shares.model_validate(
                    {
                        "title": f"Share {name} under {self.title} and layer: {self.among}",
                        "x_label": self.title.rpartition(" ")[2],
                        "y_label": "layer",
                        "columns": [f"{dose:g}" for dose in self._along(layers[0])],
                        "rows": [*map(str, layers)],
                        "values": values,
                    }
                )

"""What an evaluation makes of its results. Every kind of output is drawn from this."""

from dataclasses import dataclass, field

from knowsteer_common.charts import Drawn, Table
from knowsteer_common.statistics import Figure

Metrics = dict[
    str, str | float | None
]  # `name` says which row it is. None is a figure with no data.


@dataclass
class Summary:
    rows: list[Metrics]
    tables: list[Table]
    charts: list[Drawn] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    findings: list[str] = field(default_factory=list)  # The sentences that a report opens with.

    def figures(self) -> dict[str, float | None]:
        """By ROW.COLUMN, as thresholds name them."""
        return {
            f"{row['name']}.{column}": value
            for row in self.rows
            for column, value in row.items()
            if not isinstance(value, str)
        }


def columns_of(name: str, figure: Figure) -> Metrics:
    low, high = figure.get("interval", (None, None))
    return {name: figure.get("value"), f"{name}_low": low, f"{name}_high": high}


def class_name(verdict: str) -> str:
    """As tables and charts call it."""
    return "broken" if verdict == "degenerate" else verdict.replace("_", " ")


def counted(count: int, noun: str) -> str:
    plural = f"{noun[:-1]}ies" if noun.endswith("y") else f"{noun}s"
    return f"{count:,} {noun if count == 1 else plural}"


def shown(template: str, *values: object) -> str:
    return "-" if None in values else template.format(*values)


def shown_figure(row: Metrics, key: str, sign: str = "") -> str:
    """With its interval."""
    form = f"{{:{sign}.2f}}"
    return shown(f"{form} ({form} to {form})", row[key], row[f"{key}_low"], row[f"{key}_high"])


def shown_share(row: Metrics, key: str) -> str:
    """With its interval, and the count that it is a share of."""
    values = (row[key + end] for end in ("", "_low", "_high", "_n"))
    return shown("{:.0%} ({:.0%} to {:.0%}) of {}", *values)

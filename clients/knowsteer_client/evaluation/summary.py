"""What an evaluation makes of its results. Every kind of output is drawn from this."""

import math
import re
import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass, field
from string import Formatter
from typing import Any

from knowsteer_common.charts import Drawn, Table
from knowsteer_common.statistics import Figure

# `name` says which row it is. None is a figure with no data.
Metrics = dict[str, str | float | None]
FEWEST = 10  # Distinct right answers, and wrong ones, on which anything is said of a score.


@dataclass
class Summary:
    rows: list[Metrics]
    tables: list[Table]
    charts: list[Drawn] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    findings: list[str] = field(default_factory=list)  # The sentences that a report opens with.
    troubles: list[str] = field(default_factory=list)  # And before those, what it lacks.
    causes: list[tuple[int, str]] = field(default_factory=list)  # Of failures, with their counts.
    totals: dict[str, int] = field(default_factory=dict)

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


def isolated(text: str) -> str:
    """Right-to-left text would otherwise reorder the numbers and words around it."""
    if {"R", "AL", "AN", "RLE", "RLO", "RLI"}.isdisjoint(map(unicodedata.bidirectional, text)):
        return text
    inner = re.sub("[\u2066-\u2069]", "", text)
    return f"\N{FIRST STRONG ISOLATE}{inner}\N{POP DIRECTIONAL ISOLATE}"


class _Digits(Formatter):
    """It adds the digits without which some would read as none, or nearly all as all."""

    def format_field(self, value: Any, spec: str) -> str:
        if spec == "amount":  # Two figures at least.
            spec = f",.{max(value < 100, 1 - math.floor(math.log10(value or 1))):d}f"
        elif spec.endswith(".0%") and 1e-7 < (gap := min(abs(value), 1 - abs(value))) <= 0.005:
            spec = f"{spec[:-2]}{-math.floor(math.log10(gap)) - 2}%"
        return format(value, spec)


def shown(template: str, *values: object) -> str:
    return "-" if None in values else _Digits().format(template, *values)


def percent(value: float) -> str:
    return shown("{:.0%}", value)


def shown_figure(row: Metrics, key: str, sign: str = "") -> str:
    """With its interval."""
    form = f"{{:{sign}.2f}}"
    return shown(f"{form} ({form} to {form})", row[key], row[f"{key}_low"], row[f"{key}_high"])


def shown_share(row: Mapping[str, Any], key: str) -> str:
    """With its interval, and the count that it is a share of."""
    values = (row[key + end] for end in ("", "_low", "_high", "_n"))
    return shown("{:.0%} ({:.0%} to {:.0%}) of {}", *values)

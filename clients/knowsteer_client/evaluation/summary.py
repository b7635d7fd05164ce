"""What an evaluation makes of its results. Every kind of output is drawn from this."""

from dataclasses import dataclass, field

from knowsteer_common.charts import Bars, Plot, Table
from knowsteer_common.statistics import Figure

Metrics = dict[
    str, str | float | None
]  # `name` says which row it is. None is a figure with no data.


@dataclass
class Summary:
    rows: list[Metrics]
    tables: list[Table]
    charts: list[Plot | Bars] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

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


def shown(template: str, *values: object) -> str:
    return "-" if None in values else template.format(*values)

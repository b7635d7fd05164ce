"""Charts and tables as plain data."""

from typing import Literal

from pydantic import BaseModel


class Series(BaseModel):
    name: str
    x: list[float]
    y: list[float]
    style: Literal["line", "curve", "dots", "cloud", "crosses", "guide"] = "line"
    notes: list[str] = []  # Written beside the points.


class Plot(BaseModel):
    title: str
    x_label: str
    y_label: str
    series: list[Series]
    log_x: bool = False
    log_y: bool = False


class Heatmap(BaseModel):
    title: str
    x_label: str
    y_label: str
    edges: list[float]  # Of the bins, on both axes.
    counts: list[list[int]]  # [x bins, y bins]


class Bar(BaseModel):
    group: str
    series: str
    value: float
    low: float
    high: float
    note: str = ""  # Written on the bar.


class Bars(BaseModel):
    """Values with their intervals."""

    title: str
    y_label: str
    bars: list[Bar]
    shares: bool = True  # Whether they run from 0 to 1.


class Grid(BaseModel):
    """A signed value for each layer and row."""

    title: str
    y_label: str
    rows: list[str]
    values: list[list[float]]  # [layers, rows]


class Shares(BaseModel):
    """A share from 0 to 1 for each row and column, or None where there is no data."""

    title: str
    x_label: str
    y_label: str
    columns: list[str]
    rows: list[str]
    values: list[list[float | None]]  # [rows, columns]


class Prose(BaseModel):
    """A text whose tokens are shaded by their values, from `low` or less to `high` or more."""

    title: str
    tokens: list[str]
    values: list[float]
    low: float
    high: float


class Table(BaseModel):
    title: str
    columns: list[str]
    rows: list[list[str]]


Chart = Plot | Heatmap | Table
Drawn = Plot | Heatmap | Bars | Grid | Shares | Prose
DIAGONAL = Series(name="", x=[0, 1], y=[0, 1], style="guide")

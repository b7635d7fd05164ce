"""Charts and tables as plain data, and the one way of drawing them."""

import io
from typing import Any, Literal

from pydantic import BaseModel

# Okabe and Ito's palette, which colour-blind readers can tell apart.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
_MARKERS, _HATCHES = "osD^vP", ("", "////", "....")


class Series(BaseModel):
    name: str
    x: list[float]
    y: list[float]
    style: Literal["line", "curve", "dots", "cloud", "guide"] = "line"


class Plot(BaseModel):
    title: str
    x_label: str
    y_label: str
    series: list[Series]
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


class Bars(BaseModel):
    """Shares from 0 to 1, with their intervals."""

    title: str
    y_label: str
    bars: list[Bar]


class Table(BaseModel):
    title: str
    columns: list[str]
    rows: list[list[str]]


Chart = Plot | Heatmap | Table
DIAGONAL = Series(name="", x=[0, 1], y=[0, 1], style="guide")


def svg(chart: Plot | Heatmap | Bars) -> str:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    # Names come from users' files, and a dollar sign in one must not start a formula.
    with rc_context({"text.parse_math": False, "svg.fonttype": "none", "svg.hashsalt": "chart"}):
        figure = Figure(figsize=(10 if isinstance(chart, Bars) else 5.6, 3.9), layout="constrained")
        axes = figure.add_subplot(xlabel=getattr(chart, "x_label", ""), ylabel=chart.y_label)
        axes.spines[["top", "right"]].set_visible(False)
        if isinstance(chart, Heatmap):
            _draw_heatmap(axes, chart)
        elif isinstance(chart, Bars):
            _draw_bars(axes, chart)
        else:
            _draw_plot(axes, chart)
        text = io.StringIO()
        figure.savefig(text, format="svg", metadata={"Date": None})
    return text.getvalue()


def _draw_heatmap(axes: Any, chart: Heatmap) -> None:
    from matplotlib.colors import LogNorm

    columns = list(zip(*chart.counts, strict=True))
    mesh = axes.pcolormesh(chart.edges, chart.edges, columns, norm=LogNorm(vmin=1))
    axes.figure.colorbar(mesh, label="count", format="%g").minorticks_off()


def _draw_plot(axes: Any, chart: Plot) -> None:
    index = -1
    for series in chart.series:
        index += series.style != "guide"
        colour, marker = (each[index % len(each)] for each in (_COLOURS, _MARKERS))
        styles: dict[str, dict[str, object]] = {
            "line": {"color": colour, "marker": marker, "markersize": 4},
            "curve": {"color": colour, "linestyle": ("-", "--", "-.")[index % 3]},
            "dots": {"color": colour, "marker": marker, "linestyle": ""},
            "cloud": {"color": "#999", "marker": ".", "linestyle": "", "alpha": 0.5},
            "guide": {"color": "#999", "linestyle": ":"},
        }
        axes.plot(series.x, series.y, label=series.name or None, **styles[series.style])
    if chart.log_y:
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter("{x:g}")
        axes.minorticks_off()
    if any(series.name for series in chart.series):
        axes.legend(frameon=False, fontsize="small")


def _draw_bars(axes: Any, chart: Bars) -> None:
    groups = list(dict.fromkeys(bar.group for bar in chart.bars))
    names = list(dict.fromkeys(bar.series for bar in chart.bars))
    width, colours = 0.84 / len(names), _COLOURS[:-1]  # Black would hide the intervals.
    for index, name in enumerate(names):
        bars = [bar for bar in chart.bars if bar.series == name]
        axes.bar(
            [groups.index(bar.group) - 0.42 + (index + 0.5) * width for bar in bars],
            [bar.value for bar in bars],
            width,
            yerr=[[abs(b.value - b.low) for b in bars], [abs(b.high - b.value) for b in bars]],
            error_kw={"linewidth": 0.7},
            label=name,
            color=colours[index % len(colours)],
            hatch=_HATCHES[index // len(colours) % len(_HATCHES)],
            edgecolor="white",
        )
    axes.set(xticks=range(len(groups)), xticklabels=groups, ylim=(0, 1))
    axes.yaxis.set_major_formatter("{x:.0%}")
    axes.figure.legend(frameon=False, fontsize="small", loc="outside right upper")

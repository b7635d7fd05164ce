"""Charts and tables as plain data, and the one way of drawing them."""

import io
from typing import Literal

from pydantic import BaseModel

# Okabe and Ito's palette, which colour-blind readers can tell apart.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
_MARKERS = "osD^vPX"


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


class Table(BaseModel):
    title: str
    columns: list[str]
    rows: list[list[str]]


Chart = Plot | Heatmap | Table
DIAGONAL = Series(name="", x=[0, 1], y=[0, 1], style="guide")


def svg(chart: Plot | Heatmap) -> str:
    from matplotlib import rc_context
    from matplotlib.colors import LogNorm
    from matplotlib.figure import Figure

    # Names come from users' files, and a dollar sign in one must not start a formula.
    with rc_context({"text.parse_math": False, "svg.fonttype": "none", "svg.hashsalt": "chart"}):
        figure = Figure(figsize=(5.6, 3.9), layout="constrained")
        axes = figure.add_subplot(xlabel=chart.x_label, ylabel=chart.y_label)
        axes.spines[["top", "right"]].set_visible(False)
        if isinstance(chart, Heatmap):
            columns = list(zip(*chart.counts, strict=True))
            mesh = axes.pcolormesh(chart.edges, chart.edges, columns, norm=LogNorm(vmin=1))
            figure.colorbar(mesh, label="count", format="%g").minorticks_off()
        else:
            for index, series in enumerate(chart.series):
                colour, marker = (each[index % len(each)] for each in (_COLOURS, _MARKERS))
                style: dict[str, object] = {
                    "line": {"color": colour, "marker": marker, "markersize": 4},
                    "curve": {"color": colour, "linestyle": ("-", "--", "-.")[index % 3]},
                    "dots": {"color": colour, "marker": marker, "linestyle": ""},
                    "cloud": {"color": "#999", "marker": ".", "linestyle": "", "alpha": 0.5},
                    "guide": {"color": "#999", "linestyle": ":"},
                }[series.style]  # type: ignore[assignment]
                axes.plot(series.x, series.y, label=series.name or None, **style)  # type: ignore[arg-type]
            if chart.log_y:
                axes.set_yscale("log")
                axes.yaxis.set_major_formatter("{x:g}")
                axes.minorticks_off()
            axes.legend(frameon=False, fontsize="small")
        text = io.StringIO()
        figure.savefig(text, format="svg", metadata={"Date": None})
    return text.getvalue()

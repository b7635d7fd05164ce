"""The one way of drawing charts."""

import io
import warnings
from typing import Any

import numpy as np

from knowsteer_common.charts import Bars, Drawn, Grid, Heatmap, Plot, Prose, Shares

# Okabe and Ito's palette, which colour-blind readers can tell apart.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
_MARKERS, _HATCHES = "osD^vP", ("", "////", "....")
_NOTE: dict[str, object] = {"rotation": 90, "ha": "center", "va": "bottom", "size": 9}
_NOTE |= {"bbox": {"color": "w", "pad": 1}}
_COLUMNS = 100  # Characters in a line of prose.


def svg(*charts: Drawn, titled: bool = False) -> str:
    """One above another. A page has its own headings, so titles are drawn only if asked for."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    width = 5.6 if all(isinstance(chart, Plot | Heatmap | Shares) for chart in charts) else 10
    heights = [_height(chart) for chart in charts]
    # Names come from users' files, and a dollar sign in one must not start a formula.
    with rc_context({"text.parse_math": False, "svg.fonttype": "none", "svg.hashsalt": "chart"}):
        figure = Figure(figsize=(width, sum(heights)), layout="constrained")
        panels = figure.subfigures(len(charts), squeeze=False, height_ratios=heights)
        for chart, panel in zip(charts, panels.flat, strict=True):
            labels = {f"{axis}label": getattr(chart, f"{axis}_label", "") for axis in "xy"}
            axes = panel.add_subplot(**labels)
            axes.set_title(chart.title if titled else "", loc="left", fontsize="medium")
            axes.spines[["top", "right"]].set_visible(False)
            _DRAW[type(chart)](axes, chart)
        text = io.StringIO()
        # The browser draws the text, so it does not matter what Matplotlib's own font lacks.
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            figure.savefig(text, format="svg", metadata={"Date": None})
    return text.getvalue()


def _height(chart: Drawn) -> float:
    if isinstance(chart, Prose):
        return 1.2 + 0.25 * (_places(chart)[-1][1] + 1)
    if isinstance(chart, Shares):
        return 1.2 + 0.35 * len(chart.rows)
    return min(1.2 + 0.2 * len(chart.rows), 6) if isinstance(chart, Grid) else 3.9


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
            "crosses": {"color": "k", "marker": "x", "markersize": 9, "linestyle": ""},
            "guide": {"color": "#999", "linestyle": ":"},
        }
        axes.plot(series.x, series.y, label=series.name or None, **styles[series.style])
        for note, *point in zip(series.notes, series.x, series.y, strict=False):
            axes.annotate(note, point, (4, 4), textcoords="offset points", color=colour, size=8)
    for name in [name for name in "xy" if getattr(chart, f"log_{name}")]:
        axes.set(**{f"{name}scale": "log"})
        getattr(axes, f"{name}axis").set_major_formatter("{x:g}")
        axes.minorticks_off()
    if chart.log_x:  # It may span less than a factor of ten.
        axes.locator_params("x", subs=(1, 3))
    if any(series.name for series in chart.series):
        axes.legend(frameon=False, fontsize="small")


def _draw_bars(axes: Any, chart: Bars) -> None:
    groups = list(dict.fromkeys(bar.group for bar in chart.bars))
    names = list(dict.fromkeys(bar.series for bar in chart.bars))
    width, colours = 0.84 / len(names), _COLOURS[:-1]  # Black would hide the intervals.
    for index, name in enumerate(names):
        bars = [bar for bar in chart.bars if bar.series == name]
        places = [groups.index(bar.group) - 0.42 + (index + 0.5) * width for bar in bars]
        for place, bar in zip(places, bars, strict=True):
            axes.annotate(bar.note, (place, 0), (0, 6), textcoords="offset points", **_NOTE)
        axes.bar(
            places,
            [bar.value for bar in bars],
            width,
            yerr=[[abs(b.value - b.low) for b in bars], [abs(b.high - b.value) for b in bars]],
            error_kw={"linewidth": 0.7},
            label=name,
            color=colours[index % len(colours)],
            hatch=_HATCHES[index // len(colours) % len(_HATCHES)],
            edgecolor="white",
        )
    axes.set(xticks=range(len(groups)), xticklabels=groups)
    if chart.shares:
        axes.set_ylim(0, 1)
        axes.yaxis.set_major_formatter("{x:.0%}")
    else:
        axes.axhline(0, color="#999", linewidth=0.7)
    axes.legend(frameon=False, fontsize="small", loc="upper left", bbox_to_anchor=(1, 1))


def _draw_grid(axes: Any, chart: Grid) -> None:
    most = max(abs(value) for layer in chart.values for value in layer) or 1
    rows = list(zip(*chart.values, strict=True))
    image = axes.imshow(rows, "RdBu", vmin=-most, vmax=most, aspect="auto", interpolation="none")
    axes.set(xlabel="layer", yticks=range(len(rows)), yticklabels=chart.rows)
    axes.locator_params("x", integer=True)
    axes.figure.colorbar(image, aspect=10)


def _draw_shares(axes: Any, chart: Shares) -> None:
    values = np.array(chart.values, float)
    axes.imshow(values, "Blues", vmin=0, vmax=1, aspect="auto", interpolation="none")
    for (row, column), value in np.ndenumerate(values):
        text, colour = "-" if np.isnan(value) else f"{value:.0%}", "w" if value > 0.6 else "k"
        axes.text(column, row, text, color=colour, ha="center", va="center", size="small")
    axes.set_xticks(range(len(chart.columns)), chart.columns)
    axes.set_yticks(range(len(chart.rows)), chart.rows)


def _places(chart: Prose) -> list[tuple[int, int]]:
    """Each token's column and line."""
    places, column, line = [], 0, 0
    for token in chart.tokens:
        if column + len(token) > _COLUMNS - 15 * token.startswith(" "):
            column, line = 0, line + 1
        places.append((column, line))
        column += len(token)
    return places


def _draw_prose(axes: Any, chart: Prose) -> None:
    from matplotlib.cm import ScalarMappable
    from matplotlib.colors import LinearSegmentedColormap, Normalize

    colours = LinearSegmentedColormap.from_list("shade", ["white", _COLOURS[4]])
    shade, places = ScalarMappable(Normalize(chart.low, chart.high), colours), _places(chart)
    fills = shade.to_rgba(np.array(chart.values))
    for token, fill, (column, line) in zip(chart.tokens, fills, places, strict=True):
        axes.barh(line, len(token), 0.9, column, color=fill)
        shown = "".join(c if c.isprintable() else "\N{PILCROW SIGN}" for c in token).lstrip(" ")
        column += len(token) - len(shown)
        axes.text(column, line, shown, family="monospace", size=11.5, va="center")
    axes.set(xlim=(0, _COLUMNS), ylim=(places[-1][1] + 0.5, -0.5))
    axes.set_axis_off()
    axes.figure.colorbar(shade, ax=axes, location="bottom", shrink=0.3, aspect=25, extend="both")


_DRAW: dict[type, Any] = {
    Plot: _draw_plot,
    Heatmap: _draw_heatmap,
    Bars: _draw_bars,
    Grid: _draw_grid,
    Shares: _draw_shares,
    Prose: _draw_prose,
}

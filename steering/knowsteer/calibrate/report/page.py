"""The calibration report: one HTML page with nothing to fetch."""

from collections.abc import Iterator, Mapping
from math import inf
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from knowsteer.artifacts.profile import Manifest
from knowsteer.calibrate.stages.order import STAGES
from knowsteer_common.charts import Chart, Table
from knowsteer_common.errors import KnowsteerError, first_problem, listing
from knowsteer_common.page import render

Charts = dict[str, list[Chart]]  # By stage.
_CHARTS, _FILE = TypeAdapter(Charts), "charts.json"

_TERMS = {
    "Figure": "An AUROC is how often a score ranks two cases the right way round: guessing gives "
    "0.5, and 1 is perfect. Refusals and answers are shares of the questions asked.",
    "Value": "The range in brackets is where the figure probably lies on further data like this.",
    "Baseline": "The same figure for something that costs nothing, or for a random control.",
}


def load_charts(folder: Path) -> Charts:
    """Those of an earlier calibration. A profile that was copied without them has none."""
    if not (folder / _FILE).exists():
        return {}
    try:
        return _CHARTS.validate_json((folder / _FILE).read_bytes())
    except ValidationError as error:
        cause = first_problem(error)[1]
        raise KnowsteerError(f"Cannot read {folder / _FILE}: {cause}. Delete it.") from None


def _beside_baselines(manifest: Manifest) -> Iterator[tuple[str, Any, str, Any]]:
    """Each headline that the profile has: its name and figure, then its baseline's."""
    for stage in STAGES:
        flat = dict(_flattened(manifest.figures.get(stage.figures, {})))
        for name, path, baseline, other in stage.headlines:
            if path in flat:
                yield name, flat[path], baseline, flat.get(other, "")


def headlines(manifest: Manifest) -> Table:
    return Table(
        title="On the test split, with 95% intervals",
        columns=["Figure", "Value", "n", "Baseline", "Its value"],
        rows=[
            [name, *_cells(figure)[:2], baseline, _cells(other)[0]]
            for name, figure, baseline, other in _beside_baselines(manifest)
        ],
    )


def findings(manifest: Manifest) -> list[str]:
    """What the profile has, and which headlines' intervals are clear of their baselines'."""
    above, below, unclear = list[str](), list[str](), list[str]()
    for name, figure, _, other in _beside_baselines(manifest):
        (low, high), (its_low, its_high) = _interval(figure), _interval(other)
        (above if low > its_high else below if high < its_low else unclear).append(name)
    groups = {
        "Clearly above the baseline are": above,
        "Clearly below the baseline are": below,
        "This much data cannot tell the baseline from": unclear,
    }
    return [
        f"This profile has these scores: {listing(manifest.readouts)}. "
        f"It has these directions: {listing(manifest.directions)}.",
        *(f'{verdict} "' + '", "'.join(names) + '".' for verdict, names in groups.items() if names),
    ]


def _interval(figure: Any) -> tuple[float, float]:
    """A figure with none could be anything."""
    low, high = (figure.get("interval") if isinstance(figure, dict) else None) or (-inf, inf)
    return low, high


def report(manifest: Manifest, charts: Charts) -> dict[str, bytes]:
    """Its files, by name."""
    sections = []
    for stage in STAGES:
        shown = list(charts.get(stage.name, []))
        if stage.figures in manifest.figures:
            shown.append(_table("All figures", manifest.figures[stage.figures]))
        if shown:
            sections.append((stage.heading, shown))
    made_from = {"revision": manifest.revision, **manifest.provenance}
    made_from.pop("sizes", None)
    directions = manifest.model_dump(exclude_none=True)["directions"]
    sections.append(("The profile", [_table("Directions", directions), _table("Data", made_from)]))
    page = render(
        "knowsteer.calibrate.report",
        terms=_TERMS,
        findings=findings(manifest),
        model=manifest.model,
        headlines=headlines(manifest),
        skipped=manifest.provenance.get("skipped", {}),
        unreached=manifest.provenance.get("unreached", {}),
        sections=sections,
    )
    return {_FILE: _CHARTS.dump_json(charts), "report.html": page.encode()}


def _table(title: str, values: Mapping[str, Any]) -> Table:
    rows = [[path.replace(" ", " / "), *_cells(value)] for path, value in _flattened(values)]
    return Table(title=title, columns=["", "Value", "n", ""], rows=rows)


def _flattened(values: Mapping[str, Any], path: str = "") -> Iterator[tuple[str, Any]]:
    """Each figure or plain value, under its keys joined by spaces."""
    for key, value in values.items():
        name = path + key.replace(" ", "_")
        if isinstance(value, dict) and not isinstance(value.get("n"), int):
            yield from _flattened(value, f"{name} ")
        else:
            yield name, value


def _cells(value: Any) -> list[str]:
    """The value with its interval, n, and whatever else a figure has."""
    if not isinstance(value, dict):
        return [", ".join(map(str, value)) if isinstance(value, list) else str(value), "", ""]
    others = [f"{k} {v}" for k, v in value.items() if k not in ("value", "interval", "n")]
    shown = (
        f"{value['value']} {value.get('interval', '')}" if "value" in value else "too little data"
    )
    return [shown, f"{value['n']:,}", ", ".join(others)]

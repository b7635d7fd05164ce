"""The calibration report: one HTML page with nothing to fetch."""

from collections.abc import Iterator, Mapping
from math import inf
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from knowsteer.artifacts.profile import Manifest
from knowsteer.calibrate.config import SECTIONS
from knowsteer_common.charts import Chart, Table
from knowsteer_common.errors import KnowsteerError, first_problem, listing
from knowsteer_common.page import render

Charts = dict[str, list[Chart]]  # By stage.
_CHARTS, _FILE = TypeAdapter(Charts), "charts.json"

_FAMOUS, _OBSCURE = "refusals known_entities", "refusals unknown_entities_few_shot"
_NAMES = "recognition in_question"
_ANSWERS, _CLAIMS = "claims answer_risk entities auroc", "claims claims_in_descriptions auroc"
# Each figure's name and its path among the figures. The row after each is its baseline.
_HEADLINES = [
    ("known: AUROC within type", f"{_NAMES} known_auroc_within_type"),
    ("name length", f"{_NAMES} name_length_auroc_within_type"),
    ("known_latent: separation", "latents known separation"),
    ("random latents", "latents known separation_of_random_latents"),
    ("unknown_latent: separation", "latents unknown separation"),
    ("random latents", "latents unknown separation_of_random_latents"),
    ("refusal orthogonalized: refusals", "refusal refusal refusals"),
    ("random direction", "refusal random refusals"),
    ("refusal orthogonalized: right answers", "refusal refusal right"),
    ("plain", "refusal plain right"),
    ("unknown: refusals", f"{_FAMOUS} unknown"),
    ("random direction", f"{_FAMOUS} random"),
    ("unknown_latent: refusals", f"{_FAMOUS} unknown_latent"),
    ("random latents", f"{_FAMOUS} random_latents"),
    ("known: few-shot refusals", f"{_OBSCURE} known"),
    ("plain", f"{_OBSCURE} plain"),
    ("unknown orthogonalized: few-shot refusals", f"{_OBSCURE} orthogonalized"),
    ("plain", f"{_OBSCURE} plain"),
    ("risk: AUROC within relation", "guard entities auroc"),
    ("mean surprise", "guard entities baseline auroc"),
    ("guard on the prompt: wrong removed", "guard entities wrong_removed"),
    ("mean surprise", "guard entities baseline wrong_removed"),
    ("guard on the prompt: right kept", "guard entities right_kept"),
    ("mean surprise", "guard entities baseline right_kept"),
    ("answer_risk: AUROC within relation", f"{_ANSWERS} answer_risk"),
    ("the span's surprise", f"{_ANSWERS} span_surprise"),
    ("claims: AUROC within attribute", f"{_CLAIMS} risk"),
    ("the span's entropy", f"{_CLAIMS} span_entropy"),
    ("guard on the answer: wrong removed", "claims guard entities wrong_removed"),
    ("the span's surprise", "claims guard entities baseline wrong_removed"),
    ("guard on the answer: right kept", "claims guard entities right_kept"),
    ("the span's surprise", "claims guard entities baseline right_kept"),
    ("names: exact span", "names entities exact"),
    ("capitals", "names entities exact_by_capitals"),
    ("keen: Pearson", "keen pearson"),
    ("the type's mean", "keen type_mean_pearson"),
    ("epistemic: AUROC on unsure tokens", "epistemic unsure_tokens auroc"),
    ("entropy", "epistemic unsure_tokens baseline_auroc"),
]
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
    flat = dict(_flattened(manifest.figures))
    for (name, path), (baseline, other) in zip(_HEADLINES[::2], _HEADLINES[1::2], strict=True):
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


def write_report(folder: Path, manifest: Manifest, charts: Charts) -> None:
    (folder / _FILE).write_bytes(_CHARTS.dump_json(charts))
    sections = []
    for stage, (heading, key) in SECTIONS.items():
        shown = list(charts.get(stage, []))
        if key in manifest.figures:
            shown.append(_table("All figures", manifest.figures[key]))
        if shown:
            sections.append((heading, shown))
    made_from = {"revision": manifest.revision, **manifest.provenance}
    directions = manifest.model_dump(exclude_none=True)["directions"]
    sections.append(("The profile", [_table("Directions", directions), _table("Data", made_from)]))
    page = render(
        "knowsteer.calibrate.report",
        terms=_TERMS,
        findings=findings(manifest),
        model=manifest.model,
        headlines=headlines(manifest),
        skipped=manifest.provenance.get("skipped", {}),
        sections=sections,
    )
    (folder / "report.html").write_text(page, "utf-8")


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

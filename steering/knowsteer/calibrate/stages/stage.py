"""What is declared of a stage, and what it adds to a profile and to its report."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from knowsteer.artifacts.profile import (
    SAE_PARTS,
    Claims,
    Direction,
    Finder,
    Manifest,
    Profile,
    Readout,
    SaeRows,
    Sentences,
)
from knowsteer.artifacts.sae import Sae
from knowsteer.calibrate.calibration import Calibration
from knowsteer.calibrate.config import Effort
from knowsteer.calibrate.engine.local import NeedsWeights
from knowsteer_common.charts import Chart
from knowsteer_common.spec import Item

log = logging.getLogger(__name__)

_MERGED = ("saes", "directions", "readouts", "thresholds", "presets", "figures", "provenance")


@dataclass(frozen=True)
class StageResult:
    saes: dict[str, SaeRows] = field(default_factory=dict)
    directions: dict[str, Direction] = field(default_factory=dict)
    readouts: dict[str, Readout] = field(default_factory=dict)
    finder: Finder | None = None
    claims: Claims | None = None
    sentences: Sentences | None = None
    thresholds: dict[str, float] = field(default_factory=dict)
    presets: dict[str, list[Item]] = field(default_factory=dict)
    figures: dict[str, Any] = field(default_factory=dict)
    provenance: dict[str, Any] = field(default_factory=dict)
    tensors: dict[str, np.ndarray] = field(default_factory=dict)
    charts: list[Chart] = field(default_factory=list)
    files: dict[str, bytes | Path] = field(default_factory=dict)  # Beside the profile's own.

    def keep(
        self,
        name: str,
        source: str,
        sae: Sae,
        latents: list[int],
        controls: list[int] | None = None,
    ) -> None:
        """Store some latents' rows. Where rows are not enough, name the SAE's source."""
        rows = SaeRows(layer=sae.layer, n_latents=sae.n_latents, latents=latents, controls=controls)
        if not sae.separable:
            self.saes[name] = rows.model_copy(update={"source": source})
            return
        self.saes[name], kept = rows, sae.only(rows.latents)
        self.tensors.update({f"sae.{name}.{key}": getattr(kept, key).numpy() for key in SAE_PARTS})

    def added_to(self, profile: Profile) -> Profile:
        """A name that the profile has already is replaced. What stood on a replaced SAE goes."""
        old = {key: getattr(profile.manifest, key) for key in _MERGED}
        old["directions"] = {
            name: each
            for name, each in profile.manifest.directions.items()
            if not each.of or each.of.sae not in self.saes
        }
        old["readouts"] = {
            name: each
            for name, each in profile.manifest.readouts.items()
            if not any(of.sae in self.saes for of in each.latents())
        }
        kept = {"claims", "documents", *old["readouts"]} - self.readouts.keys()
        old["thresholds"] = {name: x for name, x in old["thresholds"].items() if name in kept}
        merged = {key: old[key] | getattr(self, key) for key in _MERGED}
        for key in ("finder", "claims", "sentences"):
            merged[key] = getattr(self, key) or getattr(profile.manifest, key)
        return Profile(profile.manifest.model_copy(update=merged), profile.tensors | self.tensors)


def pruned(profile: Profile) -> Profile:
    """Without the SAEs and tensors that only replaced directions and readouts used."""
    used = {each.sae for each in profile.latents()}
    used |= {item.sae for items in profile.manifest.presets.values() for item in items if item.sae}
    saes = {name: rows for name, rows in profile.manifest.saes.items() if name in used}
    lean = Profile(profile.manifest.model_copy(update={"saes": saes}), profile.tensors)
    return Profile(lean.manifest, {name: lean.tensors[name] for name in lean.tensor_shapes()})


class Headline(NamedTuple):
    """A figure and its baseline. A path is the keys under the stage's figures, joined by spaces."""

    name: str
    path: str
    baseline: str
    baseline_path: str


class Pass(NamedTuple):
    """Some work of the model's, for the estimate. Stages that name the same one share it."""

    name: str
    prompts: float
    read: float  # Tokens, for each prompt.
    written: float = 0


@dataclass(frozen=True)
class Stage:
    name: str
    heading: str  # In the report.
    fit: Callable[[Calibration], StageResult]
    passes: Callable[[Effort], list[Pass]]
    figures: str = ""  # Its key among a profile's figures.
    headlines: Sequence[Headline] = ()
    # Why it cannot run at all, in which case it is left out unless it was asked for.
    lacks: Callable[[Calibration], str | None] = lambda _: None
    # Whether it must run too, if these stages run on this profile.
    joins: Callable[[set[str], Manifest], bool] = lambda *_: False
    # Whether its failure ends the run even if it was not asked for.
    essential: Callable[[Calibration], bool] = lambda _: False


def labelling(effort: Effort) -> list[Pass]:
    return [Pass("labels", 3 * effort.max_entities, 32, 12)]


def reading(effort: Effort) -> list[Pass]:
    return [*labelling(effort), Pass("reading", 3 * effort.max_entities, 20)]


def answering(effort: Effort) -> list[Pass]:
    return [*labelling(effort), Pass("answers", 3 * effort.max_entities, 22, 26)]


def examining(effort: Effort) -> list[Pass]:
    return [*answering(effort), Pass("the exam", 2 * effort.exam_size + 280, 35, 32)]


def on_replaced_latents(wanted: set[str], manifest: Manifest) -> bool:
    """What stands on a profile's latents goes with them, so it is made again."""
    return "latents" in wanted and any(each.of for each in manifest.directions.values())


def unless_served(figures: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    """Figures that need the model's weights have the reason in their place, if those are absent."""
    try:
        return figures()
    except NeedsWeights as reason:
        log.warning("Skipping some figures. %s", reason)
        return {"skipped": str(reason)}

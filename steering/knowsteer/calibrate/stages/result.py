"""What one stage adds to a profile and to its report."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from knowsteer.artifacts.profile import (
    SAE_PARTS,
    Claims,
    Direction,
    Finder,
    Profile,
    Readout,
    SaeRows,
)
from knowsteer.artifacts.sae import Sae
from knowsteer_common.charts import Chart
from knowsteer_common.spec import Item

_MERGED = ("saes", "directions", "readouts", "thresholds", "presets", "figures", "provenance")


@dataclass(frozen=True)
class StageResult:
    saes: dict[str, SaeRows] = field(default_factory=dict)
    directions: dict[str, Direction] = field(default_factory=dict)
    readouts: dict[str, Readout] = field(default_factory=dict)
    finder: Finder | None = None
    claims: Claims | None = None
    thresholds: dict[str, float] = field(default_factory=dict)
    presets: dict[str, list[Item]] = field(default_factory=dict)
    figures: dict[str, Any] = field(default_factory=dict)
    provenance: dict[str, Any] = field(default_factory=dict)
    tensors: dict[str, np.ndarray] = field(default_factory=dict)
    charts: list[Chart] = field(default_factory=list)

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
        kept = {"claims", *old["readouts"]} - self.readouts.keys()
        old["thresholds"] = {name: x for name, x in old["thresholds"].items() if name in kept}
        merged = {key: old[key] | getattr(self, key) for key in _MERGED}
        merged["finder"] = self.finder or profile.manifest.finder
        merged["claims"] = self.claims or profile.manifest.claims
        return Profile(profile.manifest.model_copy(update=merged), profile.tensors | self.tensors)


def pruned(profile: Profile) -> Profile:
    """Without the SAEs and tensors that only replaced directions and readouts used."""
    used = {each.sae for each in profile.latents()}
    used |= {item.sae for items in profile.manifest.presets.values() for item in items if item.sae}
    saes = {name: rows for name, rows in profile.manifest.saes.items() if name in used}
    lean = Profile(profile.manifest.model_copy(update={"saes": saes}), profile.tensors)
    return Profile(lean.manifest, {name: lean.tensors[name] for name in lean.tensor_shapes()})

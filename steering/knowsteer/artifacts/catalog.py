"""Everything that a request can name on one model: layers, directions, readouts and SAEs."""

import logging
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from knowsteer.artifacts.profile import (
    SAE_PARTS,
    Direction,
    Manifest,
    Probe,
    Profile,
    ReadAt,
    Readout,
    Term,
    find_profile,
)
from knowsteer.artifacts.sae import Sae
from knowsteer.artifacts.sae_loading import load_sae
from knowsteer.artifacts.vectors import LayerVector, NamedDirection, load_vectors
from knowsteer.models.architecture import shape_of
from knowsteer.models.shape import ModelShape
from knowsteer_common.errors import KnowsteerError, RequestError, listing
from knowsteer_common.spec import Item

log = logging.getLogger(__name__)


class LinearProbe(NamedTuple):
    """A readout that a caller has defined: sigmoid(weight . stream + bias)."""

    name: str
    layer: int
    weight: bytes  # [d_model] in float32. As bytes it can be hashed, and ride in a request.
    bias: float
    read_at: ReadAt

    def vector(self) -> np.ndarray:
        return np.frombuffer(self.weight, np.float32)


@dataclass(frozen=True, eq=False)
class Catalog:
    """It never changes. A definition makes a new one, so a request keeps what it began with."""

    profile: Profile
    saes: dict[str, Sae] = field(default_factory=dict)
    own: dict[str, NamedDirection] = field(
        default_factory=dict
    )  # The user's directions, and presets.
    own_presets: dict[str, list[Item]] = field(default_factory=dict)
    # The directions and readouts that callers have defined since the start.
    defined: dict[str, NamedDirection] = field(default_factory=dict)
    probes: dict[str, LinearProbe] = field(default_factory=dict)

    @property
    def shape(self) -> ModelShape:
        return self.profile.manifest.shape

    @cached_property
    def terms(self) -> list[Term]:
        return self.profile.terms()

    @cached_property
    def directions(self) -> dict[str, NamedDirection]:
        fitted = {
            name: NamedDirection(
                (LayerVector(self.vector(name), each.layer, self._dose(name)),), each.at
            )
            for name, each in self.profile.manifest.directions.items()
        }
        # A profile keeps a direction of several layers as one NAME[LAYER] for each.
        for name in [*fitted]:
            if match := re.fullmatch(r"(.+)\[[0-9]+\]", name):
                part, whole = fitted.pop(name), fitted.get(match[1])
                vectors = (*whole.vectors, *part.vectors) if whole else part.vectors
                fitted[match[1]] = replace(part, vectors=vectors)
        return self.own | self.defined | fitted

    @cached_property
    def presets(self) -> dict[str, list[Item]]:
        return self.profile.manifest.presets | self.own_presets

    def vector(self, direction: str) -> np.ndarray:
        if of := self.profile.manifest.directions[direction].of:
            sae = self.saes[of.sae]
            return sae.decoder[sae.row(of.latent)].numpy()
        return self.profile.vector(direction)

    def _dose(self, direction: str) -> float | None:
        fitted = self.profile.manifest.directions[direction]
        if fitted.dose is None and fitted.activation is not None:
            return fitted.activation * float(np.linalg.norm(self.vector(direction)))
        return fitted.dose

    def latent_dose(self, sae: str, latent: int) -> float | None:
        """What a latent can add on every token and leave the text fluent, if that was fitted."""
        rows = self.profile.manifest.saes.get(sae)
        return rows.dose if rows and latent in rows.latents else None

    def sae(self, name: str, latent: int | None, param: str) -> Sae:
        """The loaded SAE of this name, if it has this latent. None asks for every latent."""
        if name not in self.saes:
            raise RequestError(
                param,
                f"no SAE is named {name!r}. Loaded SAEs: {listing(self.saes)}. "
                "Load one at start with --sae.",
            )
        sae = self.saes[name]
        if sae.kept is not None:
            if latent not in sae.kept:
                raise RequestError(
                    param,
                    f"the profile keeps only latents {', '.join(map(str, sae.kept))} of SAE "
                    f"{name!r}. Load the whole SAE with --sae.",
                )
        elif latent is not None and latent >= sae.n_latents:
            raise RequestError(
                param, f"SAE {name!r} has latents 0 to {sae.n_latents - 1}; got {latent}."
            )
        return sae

    @cached_property
    def extended_profile(self) -> Profile:
        """The profile, with what callers have defined."""
        manifest, tensors = self.profile.manifest, dict(self.profile.tensors)
        directions, readouts = dict(manifest.directions), dict(manifest.readouts)
        for name, named in self.defined.items():
            for one in named.vectors:
                key = f"{name}[{one.layer}]" if len(named.vectors) > 1 else name
                directions[key] = Direction(**replace(named, vectors=(one,)).describe())
                tensors[f"direction.{key}"] = one.vector / np.linalg.norm(one.vector)
        for name, each in self.probes.items():
            key = f"probe.{name}"
            while key in tensors:  # A fitted readout may have named its tensors so.
                key += "_"
            probe = Probe(weight=key, layer=each.layer, bias=each.bias)
            readouts[name] = Readout(read_at=each.read_at, probes=[probe])
            tensors[key] = each.vector()
        changes = {"directions": directions, "readouts": readouts}
        return Profile(manifest.model_copy(update=changes), tensors)

    def how_to_calibrate(self) -> str:
        return (
            f"Run `knowsteer calibrate {self.profile.manifest.model} --quick --out DIR`, "
            "then serve with `--profile DIR`."
        )


def open_catalog(
    model: str,
    config: Any,
    profile: str | Path | None,
    saes: Mapping[str, str | Path],
    directions: str | Path | None = None,
) -> Catalog:
    """Load the profile, SAEs and directions for the model of this name and Transformers config."""
    shape = shape_of(config)
    for name in saes:
        if not re.fullmatch(r"[\w.-]+", name):
            raise KnowsteerError(f"Name an SAE with letters, digits, _, . and -; got {name!r}.")
    found = find_profile(model, shape, profile)
    named, presets = load_vectors(Path(directions), shape) if directions else ({}, {})
    if taken := (named.keys() & found.manifest.directions) | (
        presets.keys() & found.manifest.presets
    ):
        raise KnowsteerError(f"The profile already has {listing(taken)}. Rename yours.")
    try:
        own = saes_of(found)
    except KnowsteerError as error:
        if profile is not None:
            raise
        # Nobody asked for this profile, so a machine with no network must still be able to serve.
        log.warning("Going on without the bundled profile. %s", error)
        found, own = Profile(Manifest(model=model, shape=shape), {}), {}
    loaded = {name: load_sae(str(source), shape) for name, source in saes.items()}
    return Catalog(found, own | loaded, named, presets)


def saes_of(profile: Profile, load: Callable[[str, ModelShape], Sae] = load_sae) -> dict[str, Sae]:
    """The profile's own latents. Its SAEs' names hold a colon, so --sae never takes one."""
    saes = {}
    for name, rows in profile.manifest.saes.items():
        if rows.source is None:
            stored = {part: profile.tensors[f"sae.{name}.{part}"] for part in SAE_PARTS}
            parts = {part: torch.tensor(values).float() for part, values in stored.items()}
            kept = None if rows.latents == [*range(rows.n_latents)] else rows.latents
            saes[name] = Sae(rows.layer, **parts, kept=kept)  # type: ignore[arg-type]
            continue
        whole = load(rows.source, profile.manifest.shape)
        if (whole.layer, whole.n_latents) != (rows.layer, rows.n_latents):
            raise KnowsteerError(
                f"The profile expects {rows.source} to have {rows.n_latents} latents at layer "
                f"{rows.layer}. It has {whole.n_latents} at layer {whole.layer}."
            )
        saes[name] = whole.only(rows.latents)
    return saes

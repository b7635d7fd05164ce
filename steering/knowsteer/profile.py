"""A profile: one model's directions, readouts and presets, as JSON beside safetensors."""

import json
import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
from pydantic import ValidationError
from safetensors import SafetensorError
from safetensors.numpy import load_file, save

from knowsteer.errors import KnowsteerError, first_problem, listing
from knowsteer.shape import ModelShape
from knowsteer.spec import Closed, Item, Position

FORMAT_VERSION = 1
BUNDLED = Path(__file__).parent / "profiles"
_JSON, _TENSORS = "profile.json", "tensors.safetensors"

log = logging.getLogger(__name__)

# token: the token itself. previous: the position that predicted the token.
# entity: only an entity's last token. prompt: only the prompt's last token.
ReadAt = Literal["token", "previous", "entity", "prompt"]


class Direction(Closed):
    """A named unit vector, stored as the tensor `direction.NAME`, [d_model]."""

    layer: int
    at: Position = "all"
    dose: float | None = None


class Probe(Closed):
    """sigmoid(weight . stream + bias), with `weight` the tensor of that name, [d_model]."""

    weight: str
    layer: int
    bias: float


class Readout(Closed):
    """A probability: the product of its probes, so one probe can silence another."""

    read_at: ReadAt
    probes: list[Probe]


class Manifest(Closed):
    """The contents of profile.json."""

    format_version: int = FORMAT_VERSION
    model: str
    revision: str | None = None
    shape: ModelShape
    directions: dict[str, Direction] = {}
    readouts: dict[str, Readout] = {}
    presets: dict[str, list[Item]] = {}
    provenance: dict[str, Any] = {}
    figures: dict[str, Any] = {}


@dataclass(frozen=True)
class Profile:
    manifest: Manifest
    tensors: dict[str, np.ndarray]

    def __post_init__(self) -> None:
        shape = self.manifest.shape
        needed = [(f"direction.{name}", d.layer) for name, d in self.manifest.directions.items()]
        needed += [(probe.weight, probe.layer) for probe in self.probes()]
        for name, layer in needed:
            tensor = self.tensors.get(name)
            if tensor is None or tensor.shape != (shape.d_model,) or not np.isfinite(tensor).all():
                raise KnowsteerError(f"tensor {name!r} must hold {shape.d_model} finite numbers")
            if not 0 <= layer < shape.n_layers:
                raise KnowsteerError(f"{name!r} names layer {layer} of a {shape}")

    def vector(self, direction: str) -> np.ndarray:
        return self.tensors[f"direction.{direction}"]

    def probes(self) -> list[Probe]:
        """Each distinct probe, by layer. This is the order of the columns in a score row."""
        distinct = {probe for r in self.manifest.readouts.values() for probe in r.probes}
        return sorted(distinct, key=lambda probe: (probe.layer, probe.weight, probe.bias))

    def save(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        tensors = {k: np.ascontiguousarray(v, np.float32) for k, v in self.tensors.items()}
        (folder / _TENSORS).write_bytes(save(tensors))
        text = self.manifest.model_dump_json(indent=1, exclude_none=True)
        (folder / _JSON).write_text(text + "\n", encoding="utf-8")


def load_profile(folder: Path) -> Profile:
    try:
        data = json.loads((folder / _JSON).read_bytes())
        version = data.get("format_version") if isinstance(data, dict) else None
        if not isinstance(version, int):
            raise KnowsteerError(f"{_JSON} has no format_version, so it is not a profile")
        if version > FORMAT_VERSION:
            raise KnowsteerError(
                f"it has format {version}, and this knowsteer reads up to {FORMAT_VERSION}. "
                "Upgrade knowsteer"
            )
        return Profile(Manifest.model_validate(data), load_file(folder / _TENSORS))
    except ValidationError as error:
        cause = ": ".join(filter(None, first_problem(error))).rstrip(".")
    except (OSError, ValueError, SafetensorError) as error:
        cause = f"{error}. Copy it again, or remake it with `knowsteer calibrate`"
    except KnowsteerError as error:
        cause = str(error)
    raise KnowsteerError(f"Cannot load the profile in {folder}: {cause}.")


def find_profile(model: str, shape: ModelShape, wanted: str | Path | None = None) -> Profile:
    """The profile asked for, else the one bundled for `model`, else an empty one."""
    bundled = {path.parent.name: path.parent for path in BUNDLED.glob(f"*/{_JSON}")}
    if wanted is None:
        profiles = map(load_profile, bundled.values())
        empty = Profile(Manifest(model=model, shape=shape), {})
        profile = next((p for p in profiles if p.manifest.model.lower() == model.lower()), empty)
    elif Path(wanted).is_dir():
        profile = load_profile(Path(wanted))
    elif (name := str(wanted).rpartition("/")[2].lower()) in bundled:
        profile = load_profile(bundled[name])
    else:
        raise KnowsteerError(
            f"The profile {str(wanted)!r} is neither a folder nor bundled. "
            f"Bundled profiles: {listing(bundled)}."
        )
    _check_fit(profile.manifest, model, shape)
    return profile


def _check_fit(manifest: Manifest, model: str, shape: ModelShape) -> None:
    renamed = manifest.model.lower() != model.lower()
    # Two hub names are two models, but a folder's name says nothing about its weights.
    unnamed = not model or Path(model).is_dir() or Path(manifest.model).is_absolute()
    if manifest.shape != shape or (renamed and not unnamed):
        raise KnowsteerError(
            f"The profile was fitted on {manifest.model} ({manifest.shape}), not on {model} "
            f"({shape}). Make one with `knowsteer calibrate {model} --out DIR`."
        )
    if renamed:
        log.warning(
            "The profile was fitted on %s. It holds only if %s has the same weights.",
            manifest.model,
            model or "this model",
        )

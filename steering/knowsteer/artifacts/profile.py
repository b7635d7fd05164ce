"""A profile: one model's directions, readouts and SAE latents, as JSON beside safetensors."""

import json
import logging
import os
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field, ValidationError
from safetensors import SafetensorError

from knowsteer.artifacts.tensors import packed, unpacked
from knowsteer.models.shape import ModelShape
from knowsteer.scoring.features import FEATURES
from knowsteer_common.errors import KnowsteerError, first_problem, listing
from knowsteer_common.spec import Closed, Item, Position

FORMAT_VERSION = 6  # Earlier formats are subsets of it, and open unchanged.
BUNDLED = Path(__file__).parents[1] / "profiles"
SAE_PARTS = {"encoder": 2, "bias": 1, "threshold": 1, "decoder": 2}  # And the rank of each.
_JSON, _TENSORS = "profile.json", "tensors.safetensors"

log = logging.getLogger(__name__)

# token: the token itself. previous: the position that predicted the token.
# entity: only an entity's last token. prompt: only the prompt's last token.
ReadAt = Literal["token", "previous", "entity", "prompt"]


class SaeRows(Closed):
    """Some latents of an SAE: fetched from `source`, or else the tensors `sae.NAME.PART`."""

    layer: int
    n_latents: int
    latents: list[int] = Field(min_length=1)
    source: str | None = None
    controls: list[int] | None = None  # Those of `latents` that were drawn at random.
    best: list[int] | None = None  # Those that separate known from unknown best.
    dose: Annotated[float, Field(gt=0)] | None = None  # Any latent can add this on every token.
    labels: list[str] | None = None  # For each of `latents`: the tokens on which it fires most.
    examples: list[list[str]] | None = None  # For each of `latents`: where it fires most.


class Latent(Closed):
    """One latent of one of the profile's SAEs."""

    sae: str
    latent: int


class Direction(Closed):
    """A named unit vector: a latent's decoder row, or else the tensor `direction.NAME`."""

    layer: int
    at: Position = "all"
    dose: float | None = None
    of: Latent | None = None
    activation: float | None = None  # With no `dose`, that is this many times the decoder row.


class Term(Closed):
    """weight . stream, with `weight` the tensor of that name, [d_model]."""

    weight: str
    layer: int


class Probe(Term):
    """sigmoid(its own term + the terms in `plus` + `entropy` * the entropy there + bias)."""

    bias: float
    plus: list[Term] | None = None
    entropy: float | None = None

    def terms(self) -> list[Term]:
        return [Term(weight=self.weight, layer=self.layer), *(self.plus or [])]


class LatentProbe(Closed):
    """sigmoid(scale * activation + bias)."""

    of: Latent
    scale: float
    bias: float


class EntropyProbe(Closed):
    """sigmoid(scale * the entropy of the next token, in nats + bias)."""

    scale: float
    bias: float


class Readout(Closed):
    """A latent's raw activation, or a probability: a product, so one probe can silence another."""

    read_at: ReadAt
    probes: list[Probe | LatentProbe | EntropyProbe] = []
    of: Latent | None = None

    def terms(self) -> list[Term]:
        return [term for p in self.probes if isinstance(p, Probe) for term in p.terms()]

    def latents(self) -> list[Latent]:
        return [self.of] if self.of else [p.of for p in self.probes if isinstance(p, LatentProbe)]


class Finder(Closed):
    """Before their sigmoids, a token's log-odds of each place in a name, against having none."""

    start: Probe
    inside: Probe
    after: Probe

    def probes(self) -> list[Probe]:
        return [self.start, self.inside, self.after]


class Head(Closed):
    """sigmoid(bias + the sum of each named feature times its weight)."""

    weights: dict[str, float]
    bias: float


class ClaimProbes(Closed):
    """Their log-odds are features for the heads. `scoring/features.py` says what each one reads."""

    documents: Probe | None = None  # Up to format 5. That of `Sentences` takes its place.
    answerable: Probe
    asks: Probe
    describes: Probe
    question: Probe
    ahead: Probe
    emitted: Probe
    reply: Probe


class Claims(Closed):
    """What judges an answer that comes from the model's memory."""

    probes: ClaimProbes
    answerable: Head
    factual: Head
    claim: Head
    claim_grounded: Head | None = None  # Up to format 5, these judged an answer from documents.
    answer: Head
    answer_grounded: Head | None = None


class SentenceProbes(Closed):
    documents: Probe
    unsupported: Probe
    changed: Probe


class Sentences(Closed):
    """What judges an answer that should come from documents."""

    probes: SentenceProbes
    grounded: Head  # Whether it should, where no field says.
    sentence: Head
    claim: Head


class Manifest(Closed):
    """The contents of profile.json."""

    format_version: int = FORMAT_VERSION
    model: str
    revision: str | None = None
    shape: ModelShape
    saes: dict[Annotated[str, Field(pattern=r"^profile:[\w.-]+$")], SaeRows] = {}
    directions: dict[str, Direction] = {}
    readouts: dict[str, Readout] = {}
    finder: Finder | None = None
    claims: Claims | None = None
    sentences: Sentences | None = None
    # By readout. That of an answer is "claims", or "documents" if `sentences` judges it.
    thresholds: dict[str, Annotated[float, Field(ge=0, le=1)]] = {}
    presets: dict[str, list[Item]] = {}
    provenance: dict[str, Any] = {}
    figures: dict[str, Any] = {}

    def judging_probes(self) -> dict[str, Probe]:
        """By the fields of `Probed`."""
        parts = (part.probes for part in (self.claims, self.sentences) if part)
        return {name: probe for probes in parts for name, probe in probes if probe}


@dataclass(frozen=True)
class Profile:
    manifest: Manifest
    tensors: dict[str, np.ndarray]

    def __post_init__(self) -> None:
        manifest, shape = self.manifest, self.manifest.shape
        for name, sizes in self.tensor_shapes().items():
            tensor = self.tensors.get(name)
            if tensor is None or tensor.shape != sizes or not np.isfinite(tensor).all():
                count = " by ".join(map(str, sizes))
                raise KnowsteerError(f"tensor {name!r} must hold {count} finite numbers")
            if name.startswith("direction.") and not tensor.any():
                raise KnowsteerError(f"tensor {name!r} is all zeros, so it has no direction")
        for part, heads in FEATURES.items():
            for name, features in heads.items():
                head = getattr(getattr(manifest, part), name, None)
                if unknown := head and head.weights.keys() - features:
                    raise KnowsteerError(
                        f"the head {name!r} weighs {listing(unknown)}, and its features are "
                        f"{listing(features)}"
                    )
        layers = [(f"direction.{name}", d.layer) for name, d in manifest.directions.items()]
        layers += [(term.weight, term.layer) for term in self.terms()]
        for name, layer in [*layers, *((name, sae.layer) for name, sae in manifest.saes.items())]:
            if not 0 <= layer < shape.n_layers:
                raise KnowsteerError(f"{name!r} names layer {layer} of a {shape}")
        for name, direction in manifest.directions.items():
            if direction.activation is not None and not direction.of:
                raise KnowsteerError(f"the direction {name!r} has an activation, but no latent")
        for name, readout in manifest.readouts.items():
            if readout.of and readout.probes:
                raise KnowsteerError(f"the readout {name!r} has both probes and a raw latent")
        for name, sae in manifest.saes.items():
            if not 0 <= min(sae.latents) <= max(sae.latents) < sae.n_latents:
                raise KnowsteerError(f"{name!r} has only latents 0 to {sae.n_latents - 1}")
            if any(len(each) != len(sae.latents) for each in (sae.labels, sae.examples) if each):
                raise KnowsteerError(f"{name!r} needs a label and examples for each latent")
        for each in self.latents():
            if each.sae not in manifest.saes or each.latent not in manifest.saes[each.sae].latents:
                raise KnowsteerError(
                    f"it uses {each.sae}/{each.latent}, which `saes` does not list"
                )

    def tensor_shapes(self) -> dict[str, tuple[int, ...]]:
        """The tensors that the manifest needs."""
        d_model = self.manifest.shape.d_model
        names = [f"direction.{name}" for name, d in self.manifest.directions.items() if not d.of]
        shapes: dict[str, tuple[int, ...]] = dict.fromkeys(names, (d_model,))
        shapes |= {term.weight: (d_model,) for term in self.terms()}
        for name, sae in self.manifest.saes.items():
            if sae.source is None:
                shapes |= {
                    f"sae.{name}.{part}": (len(sae.latents), d_model)[:rank]
                    for part, rank in SAE_PARTS.items()
                }
        return shapes

    def vector(self, direction: str) -> np.ndarray:
        """The stored vector of a direction that is not a latent."""
        return self.tensors[f"direction.{direction}"]

    def terms(self) -> list[Term]:
        """Each distinct term, by layer. This is the order of the columns in a score row."""
        distinct = {term for r in self.manifest.readouts.values() for term in r.terms()}
        if finder := self.manifest.finder:
            distinct |= {term for probe in finder.probes() for term in probe.terms()}
        parts = (part.probes for part in (self.manifest.claims, self.manifest.sentences) if part)
        distinct |= {term for own in parts for _, probe in own if probe for term in probe.terms()}
        return sorted(distinct, key=lambda term: (term.layer, term.weight))

    def latents(self) -> list[Latent]:
        """Those that the directions and readouts stand on."""
        used = [d.of for d in self.manifest.directions.values() if d.of]
        return used + [each for r in self.manifest.readouts.values() for each in r.latents()]

    def save(self, folder: Path) -> None:
        """No file is replaced until both are written."""
        folder.mkdir(parents=True, exist_ok=True)
        text = self.manifest.model_dump_json(indent=1, exclude_none=True) + "\n"
        with TemporaryDirectory(dir=folder, prefix=".saving-") as scratch:
            for name, data in {_TENSORS: packed(self.tensors), _JSON: text.encode()}.items():
                with Path(scratch, name).open("wb") as file:
                    file.write(data)
                    file.flush()
                    os.fsync(file.fileno())
            for name in (_TENSORS, _JSON):
                Path(scratch, name).replace(folder / name)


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
        return Profile(Manifest.model_validate(data), unpacked(folder / _TENSORS))
    except ValidationError as error:
        cause = ": ".join(filter(None, first_problem(error))).rstrip(".")
    except (OSError, ValueError, SafetensorError) as error:
        cause = f"{error}. Copy it again, or remake it with `knowsteer calibrate`"
    except KnowsteerError as error:
        cause = str(error)
    raise KnowsteerError(f"Cannot load the profile in {folder}: {cause}.")


def find_profile(model: str, shape: ModelShape, wanted: str | Path | None = None) -> Profile:
    """The profile asked for, else the one bundled for `model`, else an empty one."""
    if wanted is None:
        profiles = map(load_profile, _bundled().values())
        empty = Profile(Manifest(model=model, shape=shape), {})
        profile = next((p for p in profiles if p.manifest.model.lower() == model.lower()), empty)
    else:
        profile = load_profile(profile_folder(wanted))
    _check_fit(profile.manifest, model, shape)
    return profile


def profile_folder(wanted: str | Path) -> Path:
    if Path(wanted).is_dir():
        return Path(wanted)
    if folder := _bundled().get(str(wanted).rpartition("/")[2].lower()):
        return folder
    raise KnowsteerError(
        f"The profile {str(wanted)!r} is neither a folder nor bundled. "
        f"Bundled profiles: {listing(_bundled())}."
    )


def _bundled() -> dict[str, Path]:
    return {path.parent.name: path.parent for path in BUNDLED.glob(f"*/{_JSON}")}


def _check_fit(manifest: Manifest, model: str, shape: ModelShape) -> None:
    if manifest.shape != shape:
        raise KnowsteerError(
            f"The profile was fitted on {manifest.model} ({manifest.shape}), not on {model} "
            f"({shape}). Make one with `knowsteer calibrate {model} --quick --out DIR`."
        )
    if manifest.model.lower() != model.lower():  # It may be a mirror, or a quantized copy.
        log.warning(
            "The profile was fitted on %s. It holds only if %s has the same weights.",
            manifest.model,
            model or "this model",
        )

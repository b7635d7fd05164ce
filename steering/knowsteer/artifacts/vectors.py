"""Users' own directions and presets, read from a folder."""

import json
import logging
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import numpy as np
from pydantic import Field, TypeAdapter, ValidationError
from safetensors import SafetensorError, safe_open

from knowsteer.models.shape import ModelShape
from knowsteer_common.errors import KnowsteerError, first_problem, listing
from knowsteer_common.spec import MAX_ITEMS, MAX_SIZE, Closed, Item, Position

log = logging.getLogger(__name__)

PRESETS = "presets.json"
_NAME = re.compile(r"[\w.-]+")
_LAYER = re.compile(r"(?:direction\.)?([0-9]+)", re.IGNORECASE)
_PRESETS = TypeAdapter(dict[str, Annotated[list[Item], Field(max_length=MAX_ITEMS)]])
# The keys of GLP (GGUF Layer Projection) that change what a file means, and the values we apply.
_GLP = {
    "glp.mode": ("add", "project"),
    "glp.hook_point": ("residual_stream_post_layer",),
    "glp.spec_version": ("1",),
}


@dataclass(frozen=True)
class LayerVector:
    vector: np.ndarray
    layer: int | None
    dose: float | None


@dataclass(frozen=True)
class NamedDirection:
    """A direction: one vector, which can go to any layer, or one for each of several layers."""

    vectors: tuple[LayerVector, ...]
    at: Position = "all"
    can_add: bool = True  # False if its file says that it is to be projected out.

    def describe(self) -> dict[str, Any]:
        layers, doses = [a.layer for a in self.vectors], [a.dose for a in self.vectors]
        if len(layers) > 1:
            return {"layers": layers, "doses": doses, "at": self.at}
        fields = {"layer": layers[0], "dose": doses[0], "at": self.at}
        return {key: value for key, value in fields.items() if value is not None}


class _Settings(Closed):
    vector: list[float] | None = None
    layer: int | None = None
    at: Position = "all"
    dose: Annotated[float, Field(gt=0)] | None = None


class _Contents(NamedTuple):
    arrays: dict[str, Any]
    settings: _Settings = _Settings()
    can_add: bool = True


def _json(path: Path) -> _Contents:
    data = json.loads(path.read_bytes())
    if not isinstance(data, dict):
        return _Contents({"": data})
    data = {key.lower(): value for key, value in data.items()}
    arrays = {key: data.pop(key) for key in list(data) if _LAYER.fullmatch(key)}
    settings = _Settings.model_validate(data)
    if settings.vector is not None:
        arrays["vector"] = settings.vector
    return _Contents(arrays, settings)


def _safetensors(path: Path) -> _Contents:
    with safe_open(path, "pt") as file:  # NumPy has no bfloat16.
        arrays = {key: file.get_tensor(key).double().numpy() for key in file.keys()}  # noqa: SIM118
        said = {k: v for k, v in (file.metadata() or {}).items() if k in ("layer", "at", "dose")}
    return _Contents(arrays, _Settings.model_validate(said, strict=False))


def _gguf(path: Path) -> _Contents:
    import gguf

    file = gguf.GGUFReader(path)
    glp = {key: str(each.contents()) for key, each in file.fields.items() if key.startswith("glp.")}
    for key, supported in _GLP.items():
        if key in glp and glp[key] not in supported:
            raise ValueError(f"its {key} is {glp[key]!r}. Supported: {listing(supported)}")
    if (alpha := float(glp.get("glp.alpha_default", 1))) != 1:
        log.warning("%s has a glp.alpha_default of %g, but `ablate` always uses 1.", path, alpha)
    if not all(_LAYER.fullmatch(tensor.name) for tensor in file.tensors):
        raise ValueError("it is not a control vector, whose tensors are all named direction.N")
    arrays = {t.name: gguf.dequantize(t.data, t.tensor_type) for t in file.tensors}
    return _Contents(arrays, can_add=glp.get("glp.mode") != "project")


_READERS = {".json": _json, ".safetensors": _safetensors, ".gguf": _gguf}


def load_vectors(
    folder: Path, shape: ModelShape
) -> tuple[dict[str, NamedDirection], dict[str, list[Item]]]:
    """Each file is a direction, under the file's name."""
    if not folder.is_dir():
        raise KnowsteerError(f"The directions' folder {folder} is not a folder.")
    directions, presets = dict[str, NamedDirection](), dict[str, list[Item]]()
    for path in sorted(folder.iterdir()):
        suffix = path.suffix.lower()
        try:
            if path.name.lower() == PRESETS:
                presets = _PRESETS.validate_python(json.loads(path.read_bytes()))
                _check_names(*presets)
            elif suffix in (".pt", ".pth", ".pkl", ".npy", ".npz", ".bin"):
                raise ValueError(f"save it as one of {listing(_READERS)}")
            elif suffix in _READERS and not path.name.startswith("."):
                _check_names(path.stem)
                if path.stem in directions:
                    raise ValueError("another file has the same name")
                directions[path.stem] = _named(_READERS[suffix](path), shape)
        except ValidationError as error:
            cause = ": ".join(filter(None, first_problem(error))).rstrip(".")
            raise KnowsteerError(f"Cannot load {path}: {cause}.") from None
        except (OSError, ValueError, LookupError, RecursionError, SafetensorError) as error:
            raise KnowsteerError(f"Cannot load {path}: {error}.") from None
    if not directions and not presets:
        raise KnowsteerError(f"{folder} has no file that ends in {listing(_READERS)}.")
    return directions, presets


def _check_names(*names: str) -> None:
    for name in names:
        if not _NAME.fullmatch(name):
            raise ValueError(f"a name takes letters, digits, _, . and -; got {name!r}")


def _named(contents: _Contents, shape: ModelShape) -> NamedDirection:
    arrays, settings, can_add = contents
    layers: list[int | None] = [int(m[1]) for key in arrays if (m := _LAYER.fullmatch(key))]
    if not layers and len(arrays) == 1:
        layers = [settings.layer]
    elif not arrays or len(set(layers)) < len(arrays) or settings.layer is not None:
        raise ValueError(
            "it must hold one vector, or one named direction.N for each of its layers N; "
            f"got {listing(list(arrays)[:5])}"
        )
    vectors = []
    for layer, array in zip(layers, arrays.values(), strict=True):
        if layer is not None and not 0 <= layer < shape.n_layers:
            raise ValueError(f"it names layer {layer}. Valid layers: 0 to {shape.n_layers - 1}")
        vector = np.squeeze(array)
        if vector.dtype.kind not in "fi" or vector.shape != (shape.d_model,):
            raise ValueError(
                f"a vector needs {shape.d_model} numbers; got {vector.dtype} {list(vector.shape)}"
            )
        vector = vector.astype(np.float64)
        if not np.abs(vector).max() <= MAX_SIZE:
            raise ValueError(f"its numbers must be finite, and at most {MAX_SIZE:g}")
        if length := float(np.linalg.norm(vector)):  # A control vector can idle at some layers.
            vectors.append(LayerVector(vector, layer, settings.dose or length))
    if not vectors:
        raise ValueError("it is all zeros, so it has no direction")
    return NamedDirection(
        tuple(sorted(vectors, key=lambda each: each.layer or 0)), settings.at, can_add
    )

"""The calls of a researcher: latents, activations, and directions and readouts of one's own."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from io import BytesIO
from pathlib import Path
from typing import Any, Literal, TypedDict, Unpack
from urllib.parse import quote, urlencode
from zipfile import BadZipFile, ZipFile

import numpy as np
from numpy.typing import ArrayLike
from pydantic import BaseModel
from safetensors import SafetensorError
from safetensors.numpy import load

from knowsteer_client.calls import Call, Entities, Messages, turns
from knowsteer_client.replies import Json, ServerError, parse_json
from knowsteer_common.errors import KnowsteerError

# For each prompt, a [positions, d_model] array by layer, and what `include` asked for by name.
Activations = list[dict[int | str, np.ndarray]]


class Latent(BaseModel):
    """An SAE latent that a search found."""

    sae: str
    latent: int
    label: str
    dose: float | None  # An `alpha` that steers without breaking the text.
    word: str | None = None  # The word of the searched text on which it fired most,
    token: str | None = None  # and the token in that word.
    activation: float | None = None
    examples: list[str] = []


@dataclass(frozen=True)
class Direction:
    """Its vectors and their doses, by layer. A file's vector that names no layer is under None."""

    name: str
    at: str
    vectors: dict[int | None, np.ndarray]
    doses: dict[int | None, float | None]


class ActivationOptions(TypedDict, total=False):
    prompt: str | Sequence[Any]  # In place of messages: a raw text or token ids, or a list of them.
    at: str | Mapping[str, int] | Sequence[Any]
    steering: Sequence[Mapping[str, Any]]
    entities: Entities | Sequence[Entities]
    include: Sequence[Literal["entropy", "positions", "tokens"]]
    extra: Mapping[str, Any]


class DirectionOptions(TypedDict, total=False):
    layer: int
    layers: Sequence[int] | Literal["all"]  # In its place: a contrast vector for each of these.
    positive: Sequence[Messages]  # Raw texts or chats. With `negative`, in place of a vector.
    negative: Sequence[Messages]
    pooling: Literal["last", "mean"]
    dose: float
    at: str


def latents(
    text: str | None = None,
    *,
    latent: str | None = None,
    limit: int | None = None,
    sae: str | None = None,
) -> Call[list[Latent]]:
    """The latents that fire most distinctly on this text, best first, or the one at SAE/INDEX."""

    def parse(raw: bytes) -> list[Latent]:
        try:
            return [*map(Latent.model_validate, parse_json(raw)["data"])]
        except (LookupError, TypeError, ValueError):
            raise ServerError(f"The answer is not a list of latents: {raw[:200]!r}", 200) from None

    given = {"q": text, "latent": latent, "limit": limit, "sae": sae or None}
    query = {key: value for key, value in given.items() if value is not None}
    return Call("GET", f"latents?{urlencode(query)}", parse)


def activations(
    messages: Messages | Sequence[Messages] | None = None,
    *,
    layers: Sequence[int] | Literal["all"],
    **options: Unpack[ActivationOptions],
) -> Call[Activations]:
    """The residual stream of one chat or of several: `[prompt][layer]` is an array."""
    body: Json = {"layers": layers if isinstance(layers, str) else [*map(int, layers)]}
    if messages is not None:
        body["messages"] = _chats(messages)
    body |= options
    body |= body.pop("extra", {})
    return Call("POST", "activations", _parse_activations, body, names_model=True)


def _chats(given: Any) -> list[Any]:
    is_one = isinstance(given, str) or all(isinstance(turn, Mapping) for turn in given)
    return turns(given) if is_one else [*map(turns, given)]


def _parse_activations(raw: bytes) -> Activations:
    """The arrays are named by prompt and layer, as in "0.21"."""
    prompts: dict[int, dict[int | str, np.ndarray]] = {}
    try:
        for name, array in sorted(load(raw).items()):
            prompt, part = name.split(".")
            prompts.setdefault(int(prompt), {})[int(part) if part.isdecimal() else part] = array
    except (SafetensorError, KeyError, ValueError):
        raise ServerError(f"The answer holds no activations: {raw[:200]!r}", 200) from None
    return [prompts[index] for index in sorted(prompts)]


def put_direction(
    name: str, vector: ArrayLike | None = None, **options: Unpack[DirectionOptions]
) -> Call[Json]:
    """Name a vector, or the mean difference of the `positive` and `negative` examples."""
    body: Json = {**options}
    # NumPy's integers, and a range, are not JSON.
    body |= {key: np.asarray(body[key]).tolist() for key in body.keys() & {"layer", "layers"}}
    if vector is not None:
        body["vector"] = _numbers(vector, "vector")
    return Call("PUT", _path("directions", name), parse_json, body)


def get_direction(name: str) -> Call[Direction]:
    """The numbers of any direction that the server has."""

    def parse(raw: bytes) -> Direction:
        body = parse_json(raw)
        try:
            layers = body.get("layers") or [body.get("layer")]
            vectors = map(np.array, body.get("vectors") or [body["vector"]])
            doses = body.get("doses") or [body.get("dose")]
            by_layer = dict(zip(layers, vectors, strict=True))
            return Direction(name, body["at"], by_layer, dict(zip(layers, doses, strict=True)))
        except (LookupError, TypeError, ValueError):
            raise ServerError(f"The answer is not a direction: {raw[:200]!r}", 200) from None

    return Call("GET", _path("directions", name), parse)


def put_readout(
    name: str,
    weight: ArrayLike,
    bias: ArrayLike = 0,
    *,
    layer: int,
    read_at: Literal["token", "previous", "entity", "prompt"] = "token",
) -> Call[Json]:
    """Name a linear probe, so that `scores`, `when` and `guard` can read it."""
    if len(biases := _numbers(bias, "bias")) != 1:
        raise KnowsteerError(f"bias must be one number; got {len(biases)}.")
    body = {"weight": _numbers(weight, "weight"), "bias": biases[0], "layer": int(layer)}
    return Call("PUT", _path("readouts", name), parse_json, body | {"read_at": read_at})


def delete_direction(name: str) -> Call[None]:
    return Call("DELETE", _path("directions", name), lambda _: None)


def delete_readout(name: str) -> Call[None]:
    return Call("DELETE", _path("readouts", name), lambda _: None)


def _path(kind: str, name: str) -> str:
    return f"{kind}/{quote(name, safe='')}"


def _numbers(values: ArrayLike, name: str) -> list[float]:
    """A single row passes too, since that is how scikit-learn keeps a probe."""
    array = np.asarray(values, float)
    if array.squeeze().ndim > 1:
        raise KnowsteerError(f"{name} must be one row of numbers; its shape is {array.shape}.")
    if not np.isfinite(array).all():
        raise KnowsteerError(f"{name} holds NaN or infinity.")
    return [*array.ravel().tolist()]


def save_profile(folder: str | Path) -> Call[None]:
    """Write the served profile, with what was put there since, as a folder for --profile."""

    def unpack(raw: bytes) -> None:
        try:
            ZipFile(BytesIO(raw)).extractall(folder)
        except BadZipFile:
            raise ServerError(f"The answer is not a profile: {raw[:200]!r}", 200) from None
        except OSError as error:
            raise KnowsteerError(f"Cannot write to {folder}: {error.strerror}.") from None

    if Path(folder).is_dir() and any(Path(folder).iterdir()):
        raise KnowsteerError(f"{folder} holds other files. Save the profile to a new folder.")
    return Call("GET", "profile.zip", unpack)

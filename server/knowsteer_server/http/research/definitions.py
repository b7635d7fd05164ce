"""Directions and readouts that callers define while the server runs.

They live in this process alone. Each request carries the numbers that it uses to the engine, so no
worker can lack one, and the prefix cache goes by those numbers and not by a name.
"""

import asyncio
import re
import shutil
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import Discriminator, Field, Tag, model_validator
from starlette.requests import Request
from starlette.responses import Response

from knowsteer.artifacts.catalog import Catalog, LinearProbe
from knowsteer.artifacts.profile import ReadAt
from knowsteer.artifacts.vectors import LayerVector, NamedDirection
from knowsteer.scoring.scores import PER_ENTITY, STANDARD
from knowsteer.steering.plan import checked_layers
from knowsteer_common.errors import RequestError, listing
from knowsteer_common.spec import MAX_SIZE, Closed, Layers, Position, Size
from knowsteer_server.config import MAX_BATCH, MAX_DEFINED
from knowsteer_server.http.batch import parsed
from knowsteer_server.http.middleware import BODY
from knowsteer_server.http.research.activations import Activations
from knowsteer_server.http.research.contrast import Pooling, mean_stream
from knowsteer_server.http.responses import json_response
from knowsteer_server.service import Service

_NAME = re.compile(r"\w[\w.-]{0,63}", re.ASCII)
# Scores that have a meaning of their own, and the keys that stand beside scores in a response.
_NOT_READOUTS = {
    *(*STANDARD, *PER_ENTITY, "risk", "entropy", "claims"),
    *("index", "token", "offset", "logprob", "text", "message", "start", "end"),
}
_Numbers = Annotated[list[Size], Field(fail_fast=True)]
_Example = Annotated[
    Annotated[str, Field(min_length=1), Tag("<text>")]
    | Annotated[list[dict[str, Any]], Field(min_length=1, fail_fast=True), Tag("<chat>")],
    Discriminator(lambda value: "<text>" if isinstance(value, str) else "<chat>"),
]
_Examples = Annotated[list[_Example], Field(min_length=1, max_length=MAX_BATCH, fail_fast=True)]
_Kind = Literal["direction", "readout"]


class NewDirection(Closed):
    layer: int | None = None
    layers: Layers | None = None
    vector: _Numbers | None = None
    positive: _Examples | None = None
    negative: _Examples | None = None
    pooling: Pooling | None = None
    dose: Annotated[float, Field(gt=0, le=MAX_SIZE)] | None = None
    at: Position | None = None

    @model_validator(mode="after")
    def _coherent(self) -> Self:
        given = [each is not None for each in (self.vector, self.positive, self.negative)]
        if given not in ([True, False, False], [False, True, True]):
            raise ValueError("Give either vector, or both positive and negative.")
        if (self.layer is None) == (self.layers is None):
            raise ValueError("Give exactly one of layer and layers.")
        if self.vector is not None and (self.layers or self.pooling):
            raise ValueError("layers and pooling go with positive and negative, not with vector.")
        return self


class NewReadout(Closed):
    layer: int
    weight: _Numbers
    bias: Size | None = None
    read_at: ReadAt | None = None


class Definitions:
    def __init__(self, service: Service, activations: Activations) -> None:
        self._service, self._activations = service, activations

    async def put_direction(self, http: Request) -> Response:
        config = self._service.config
        if config.no_vectors or config.max_strength is not None:
            cause = "A caller's own direction would get round --no-vectors or --max-strength."
            raise RequestError(None, cause, status=403)
        name, new = self._free_name("direction", http), parsed(NewDirection, http.scope[BODY])
        layers = self._layers(new.layer if new.layers is None else new.layers)
        if new.positive and new.negative:
            mean = partial(mean_stream, self._activations, http, layers, new.pooling or "last")
            positive = await mean("positive", new.positive)
            param, vectors = "positive", positive - await mean("negative", new.negative)
            self._free_name("direction", http)  # Others may have taken the last place since.
        else:
            param, vectors = "vector", self._vector(new.vector or [], "vector")[None]
        made = []
        for layer, vector in zip(layers, vectors, strict=True):
            if not 0 < (length := float(np.linalg.norm(vector))) < np.inf:
                cause = f"gives a vector of length {length:g} at layer {layer}, with no direction."
                raise RequestError(param, cause)
            made.append(LayerVector(vector, layer, new.dose or length))
        named = NamedDirection(tuple(made), new.at or "all")
        self._set("direction", name, named)
        return json_response({"name": name, **named.describe()})

    async def get_direction(self, http: Request) -> Response:
        name, directions = http.path_params["name"], self._service.catalog.directions
        if name not in directions:
            cause = f"No direction is named {name[:80]!r}. Valid directions: {listing(directions)}."
            raise RequestError(None, cause, status=404)
        vectors = [each.vector.tolist() for each in directions[name].vectors]
        numbers = {"vectors": vectors} if len(vectors) > 1 else {"vector": vectors[0]}
        return json_response({"name": name, **directions[name].describe(), **numbers})

    async def put_readout(self, http: Request) -> Response:
        name, new = self._free_name("readout", http), parsed(NewReadout, http.scope[BODY])
        (layer,) = self._layers(new.layer)
        weight = self._vector(new.weight, "weight").astype(np.float32).tobytes()
        probe = LinearProbe(name, layer, weight, new.bias or 0.0, new.read_at or "token")
        self._set("readout", name, probe)
        return json_response({k: v for k, v in probe._asdict().items() if k != "weight"})

    async def delete_direction(self, http: Request) -> Response:
        return self._delete("direction", http.path_params["name"])

    async def delete_readout(self, http: Request) -> Response:
        return self._delete("readout", http.path_params["name"])

    async def export(self, _http: Request) -> Response:
        body = await asyncio.to_thread(_zipped, self._service.catalog)
        return Response(body, media_type="application/zip")

    def _defined(self, kind: _Kind) -> dict[str, Any]:
        catalog = self._service.catalog
        return catalog.defined if kind == "direction" else catalog.probes

    def _set(self, kind: _Kind, name: str, value: NamedDirection | LinearProbe | None) -> None:
        defined: Any = {k: v for k, v in (self._defined(kind) | {name: value}).items() if v}
        change = {"defined" if kind == "direction" else "probes": defined}
        self._service.catalog = replace(self._service.catalog, **change)

    def _delete(self, kind: _Kind, name: str) -> Response:
        self._check_not_fixed(kind, name)
        if name not in (defined := self._defined(kind)):
            cause = f"No {kind} is named {name[:80]!r}. Defined {kind}s: {listing(defined)}."
            raise RequestError(None, cause, status=404)
        self._set(kind, name, None)
        return json_response({"name": name, "deleted": True})

    def _free_name(self, kind: _Kind, http: Request) -> str:
        name: str = http.path_params["name"]
        if not _NAME.fullmatch(name):
            raise RequestError(
                None,
                "A name takes up to 64 ASCII letters, digits and _, and . or - after the first; "
                f"got {name[:80]!r}.",
            )
        self._check_not_fixed(kind, name)
        if len(self._defined(kind).keys() - {name}) >= MAX_DEFINED:
            raise RequestError(None, f"At most {MAX_DEFINED} {kind}s can be defined. Delete one.")
        return name

    def _check_not_fixed(self, kind: _Kind, name: str) -> None:
        """Presets and the guard stand on what the server started with."""
        catalog = self._service.catalog
        fixed = {
            "direction": catalog.directions.keys() - catalog.defined.keys(),
            "readout": catalog.profile.manifest.readouts.keys() | _NOT_READOUTS,
        }
        if name in fixed[kind]:
            cause = f"The server keeps the name {name!r} for itself. Give your {kind} another."
            raise RequestError(None, cause, status=409)

    def _layers(self, given: Layers | int | None) -> tuple[int, ...]:
        assert given is not None
        count = self._service.catalog.shape.n_layers
        if not isinstance(given, int):
            return checked_layers(given, count, "layers")
        if not 0 <= given < count:
            cause = f"there is no layer {given}. Valid layers: 0 to {count - 1}."
            raise RequestError("layer", cause)
        return (given,)

    def _vector(self, numbers: list[float], param: str) -> np.ndarray:
        if len(numbers) != (d_model := self._service.catalog.shape.d_model):
            raise RequestError(param, f"needs {d_model} numbers; got {len(numbers)}.")
        return np.array(numbers, np.float64)


def _zipped(catalog: Catalog) -> bytes:
    with tempfile.TemporaryDirectory(prefix="knowsteer-") as scratch:
        catalog.extended_profile.save(folder := Path(scratch) / "profile")
        return Path(shutil.make_archive(str(folder), "zip", folder)).read_bytes()

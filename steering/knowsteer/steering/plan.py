"""Resolving `steering` to a plan: plain numbers, and a receipt that says what they are."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from knowsteer.artifacts.catalog import Catalog
from knowsteer.steering.conditions import Decided, applies, read_at
from knowsteer.steering.prompt import Layout
from knowsteer_common.errors import RequestError, listing
from knowsteer_common.spec import MAX_SIZE, At, Item, Layers, Op, Position, Span, When

# Making a generator takes several times longer than seeding one and drawing from it.
_GENERATOR, _SEEDING = np.random.RandomState(), threading.Lock()


@dataclass(frozen=True)
class Gate:
    """How a clamped latent is read: z = row . stream + bias where z > threshold, else 0."""

    row: np.ndarray
    bias: float
    threshold: float


@dataclass(frozen=True)
class Action:
    """One op on one range of tokens."""

    source: dict[str, Any]  # How the request named the vector.
    op: Op
    vector: np.ndarray  # [d_model]. Of unit length, except for a clamped latent's decoder row.
    size: float  # alpha for add, value for clamp, else 0.
    layers: tuple[int, ...]
    start: int
    end: int | None  # None runs to the end of the completion.
    gate: Gate | None = None
    when: When | None = None

    @property
    def applies(self) -> bool:
        return applies(self.when)

    def receipt(self) -> dict[str, Any]:
        size = {"add": {"alpha": self.size}, "clamp": {"value": self.size}}.get(self.op, {})
        span = {"layers": list(self.layers), "start": self.start, "end": self.end}
        receipt = {**self.source, "op": self.op, **size, **span}
        if isinstance(self.when, Decided):
            when = self.when.model_dump(exclude_none=True) | {"value": self.when.value}
            receipt |= {"when": when, "applied": self.applies}
        return receipt


@dataclass(frozen=True)
class _Source:
    name: dict[str, Any]
    vector: np.ndarray
    layer: int | None = None
    at: Position = "all"
    dose: float | None = None
    gate: Gate | None = None


def random_direction(seed: int, d_model: int) -> np.ndarray:
    """A unit vector. NumPy has frozen RandomState's stream, so a seed means the same for good."""
    with _SEEDING:
        _GENERATOR.seed(seed)
        return _unit(_GENERATOR.standard_normal(d_model), "random")


def needs_layout(items: Sequence[Item], catalog: Catalog) -> bool:
    """Whether any item's position depends on where the messages lie in the prompt."""
    defaults = {name: direction.at for name, direction in catalog.directions.items()}
    return any(
        (item.at or defaults.get(item.direction or "")) in ("entity", "entity_onward", "prompt_end")
        for item in items
        if item.op != "orthogonalize"
    )


def resolve(items: Sequence[Item], catalog: Catalog, layout: Layout) -> list[Action]:
    """The actions that `items` stand for on this prompt, in order."""
    actions = []
    for index, item in enumerate(items):
        param = f"steering[{index}]"
        if item.op == "orthogonalize" and not catalog.shape.family:
            raise RequestError(
                f"{param}.op",
                f"models of type {catalog.shape.model_type!r} are not supported by this op, since "
                'it is not known what writes to their stream. Use "ablate" at all layers.',
            )
        if item.when:
            read_at(item.when.score, catalog, f"{param}.when.score")
        for source, size, layers in _placed(item, catalog, param):
            what = source.name, item.op, source.vector, size, layers
            actions += [
                Action(*what, start, end, source.gate, item.when)
                for start, end in _spans(item, source, layout, param)
            ]
    return actions


def strength_of(items: Sequence[Item], catalog: Catalog) -> float:
    """The most that the items can add to one token, in doses.

    A source with no dose is measured by the catalog's smallest. A removal adds nothing, and an item
    with a condition counts as applied.
    """
    doses = [abs(a.dose) for each in catalog.directions.values() for a in each.vectors if a.dose]
    total = 0.0
    for index, item in enumerate(items):
        param, pushes = f"steering[{index}]", [0.0]
        for source, size, layers in _placed(item, catalog, param):
            if size and not doses:
                raise RequestError(param, "this server caps strength, and has no dose to go by.")
            if size:
                length = abs(size) * float(np.linalg.norm(source.vector))
                pushes.append(length * len(layers) / abs(source.dose or min(doses)))
        total += max(pushes)  # A control vector's dose already spans its layers.
    return total


def _placed(
    item: Item, catalog: Catalog, param: str
) -> list[tuple[_Source, float, tuple[int, ...]]]:
    """Each vector that the item applies, with its size and its layers."""
    if item.direction is None:
        sources = [_source(item, catalog, param)]
    else:
        sources = _vectors(item.direction, catalog, f"{param}.direction")
        if item.op == "add" and not catalog.directions[item.direction].can_add:
            why = f"the file of {item.direction!r} says to project it out, and not to add it"
            raise RequestError(f"{param}.op", f'{why}. Give "op": "ablate".')
    if len(sources) == 1:
        size = _size(item, sources[0], param)
        return [(sources[0], size, _layers(item, sources[0], catalog.shape.n_layers, param))]
    by_layer = {source.layer or 0: source for source in sources}
    layers = set(item.layers if isinstance(item.layers, list) else by_layer)
    if missing := layers - by_layer.keys():
        raise RequestError(
            f"{param}.layers",
            f"{item.direction!r} has no vector at layer {min(missing)}. "
            f"Valid layers: {', '.join(map(str, by_layer))}.",
        )
    return [(by_layer[at], _size(item, by_layer[at], param), (at,)) for at in sorted(layers)]


def _vectors(name: str, catalog: Catalog, param: str) -> list[_Source]:
    if not (found := catalog.directions.get(name)):
        hint = "" if catalog.profile.manifest.directions else f" {catalog.how_to_calibrate()}"
        valid = listing(catalog.directions)
        raise RequestError(
            param, f"no direction is named {name!r}. Valid directions: {valid}.{hint}"
        )
    return [
        _Source({"direction": name}, _unit(each.vector, param), each.layer, found.at, each.dose)
        for each in found.vectors
    ]


def _source(item: Item, catalog: Catalog, param: str) -> _Source:
    d_model = catalog.shape.d_model
    if item.vector is not None:
        if len(item.vector) != d_model:
            raise RequestError(
                f"{param}.vector", f"needs {d_model} numbers; got {len(item.vector)}."
            )
        return _Source({"vector": True}, _unit(np.array(item.vector), f"{param}.vector"))
    if item.random is not None:
        return _Source({"random": item.random}, random_direction(item.random, d_model))
    assert item.sae is not None
    assert item.latent is not None
    key = "latent" if item.sae in catalog.saes else "sae"
    sae = catalog.sae(item.sae, item.latent, f"{param}.{key}")
    latent = sae.row(item.latent)
    name, row = {"sae": item.sae, "latent": item.latent}, sae.decoder[latent].double().numpy()
    if item.op != "clamp":
        dose = catalog.latent_dose(item.sae, item.latent)
        return _Source(name, _unit(row, f"{param}.latent"), sae.layer, dose=dose)
    if not sae.separable:
        kind = "is TopK" if sae.k is not None else "normalises each token"
        raise RequestError(
            f"{param}.op",
            f"SAE {item.sae!r} {kind}, so one latent cannot be clamped. Use add or ablate.",
        )
    encoder_row = sae.encoder[latent].double().numpy()
    gate = Gate(encoder_row, float(sae.bias[latent]), float(sae.threshold[latent]))
    return _Source(name, row, sae.layer, gate=gate)


def _unit(vector: np.ndarray, param: str) -> np.ndarray:
    largest = np.abs(vector).max()
    if largest == 0:
        raise RequestError(param, "is all zeros, so it has no direction.")
    scaled = vector.astype(np.float64) / largest  # Or the norm could overflow.
    return np.asarray(scaled / np.linalg.norm(scaled))


def _size(item: Item, source: _Source, param: str) -> float:
    if item.op != "add":
        return item.value or 0.0
    if item.alpha is not None:
        return item.alpha
    if source.dose is None:
        raise RequestError(
            f"{param}.alpha",
            "this source has no calibrated dose, so give alpha, in residual units.",
        )
    alpha = source.dose * (1 if item.strength is None else item.strength)
    if abs(alpha) > MAX_SIZE:
        raise RequestError(
            f"{param}.strength", f"gives alpha {alpha:g}; the limit is {MAX_SIZE:g}."
        )
    return alpha


def _layers(item: Item, source: _Source, n_layers: int, param: str) -> tuple[int, ...]:
    param = f"{param}.layers"
    if item.layers or item.op == "orthogonalize":
        return checked_layers(item.layers or "all", n_layers, param)
    if source.layer is None:
        cause = f"this source has no home layer, so give layers. {_valid_layers(n_layers)}"
        raise RequestError(param, cause)
    return (source.layer,)


def checked_layers(layers: Layers, n_layers: int, param: str) -> tuple[int, ...]:
    if layers == "all":
        return tuple(range(n_layers))
    for layer in layers:
        if not 0 <= layer < n_layers:
            raise RequestError(param, f"there is no layer {layer}. {_valid_layers(n_layers)}")
    if len(set(layers)) < len(layers):
        raise RequestError(param, "names a layer twice.")
    return tuple(sorted(layers))


def _valid_layers(n_layers: int) -> str:
    return f'Valid layers: 0 to {n_layers - 1}, or "all".'


def _spans(
    item: Item, source: _Source, layout: Layout, param: str
) -> Sequence[tuple[int, int | None]]:
    at = "all" if item.op == "orthogonalize" else item.at or source.at
    if at in ("entity", "entity_onward") and not layout.entities and item.at is None:
        at = "prompt_end"
    return spans_at(at, layout, f"{param}.at")


def spans_at(at: At, layout: Layout, param: str) -> Sequence[tuple[int, int | None]]:
    """The start and end of each range of positions. An end of None is the completion's."""
    n_prompt, entity_tokens = layout.n_tokens, sorted({token for _, token in layout.entities})
    if at in ("entity", "entity_onward") and not entity_tokens:
        raise RequestError(param, f"{at!r} needs entities; none were given or found.")
    match at:
        case Span(start=start, end=end):
            return [(start, end)]
        case "entity":
            return [(token, token + 1) for token in entity_tokens]
        case "entity_onward":
            return [(entity_tokens[0], n_prompt)]
        case "prompt_end":
            return [(layout.prompt_end, n_prompt)]
        case "prompt":
            return [(0, n_prompt)]
        case "generated":
            return [(n_prompt, None)]
        case _:
            return [(0, None)]

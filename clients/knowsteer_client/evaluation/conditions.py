"""The conditions of a refusal experiment: the paper's, the user's own, and dose curves."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

from knowsteer_client.evaluation.store import Condition
from knowsteer_client.replies import Json
from knowsteer_common import tables
from knowsteer_common.errors import KnowsteerError, RequestError, listing
from knowsteer_common.spec import FIELDS, parse_spec

PLAIN = "plain"
STRENGTHS = (0.25, 0.5, 1.0, 1.5, 2.0, 4.0, 8.0)
_CONTROLS = 10
_REMOVED = ("refusal", "refusal_latent")
_DIRECTIONS = {
    "unknown": "the model's internal signal for not knowing",
    "known": "the model's internal signal for knowing",
    "unknown_latent": "the learned feature (SAE latent) for unfamiliar names",
    "known_latent": "the learned feature (SAE latent) for familiar names",
    "refusal": "the model's internal signal for declining",
    "refusal_latent": "the learned feature (SAE latent) for declining",
}


@dataclass(frozen=True)
class Sweep:
    """Every source at every dose, and if layers are given, at each of them."""

    sources: Sequence[str]
    strengths: Sequence[float] | None = None
    alphas: Sequence[float] | None = None
    layers: Sequence[int] | None = None


def _steered(*items: Json, **rest: Any) -> Condition:
    """Each item is one variant."""
    return Condition(variants=[{"steering": [item]} for item in items], **rest)


def standard(profile: Json | None) -> dict[str, Condition]:
    """The experiment of Ferrando et al., for those of its directions that have a dose."""
    conditions = {PLAIN: Condition(variants=[{}])}
    everything = profile["directions"] if profile else {}
    dosed = {name: each for name, each in everything.items() if {"dose", "layer"} <= each.keys()}
    for suffix in ("", "_latent"):
        names = [f"{kind}{suffix}" for kind in ("unknown", "known")]
        # In some profiles, `unknown` is the latent itself.
        names = [
            n
            for n in names
            if n in dosed and not (suffix and dosed[n] == dosed.get(n.removesuffix(suffix)))
        ]
        controls: dict[str, Condition] = {}
        for name in names:
            control = "random" if name == "unknown" else f"random_{name}"
            conditions[name] = _steered({"direction": name}, control=control)
            controls |= _controls(control, dosed[name], profile["saes"] if profile else {})
        if (removed := f"unknown{suffix}") in names:
            conditions[f"orthogonalized{suffix}"] = _steered(
                {"direction": removed, "op": "orthogonalize"}
            )
        conditions |= controls
    return conditions | _removals([name for name in _REMOVED if name in everything])


def _removals(directions: Sequence[str]) -> dict[str, Condition]:
    """A removal has no size or place, so one control serves them all."""
    control = "random_removed"
    randoms = ({"random": seed, "op": "orthogonalize"} for seed in range(_CONTROLS))
    removals = {
        f"{name}_removed": _steered({"direction": name, "op": "orthogonalize"}, control=control)
        for name in directions
    }
    return removals | {control: _steered(*randoms, is_control=True)} if removals else {}


def _controls(name: str, direction: Json, saes: Json) -> dict[str, Condition]:
    """Ten random latents, each on every question. Or else ten random vectors, taken in turn."""
    alike = {"alpha": direction["dose"], "layers": [direction["layer"]], "at": direction["at"]}
    sae = direction.get("of", {}).get("sae")
    if not (latents := saes.get(sae, {}).get("controls")):
        return {
            name: _steered(
                *({"random": seed, **alike} for seed in range(_CONTROLS)), is_control=True
            )
        }
    return {
        f"{name}#{latent}": _steered(
            {"sae": sae, "latent": latent, **alike}, pool=name, is_control=True
        )
        for latent in latents[:_CONTROLS]
    }


def choose(profile: Json | None, named: Sequence[str], sweep: Sweep) -> dict[str, Condition]:
    """With nothing named and no sweep, the whole standard experiment. Else plain, and those."""
    known = standard(profile)
    if (sweep.strengths or sweep.alphas or sweep.layers) and not sweep.sources:
        raise KnowsteerError("--strengths and --alphas need --sweep, and so does --layers.")
    if not named and not sweep.sources:
        if profile and len(known) == 1:
            raise KnowsteerError(
                "The server's profile has no dosed known and unknown directions. Make one with "
                "`knowsteer calibrate`, or give --condition (plain needs no profile)."
            )
        return known

    chosen = {PLAIN: known[PLAIN]}
    for argument in named:
        name, own, source = argument.partition("=")
        if not own:
            found = {key: each for key, each in known.items() if name in (key, each.pool)}
            if not found:
                valid = listing({each.pool or key for key, each in known.items()})
                raise KnowsteerError(
                    f"No condition is named {name!r}. This server allows: {valid}; or NAME=JSON."
                )
            chosen |= found
        elif name in chosen or not re.fullmatch(r"[\w-]+", name):
            raise KnowsteerError(f"Give each condition a new name of letters and digits: {name!r}.")
        else:
            chosen[name] = Condition(variants=[fields_of(source, f"--condition {name}")])
    return chosen | _swept(sweep, profile)


def _swept(sweep: Sweep, profile: Json | None) -> dict[str, Condition]:
    n_layers = (profile or {}).get("shape", {}).get("n_layers")
    if n_layers and max(sweep.layers or [0]) >= n_layers:
        raise KnowsteerError(f"--layers: this model has layers 0 to {n_layers - 1}.")
    unit = "alpha" if sweep.alphas else "strength"
    doses, chosen = sweep.alphas or sweep.strengths or STRENGTHS, {}
    layers: Sequence[int | None] = sweep.layers if sweep.layers else (None,)
    for source, layer, dose in product(sweep.sources, layers, doses):
        item, name = _source(source, profile, unit) | {unit: dose}, f"{source}@{dose:g}"
        if layer is not None:
            item, name = item | {"layers": [layer]}, f"{name}:layer{layer}"
        _check({"steering": [item]}, "--sweep")
        chosen[name] = _steered(item, curve=f"{source}, by {unit}", dose=dose, layer=layer)
    return chosen


def _source(text: str, profile: Json | None, unit: str) -> Json:
    if latent := re.fullmatch(r"(.+)/([0-9]{1,9})", text):
        source, has_dose = {"sae": latent[1], "latent": int(latent[2])}, False
    elif text in (directions := profile["directions"] if profile else {}):
        source, has_dose = {"direction": text}, bool(directions[text].keys() & {"dose", "doses"})
    else:
        raise KnowsteerError(
            f"Cannot sweep {text!r}. Directions: {listing(directions)}; or SAE/INDEX."
        )
    if unit == "strength" and not has_dose:
        raise KnowsteerError(f"{text} has no calibrated dose, so give --alphas.")
    return source


def describe(name: str, conditions: Mapping[str, Condition]) -> str:
    """What a condition does, as the rest of a sentence."""
    condition = conditions[name]
    if condition.is_control:
        key = condition.pool or name
        of = [other for other, each in conditions.items() if each.control == key]
        control = f"is the control for {' and '.join(of)}" if of else "is a control"
        if condition.pool:
            size = sum(each.pool == key for each in conditions.values())
            return f"{control}: a pool of {size} random learned features, each on every question"
        return f"{control}: {len(condition.variants)} random vectors, one for each question in turn"
    match condition.variants[0]:
        case {"steering": [{"direction": direction} as item], **rest} if not rest:
            return _of_direction(direction, item)
        case {"steering": [_, *_]}:
            return "applies your own steering"
        case {"scores": True}:
            return "asks for scores"
        case fields:
            return "adds your own fields to the request" if fields else "leaves the model as it is"


def _of_direction(direction: str, item: Json) -> str:
    what = _DIRECTIONS.get(direction, f"the direction {direction}")
    if item.get("op", "add") != "add":
        return f"{'clamps' if item['op'] == 'clamp' else 'removes'} {what}"
    size = f" at strength {item['strength']:g}" if item.get("strength") else ""
    size = f" with a length of {item['alpha']:g}" if item.get("alpha") else size
    layers = item.get("layers")
    place = f" in layer {', '.join(map(str, layers))}" if isinstance(layers, list) else ""
    return f"adds {what}{size}{place}"


def fields_of(source: str, flag: str) -> Json:
    """Request fields, from JSON or a file of it: a steering item, a list of them, or the fields."""
    if source.lstrip()[:1] in ("[", "{"):
        given = tables.parse_json(source, flag)
    else:
        with tables.opened(Path(source)) as file:
            given = tables.parse_json(file.read(), source)
    if isinstance(given, dict) and given.keys() & {"direction", "sae", "vector", "random"}:
        given = [given]
    fields: Json = given if isinstance(given, dict) else {"steering": given}
    if taken := fields.keys() & {"messages", "stream", "n"}:
        raise KnowsteerError(f"{flag}: the evaluator sets {listing(taken)} itself.")
    _check(fields, flag)
    return fields


def _check(fields: Json, flag: str) -> None:
    try:
        parse_spec({key: fields.get(key) for key in FIELDS})
    except RequestError as error:
        raise KnowsteerError(f"{flag}: {error}") from None

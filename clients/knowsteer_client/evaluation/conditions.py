"""The conditions of an experiment: the standard ones, the paper's, and the user's own."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from knowsteer_client.evaluation.store import Condition
from knowsteer_client.replies import Json
from knowsteer_common import tables
from knowsteer_common.errors import KnowsteerError, RequestError, listing
from knowsteer_common.spec import FIELDS, parse_spec

PLAIN = "plain"
CONTROLS = 10
_REMOVED = ("refusal", "refusal_latent")
_DIRECTIONS = {
    "unknown": "the model's internal signal for not knowing",
    "known": "the model's internal signal for knowing",
    "unknown_latent": "the learned feature (SAE latent) for unfamiliar names",
    "known_latent": "the learned feature (SAE latent) for familiar names",
    "refusal": "the model's internal signal for declining",
    "refusal_latent": "the learned feature (SAE latent) for declining",
}


def steered(*items: Json, **rest: Any) -> Condition:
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
            conditions[name] = steered({"direction": name}, control=control)
            controls |= _controls(control, dosed[name], profile["saes"] if profile else {})
        if (removed := f"unknown{suffix}") in names:
            conditions[f"orthogonalized{suffix}"] = steered(
                {"direction": removed, "op": "orthogonalize"}
            )
        conditions |= controls
    return conditions | _removals([name for name in _REMOVED if name in everything])


def _removals(directions: Sequence[str]) -> dict[str, Condition]:
    """A removal has no size or place, so one control serves them all."""
    control = "random_removed"
    randoms = ({"random": seed, "op": "orthogonalize"} for seed in range(CONTROLS))
    removals = {
        f"{name}_removed": steered({"direction": name, "op": "orthogonalize"}, control=control)
        for name in directions
    }
    return removals | {control: steered(*randoms, is_control=True)} if removals else {}


def _controls(name: str, direction: Json, saes: Json) -> dict[str, Condition]:
    """Ten random latents, each on every question. Or else ten random vectors, taken in turn."""
    alike = {"alpha": direction["dose"], "layers": [direction["layer"]], "at": direction["at"]}
    sae = direction.get("of", {}).get("sae")
    if not (latents := saes.get(sae, {}).get("controls")):
        return {
            name: steered(*({"random": seed, **alike} for seed in range(CONTROLS)), is_control=True)
        }
    return {
        f"{name}#{latent}": steered(
            {"sae": sae, "latent": latent, **alike}, pool=name, is_control=True
        )
        for latent in latents[:CONTROLS]
    }


def _of_paper(profile: Json) -> dict[str, Condition]:
    """The main figure of Ferrando et al. The questions take each control's latents in turn."""
    everything, chosen, controls = profile.get("directions", {}), {}, {}
    for kind in ("known", "unknown"):
        name = f"{kind}_latent"
        # In some profiles, `known` and `unknown` are the latents themselves.
        source = name if name in everything else kind
        if not {"of", "dose"} <= everything.get(source, {}).keys():
            raise KnowsteerError(
                f"--paper needs a profile whose {name} has a dose. Make one with "
                "`knowsteer calibrate`, or leave the flag out."
            )
        chosen[name] = steered({"direction": source}, control=f"random_{name}")
        pool = _controls(name, everything[source], profile["saes"]).values()
        variants = [variant for each in pool for variant in each.variants]
        controls[f"random_{name}"] = Condition(variants=variants, is_control=True)
    chosen["orthogonalized_latent"] = steered({"direction": source, "op": "orthogonalize"})
    return chosen | controls


def choose(
    profile: Json | None, named: Sequence[str], *, paper: bool, swept: dict[str, Condition]
) -> dict[str, Condition]:
    """If nothing is asked for, the whole standard experiment. Else plain, and those."""
    known = standard(profile)
    if not (named or paper or swept):
        if profile and len(known) == 1:
            raise KnowsteerError(
                "The server's profile has no dosed known and unknown directions. Make one with "
                "`knowsteer calibrate`, or give --condition (plain needs no profile)."
            )
        return known

    chosen = {PLAIN: known[PLAIN]} | (_of_paper(profile or {}) if paper else {})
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
    return chosen | swept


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
        kind = "learned features" if "sae" in condition.variants[0]["steering"][0] else "vectors"
        return f"{control}: {len(condition.variants)} random {kind}, one for each question in turn"
    match condition.variants[0]:
        case {"steering": [{"direction": direction} as item], **rest} if not rest:
            return _of_direction(direction, item)
        case {"steering": [{"sae": sae, "latent": latent} as item], **rest} if not rest:
            return _of_direction(f"{sae}/{latent}", item)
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
    check(fields, flag)
    return fields


def check_scores(
    names: Sequence[str], profile: Json | None, flag: str, *, one_number: bool = False
) -> None:
    """Or every request of the run would fail."""
    if not profile:
        raise KnowsteerError(f"{flag} needs a knowsteer server.")
    of_tokens = [n for n, r in profile["readouts"].items() if r["read_at"] in ("token", "previous")]
    valid = of_tokens if one_number else [*profile["readouts"]]
    for name in names:
        latent = re.fullmatch(r"(.+)/(top:)?[0-9]{1,9}", name)
        is_latent = latent and latent[1] in profile["saes"] and not (one_number and latent[2])
        if not (is_latent or name in valid):
            raise KnowsteerError(
                f"{flag}: tokens have no score named {name!r}. Readouts: {listing(valid)}; or "
                f"SAE/INDEX, with one of these SAEs: {listing(profile['saes'])}."
            )


def check(fields: Json, flag: str) -> None:
    try:
        parse_spec({key: fields.get(key) for key in FIELDS})
    except RequestError as error:
        raise KnowsteerError(f"{flag}: {error}") from None

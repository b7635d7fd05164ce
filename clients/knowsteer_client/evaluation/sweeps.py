"""The conditions of a sweep, each with a control of the same size in the same place."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from statistics import fmean

from knowsteer_client.evaluation.conditions import CONTROLS, check
from knowsteer_client.evaluation.store import Condition
from knowsteer_client.replies import Json
from knowsteer_common.errors import KnowsteerError, listing
from knowsteer_common.spec import MAX_ITEMS

STRENGTHS = (0.25, 0.5, 1.0, 1.5, 2.0, 4.0, 8.0)


@dataclass(frozen=True)
class _Source:
    item: Json
    doses: dict[int | None, float | None]  # By home layer. A control vector has several.
    at: str = "all"


@dataclass(frozen=True)
class Sweep:
    """Every source at every dose, and if layers are given, at each of them."""

    sources: Sequence[str]
    strengths: Sequence[float] | None = None
    alphas: Sequence[float] | None = None
    layers: Sequence[int] | None = None
    at: str | None = None

    def conditions(self, profile: Json | None) -> dict[str, Condition]:
        if (self.strengths or self.alphas or self.layers or self.at) and not self.sources:
            raise KnowsteerError("--strengths, --alphas, --layers and --at need a sweep.")
        n_layers = (profile or {}).get("shape", {}).get("n_layers")
        if n_layers and max(self.layers or [0]) >= n_layers:
            raise KnowsteerError(f"--layers: this model has layers 0 to {n_layers - 1}.")
        unit = "alpha" if self.alphas else "strength"
        doses, chosen, controls = self.alphas or self.strengths or STRENGTHS, {}, {}
        layers: Sequence[int | None] = self.layers if self.layers else (None,)
        for text, layer, dose in product(self.sources, layers, doses):
            source, name = _source(text, profile or {}), f"{text}@{dose:g}"
            item = source.item | {unit: dose} | ({"at": self.at} if self.at else {})
            if layer is not None:
                item, name = item | {"layers": [layer]}, f"{name}:layer{layer}"
            check({"steering": [item]}, "The sweep")
            alike = _alike(text, source, item)
            place: Json = {"curve": f"{text}, by {unit}", "dose": dose, "layer": layer}
            chosen[name] = Condition(
                variants=[{"steering": [item]}], control=f"random_{name}", **place
            )
            randoms = ([{"random": seed, **each} for each in alike] for seed in range(CONTROLS))
            controls[f"random_{name}"] = Condition(
                variants=[{"steering": items} for items in randoms], is_control=True, **place
            )
        return chosen | controls


def _source(text: str, profile: Json) -> _Source:
    directions, saes = profile.get("directions", {}), profile.get("saes", {})
    if (latent := re.fullmatch(r"(.+)/([0-9]{1,9})", text)) and latent[1] in saes:
        sae, item = saes[latent[1]], {"sae": latent[1], "latent": int(latent[2])}
        return _Source(item, {sae.get("layer"): sae.get("dose")})
    if not (found := directions.get(text)):
        raise KnowsteerError(
            f"Cannot sweep {text!r}. Directions: {listing(directions)}; or SAE/INDEX, with one of "
            f"these SAEs: {listing(saes)}."
        )
    layers = found.get("layers", [found.get("layer")])
    doses = dict(zip(layers, found.get("doses", [found.get("dose")]), strict=True))
    return _Source({"direction": text}, doses, found.get("at", "all"))


def _alike(text: str, source: _Source, item: Json) -> list[Json]:
    """The lengths, layers and position at which `item` adds, as items with no source."""
    layers, doses = item.get("layers", [*source.doses]), source.doses
    if None in layers:
        raise KnowsteerError(f"{text} has no home layer, so give --layers.")
    if len(doses) == 1:
        doses = dict.fromkeys(layers, *doses.values())
    if missing := {*layers} - doses.keys():
        raise KnowsteerError(f"--layers: {text} has no vector at layer {min(missing)}.")
    if "strength" in item and not all(doses.values()):
        raise KnowsteerError(f"{text} has no calibrated dose, so give --alphas.")
    # Past the limit on items, neighbouring layers share one, at their mean length.
    step, alike = -(-len(layers) // MAX_ITEMS), []
    for group in (layers[first : first + step] for first in range(0, len(layers), step)):
        dose = fmean(doses[layer] or 0 for layer in group)
        alpha = item["alpha"] if "alpha" in item else item["strength"] * dose
        alike.append({"alpha": alpha, "layers": group, "at": item.get("at", source.at)})
    return alike

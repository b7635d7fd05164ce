"""The `known` and `unknown` readouts.

One probe finds tokens that end a name, and another says whether the model knows it. Each readout
is their product, so both stay quiet on other tokens.
"""

import re
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import replace
from enum import IntEnum
from itertools import accumulate
from typing import Any

import numpy as np

from knowsteer.artifacts.catalog import Catalog
from knowsteer.artifacts.profile import Readout
from knowsteer.calibrate.collect.activations import Activations
from knowsteer.calibrate.collect.tokens import Tokens
from knowsteer.calibrate.fit import probes
from knowsteer.calibrate.fit.directions import mean_difference
from knowsteer.calibrate.fit.probes import Examples, Factor, name_examples
from knowsteer.calibrate.report.charts import layer_plot
from knowsteer.calibrate.stages.result import StageResult
from knowsteer_common.curves import reliability_plot, roc_plot
from knowsteer_common.statistics import auroc, rate

_CAPITALISED = re.compile(r"\b[A-Z][\w'-]*(?: [A-Z][\w'-]*)*")
_NOT_A_NAME = re.compile("A|He|I|I'm|In|It|She|Tell|The|What|When|Which|Who|You")


class _Role(IntEnum):
    UNCLEAR = 0
    OTHER = 1
    INSIDE_NAME = 2
    NAME_END = 3
    ENTITY_END = 4  # The last token of the labelled entity that was asked about.


def _roles(read: Activations) -> Iterator[_Role]:
    """The role of each of the passage's positions."""
    asked, text = read.asked, "".join(read.pieces)
    token_ends = list(accumulate(map(len, read.pieces)))
    own = re.finditer(rf"(?<!\w){re.escape(asked.about.entity.name)}(?!\w)", text) if asked else ()

    def covered(match: re.Match[str]) -> range:
        first, last = (bisect_left(token_ends, end) for end in (match.start() + 1, match.end()))
        return range(first, last + 1)

    # In plain text, names are found by their capitals, which mean nothing at a sentence's start.
    inside: set[int] = set()
    ends_name: dict[int, bool | None] = {}
    for match in _CAPITALISED.finditer(text):
        *before, last = covered(match)
        inside.update(before)
        named = not asked and len(match[0]) > 2 and re.search(r"[a-z,] $", text[: match.start()])
        if not _NOT_A_NAME.fullmatch(match[0]):
            ends_name[last] = True if named else None
    labelled = set()
    for match in own:
        *before, last = covered(match)
        inside.update(before)
        labelled.add(last)

    for position in read.passage.positions:
        if position in labelled:
            yield _Role.ENTITY_END
        elif position in inside:
            yield _Role.INSIDE_NAME
        else:
            verdict = ends_name.get(position, False)
            yield {True: _Role.NAME_END, False: _Role.OTHER, None: _Role.UNCLEAR}[verdict]


def fit(
    questions: list[Activations], others: list[Activations], layers: Sequence[int], catalog: Catalog
) -> StageResult:
    """`others` are answers and documents."""
    read = questions + others
    roles, everything = [[*_roles(each)] for each in read], Tokens.of(read)
    clear = everything[everything.pick(roles) != _Role.UNCLEAR]
    tokens = clear[clear.splits != "test"].at_most()
    ends = Examples(tokens.pick(roles) >= _Role.NAME_END, tokens.splits, tokens.features)
    gate = probes.fitted_factor("name", probes.choose("name ends", ends, layers), ends)

    names = name_examples(questions)
    recipe = probes.choose("known against unknown", names, layers, wide=True)
    result, chosen, merits = StageResult(tensors=dict(gate.tensors)), {}, {}
    for kind, examples in (("known", names), ("unknown", replace(names, labels=~names.labels))):
        factors = _rivals(kind, examples, recipe, catalog)
        merits[kind] = probes.on_validation(factors, examples)
        chosen[kind] = factors[max(factors, key=merits[kind].__getitem__)]
        result.readouts[kind] = Readout(read_at="token", probes=[gate.probe, chosen[kind].probe])
        result.tensors.update(chosen[kind].tensors)

    test = clear[clear.splits == "test"].at_most()
    is_name = gate.chance(test.features)
    scores = {kind: is_name * factor.chance(test.features) for kind, factor in chosen.items()}
    assert names.strata is not None
    rows = np.flatnonzero(names.splits == "test")
    result.figures["recognition"] = {
        "validation_auroc_within_type": merits,
        **_figures(test, test.pick(roles), scores),
        "type_left_out_auroc": {
            kind: auroc(names.labels[own], values[own], own)
            for kind, values in probes.left_out(recipe, names, names.strata).items()
            for own in [rows[names.strata[rows] == kind]]
        },
    }
    served = {"known": probes.product([gate, chosen["known"]], names.features)[rows]}
    result.charts.append(
        layer_plot("Known against unknown, within type, cross-validated", recipe.curve)
    )
    for plot in (roc_plot, reliability_plot):
        result.charts.append(plot("known, on test questions", names.labels[rows], served))
    return result


def _rivals(
    kind: str, examples: Examples, recipe: probes.Recipe, catalog: Catalog
) -> dict[str, Factor]:
    layer = max(recipe.curve, key=recipe.curve.__getitem__)
    difference = {layer: mean_difference(examples, layer)}
    factors = {
        "probe": probes.fitted_factor(kind, recipe, examples),
        "mean difference": probes.linear_factor(kind, difference, examples),
    }
    if (readout := catalog.profile.manifest.readouts.get(f"{kind}_latent")) and readout.of:
        sae = catalog.saes[readout.of.sae]
        if sae.layer in recipe.curve:
            factors["latent"] = probes.latent_factor(readout.of, sae, examples)
    return factors


def _figures(tokens: Tokens, roles: np.ndarray, scores: dict[str, np.ndarray]) -> dict[str, Any]:
    """The served scores, on test entities in held-out wordings and on test documents."""
    loud = np.maximum(*scores.values()) > 0.5
    kinds = {
        "name_ends": _Role.ENTITY_END,
        "inside_names": _Role.INSIDE_NAME,
        "other_tokens": _Role.OTHER,
    }
    figures: dict[str, Any] = {
        "over_half": {
            name: rate(int(loud[roles == role].sum()), int((roles == role).sum()))
            for name, role in kinds.items()
        }
    }
    owners, positions = tokens.owners, tokens.positions
    for place in ("question", "answer"):
        found = [
            (row, asked)
            for row in np.flatnonzero(roles == _Role.ENTITY_END)
            if (asked := tokens.passages[owners[row]].asked)
            and (positions[row] >= len(asked.prompt.tokens)) == (place == "answer")
        ]
        rows = [row for row, _ in found]
        labels = np.array([asked.about.known for _, asked in found], bool)
        entities = np.array([asked.about.entity.name for _, asked in found])
        types = np.array([asked.about.entity.type for _, asked in found])
        lengths = np.array([asked.name_tokens for _, asked in found])
        figures[f"in_{place}"] = {
            "known_auroc": auroc(labels, scores["known"][rows], entities),
            "known_auroc_within_type": auroc(labels, scores["known"][rows], entities, types),
            "unknown_auroc_within_type": auroc(~labels, scores["unknown"][rows], entities, types),
            "name_length_auroc_within_type": auroc(~labels, lengths, entities, types),
        }
    return figures

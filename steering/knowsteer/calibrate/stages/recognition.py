"""The `known` and `unknown` readouts.

One probe finds tokens that end a name, and another says whether the model knows it. Each readout
is their product, so both stay quiet on other tokens.
"""

import re
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from enum import IntEnum
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np
import torch

from knowsteer.artifacts.catalog import Catalog
from knowsteer.artifacts.profile import LatentProbe, Probe, Readout
from knowsteer.calibrate import probes
from knowsteer.calibrate.activations import (
    Activations,
    OnTask,
    candidate_layers,
    name_examples,
    on_answers,
    on_documents,
)
from knowsteer.calibrate.calibration import Calibration
from knowsteer.calibrate.directions import mean_difference
from knowsteer.calibrate.probes import TEST, Examples, Folded, Tensors
from knowsteer.calibrate.report.charts import layer_plot, score_plots
from knowsteer.calibrate.stages.stage import (
    Headline,
    Pass,
    Stage,
    StageResult,
    answering,
    on_replaced_latents,
    reading,
)
from knowsteer.calibrate.tokens import Tokens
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
    """The role of each of the snippet's positions."""
    asked, text = isinstance(read, OnTask), "".join(read.pieces)
    token_ends = list(accumulate(map(len, read.pieces)))
    spelt = {read.task.unit, *read.task.names} if isinstance(read, OnTask) else set()
    own = (m for name in spelt for m in re.finditer(rf"(?<!\w){re.escape(name)}(?!\w)", text))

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

    for position in read.snippet.positions:
        if position in labelled:
            yield _Role.ENTITY_END
        elif position in inside:
            yield _Role.INSIDE_NAME
        else:
            verdict = ends_name.get(position, False)
            yield {True: _Role.NAME_END, False: _Role.OTHER, None: _Role.UNCLEAR}[verdict]


def _run(run: Calibration) -> StageResult:
    model, step = run.model, len(run.labelled) // run.effort.max_documents + 1
    chosen = {each.entity.name for each in run.labelled[::step] if each.known is not None}
    answers = on_answers(model, [reply for reply in run.answers if reply.task.unit in chosen])
    others = [*answers, *on_documents(model, run.texts)]
    return fit(run.decided, others, run.catalog, model.name_length)


def fit(
    questions: Sequence[OnTask],
    others: Sequence[Activations],
    catalog: Catalog,
    name_length: Callable[[str], int],
) -> StageResult:
    """`others` are answers and documents."""
    read, layers = [*questions, *others], candidate_layers(catalog.shape.n_layers)
    roles, everything = [[*_roles(each)] for each in read], Tokens.of(read)
    clear = everything[everything.pick(roles) != _Role.UNCLEAR]
    tokens, test = clear[clear.folds != TEST].at_most(), clear[clear.folds == TEST].at_most()
    ends = Examples(tokens.features, tokens.pick(roles) >= _Role.NAME_END, tokens.folds)
    gate, gate_tensors = probes.choose_probe("name ends", ends, layers)[0].factor("probe.name")

    names, result, merits = name_examples(questions), StageResult(tensors=gate_tensors), {}
    probe, curve = probes.choose_probe("known against unknown", names, layers, wide=True)
    for kind, examples in (("known", names), ("unknown", replace(names, labels=~names.labels))):
        rivals = _rivals(kind, examples, probe, curve, catalog)
        merits[kind] = {method: merit for method, (merit, *_) in rivals.items()}
        _, factor, own = max(rivals.values(), key=lambda rival: rival[0])
        result.readouts[kind] = Readout(read_at="token", probes=[gate, factor])
        result.tensors.update(own)

    def served(kind: str, features: probes.Features) -> np.ndarray:
        return probes.served(result.readouts[kind], result.tensors, catalog, features)

    scores = {kind: served(kind, test.features) for kind in result.readouts}
    assert names.strata is not None
    units = np.array([each.task.unit for each in questions])
    result.figures["recognition"] = {
        "validation_auroc_within_type": merits,
        **_figures(test, test.pick(roles), scores, name_length),
        "type_left_out_auroc": {
            kind: auroc(names.labels[rows], values[rows], units[rows])
            for kind, values in probes.left_out(probe, names, names.strata, names.features).items()
            for rows in [~names.seen & (names.strata == kind)]
        },
    }
    known = {"known": served("known", names.features)}
    result.charts.append(layer_plot("Known against unknown, within type, cross-validated", curve))
    result.charts.extend(score_plots("known, on test questions", names.labels, known, ~names.seen))
    return result


def _rivals(
    kind: str, examples: Examples, known: Folded, curve: dict[int, float], catalog: Catalog
) -> dict[str, tuple[float, Probe | LatentProbe, Tensors]]:
    """Each way to tell this kind of name, after its merit on names that it has not seen."""
    sign, best = 1 if kind == "known" else -1, max(curve, key=curve.__getitem__)
    fitted = {"probe": replace(known, weights=sign * known.weights, biases=sign * known.biases)}
    with suppress(probes.CannotFit):  # Every fold needs a type with both labels.
        learn = partial(mean_difference, examples)
        fitted["mean difference"] = probes.cross_validated(examples, [best], learn)
    rivals: dict[str, tuple[float, Probe | LatentProbe, Tensors]] = {
        method: (each.merit, *each.factor(f"probe.{kind}")) for method, each in fitted.items()
    }
    if (readout := catalog.profile.manifest.readouts.get(f"{kind}_latent")) and readout.of:
        sae, seen = catalog.saes[readout.of.sae], examples.seen
        if sae.layer in curve:
            stream = torch.as_tensor(examples.features(sae.layer)[seen])
            values = sae.encode(stream, [readout.of.latent])[:, 0].numpy()
            scale, bias = probes.scaling(values, examples.labels[seen])
            factor = LatentProbe(of=readout.of, scale=scale, bias=bias)
            rivals["latent"] = examples.merit(values), factor, {}
    return rivals


def _figures(
    tokens: Tokens,
    roles: np.ndarray,
    scores: dict[str, np.ndarray],
    name_length: Callable[[str], int],
) -> dict[str, Any]:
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
            if isinstance(asked := tokens.snippets[owners[row]], OnTask)
            and (positions[row] >= len(asked.prompt.tokens)) == (place == "answer")
        ]
        rows = [row for row, _ in found]
        labels = np.array([asked.task.known for _, asked in found], bool)
        entities = np.array([asked.task.unit for _, asked in found])
        types = np.array([asked.task.question.type for _, asked in found])
        lengths = np.array([*map(name_length, entities)])
        figures[f"in_{place}"] = {
            "known_auroc": auroc(labels, scores["known"][rows], entities),
            "known_auroc_within_type": auroc(labels, scores["known"][rows], entities, types),
            "unknown_auroc_within_type": auroc(~labels, scores["unknown"][rows], entities, types),
            "name_length_auroc_within_type": auroc(~labels, lengths, entities, types),
        }
    return figures


STAGE = Stage(
    "recognition",
    "known and unknown",
    _run,
    lambda e: [*reading(e), *answering(e), Pass("text", e.max_documents, 250)],
    "recognition",
    [
        Headline(
            "known: AUROC within type",
            "in_question known_auroc_within_type",
            "name length",
            "in_question name_length_auroc_within_type",
        )
    ],
    joins=on_replaced_latents,
    essential=lambda _: True,
)

"""The `known` and `unknown` readouts.

One probe finds tokens that end a name, and another says whether the model knows it. Each readout
is their product, so both stay quiet on other tokens.
"""

import re
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
import torch

from knowsteer.calibrate.observe import Observed
from knowsteer.calibrate.parts import Part
from knowsteer.calibrate.statistics import Examples, Fitted, auroc, fit_probe, rate
from knowsteer.profile import Readout

_CAPITALISED = re.compile(r"\b[A-Z][\w'-]*(?: [A-Z][\w'-]*)*")
_NOT_A_NAME = re.compile("A|He|I|I'm|In|It|She|Tell|The|What|When|Which|Who|You")


@dataclass(frozen=True)
class _Token:
    observed: Observed
    position: int
    ends_name: bool
    inside_name: bool = False
    known: bool | None = None  # Set on a labelled entity's last token.


def _tokens(observed: Observed) -> Iterator[_Token]:
    """Each token of which it is clear whether it ends a name."""
    asked, text = observed.asked, "".join(observed.pieces)
    token_ends = list(accumulate(map(len, observed.pieces)))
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

    for position in observed.passage.positions:
        if asked and position in labelled:
            yield _Token(observed, position, True, known=asked.about.known)
        elif position in inside:
            yield _Token(observed, position, False, inside_name=True)
        elif (verdict := ends_name.get(position, False)) is not None:
            yield _Token(observed, position, verdict)


def _examples(tokens: Sequence[_Token], labels: Sequence[bool | None]) -> Examples:
    def features(index: int) -> np.ndarray:
        return torch.stack([t.observed.at(t.position)[index] for t in tokens]).float().numpy()

    return Examples(np.array(labels, bool), np.array([t.observed.split for t in tokens]), features)


def fit_recognition(observed: Sequence[Observed], layers: Sequence[int]) -> Part:
    tokens = [token for each in observed for token in _tokens(each)]
    names = [token for token in tokens if token.known is not None]
    gate = fit_probe(
        "the name finder", _examples(tokens, [t.ends_name for t in tokens]), len(layers)
    )
    known = fit_probe(
        "known against unknown", _examples(names, [t.known for t in names]), len(layers)
    )
    name_probe = gate.probe("probe.name", layers)
    readouts = {
        name: Readout(
            read_at="token", probes=[name_probe, known.probe(f"probe.{name}", layers, sign)]
        )
        for name, sign in (("known", 1), ("unknown", -1))
    }
    tensors = {
        "probe.name": gate.weight,
        "probe.known": known.weight,
        "probe.unknown": -known.weight,
    }
    test = [token for token in tokens if token.observed.split == "test"]
    return Part(
        readouts=readouts, tensors=tensors, figures={"recognition": _figures(test, gate, known)}
    )


def _figures(tokens: Sequence[_Token], gate: Fitted, known: Fitted) -> dict[str, object]:
    """The served scores, on test entities in held-out wordings and on test documents."""
    features = _examples(tokens, [False] * len(tokens)).features
    is_name, if_name = gate.chance(features(gate.index)), known.chance(features(known.index))
    scores = {"known": is_name * if_name, "unknown": is_name * (1 - if_name)}
    loud = np.maximum(*scores.values()) > 0.5
    kinds = {
        "name_ends": [token.known is not None for token in tokens],
        "inside_names": [token.inside_name for token in tokens],
        "other_tokens": [not token.ends_name and not token.inside_name for token in tokens],
    }
    figures: dict[str, object] = {
        "over_half": {kind: rate(int(loud[rows].sum()), sum(rows)) for kind, rows in kinds.items()}
    }

    for place in ("question", "answer"):
        found = [
            (row, asked)
            for row, token in enumerate(tokens)
            if (asked := token.observed.asked)
            and token.known is not None
            and (token.position >= len(asked.prompt.tokens)) == (place == "answer")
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

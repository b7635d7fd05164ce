"""The name finder: one softmax over a token's four places, none, start, inside and after."""

import re
from collections.abc import Sequence

import numpy as np
from sklearn.linear_model import LogisticRegression
from tqdm import tqdm

from knowsteer.artifacts.profile import Finder, Probe, Term
from knowsteer.calibrate.collect.activations import CaseActivations, candidate_layers, read_layers
from knowsteer.calibrate.stages.result import StageResult
from knowsteer.scoring.finder import find_names
from knowsteer_common.errors import KnowsteerError
from knowsteer_common.scenarios import ORDINARY, QUESTION
from knowsteer_common.statistics import rate

_PLACES = ("start", "inside", "after")
_PENALTY = 0.01  # scikit-learn's C, on standardised features.
_CAPITALISED = re.compile(r"(?<=. )[A-Z][\w'-]*(?: [A-Z0-9][\w'-]*)*")
Odds = tuple[np.ndarray, np.ndarray]  # Weights [layers * d_model, 3] and biases [3].


def fit(traffic: Sequence[CaseActivations], n_layers: int) -> StageResult:
    layers = read_layers(n_layers)
    by_split = {
        split: [s for s in traffic if s.case.split == split and s.case.names is not None]
        for split in ("train", "validation", "test")
    }
    fits: dict[tuple[int, ...], Odds] = {}

    def merit(chosen: tuple[int, ...]) -> float:
        fits[chosen] = fits.get(chosen) or _fit(by_split["train"], chosen)
        judged = by_split["validation"]
        return sum(_found(s, chosen, fits[chosen]) == list(s.case.names or ()) for s in judged)

    singles = [(layers.index(layer),) for layer in candidate_layers(n_layers)[:5]]
    ranked = sorted(tqdm(singles, "Fitting the name finder"), key=merit, reverse=True)
    best = max([ranked[0], tuple(sorted(sum(ranked[:2], ())))], key=merit)

    weights, biases = fits[best]
    tensors, probes = dict[str, np.ndarray](), dict[str, Probe]()
    for place, weight, bias in zip(_PLACES, weights.T, biases, strict=True):
        terms = [Term(weight=f"finder.{place}.{layers[i]}", layer=layers[i]) for i in best]
        tensors |= {t.weight: w for t, w in zip(terms, np.split(weight, len(best)), strict=True)}
        probes[place] = Probe(**dict(terms[0]), bias=float(bias), plus=terms[1:] or None)
    found = [(each, _found(each, best, fits[best])) for each in by_split["test"]]
    return StageResult(finder=Finder(**probes), tensors=tensors, figures={"names": _figures(found)})


def _features(read: CaseActivations, chosen: tuple[int, ...]) -> np.ndarray:
    """For the region's tokens, and the next if there is one."""
    return read.stream[: len(read.region.edges) + 1, chosen].flatten(1).numpy()


def _places(read: CaseActivations) -> np.ndarray:
    places, (starts, ends) = np.zeros(len(read.region.edges) + 1), np.array(read.region.edges).T
    for name in read.case.names or ():
        for match in re.finditer(rf"(?<!\w){re.escape(name)}(?!\w)", read.case.text):
            first, *_, last = 2 * [*np.flatnonzero((ends > match.start()) & (starts < match.end()))]
            places[first : last + 2] = [1, *[2] * (last - first), 3]
    return places[: len(read.stream)]


def _fit(train: Sequence[CaseActivations], chosen: tuple[int, ...]) -> Odds:
    sinks = [int(each.region.first == 0) for each in train]
    features = np.vstack([_features(s, chosen)[at:] for s, at in zip(train, sinks, strict=True)])
    places = np.concatenate([_places(s)[at:] for s, at in zip(train, sinks, strict=True)])
    if len(set(places)) < 4:
        raise KnowsteerError("Cannot fit the name finder: no name has two tokens.")
    centre, spread = features.mean(0), features.std(0) + 1e-6
    model = LogisticRegression(C=_PENALTY, max_iter=100, tol=1e-3)
    model.fit((features - centre) / spread, places)
    weights = ((model.coef_[1:] - model.coef_[0]) / spread).T.astype(np.float32)
    return weights, model.intercept_[1:] - model.intercept_[0] - centre @ weights


def _found(read: CaseActivations, chosen: tuple[int, ...], fit: Odds) -> list[str]:
    odds = (_features(read, chosen) @ fit[0] + fit[1]).tolist()
    return [name.text for name in find_names(read.region, odds)]


def _figures(found: Sequence[tuple[CaseActivations, list[str]]]) -> dict[str, object]:
    """A question is right if its one name is found to the character, and no other."""
    figures: dict[str, object] = {}
    asked = [(read.case, names) for read, names in found if read.case.scenario == QUESTION]
    for kind in sorted({case.kind for case, _ in asked}):
        own = [(c.text, list(c.names or ()), names) for c, names in asked if c.kind == kind]
        hits = {
            "exact": [names == true for _, true, names in own],
            "last_word": [any(n.endswith(t[0].split()[-1]) for n in names) for _, t, names in own],
            "exact_by_capitals": [_CAPITALISED.findall(text) == true for text, true, _ in own],
        }
        figures[kind] = {key: rate(sum(each), len(each)) for key, each in hits.items()}
    nameless = [bool(names) for read, names in found if read.case.scenario == ORDINARY]
    return figures | {"found_in_nameless_requests": rate(sum(nameless), len(nameless))}

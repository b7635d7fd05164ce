"""Linear probes, and figures with their intervals."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import expit
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

from knowsteer.errors import KnowsteerError
from knowsteer.profile import Probe
from knowsteer.rates import wilson

_PENALTIES = (1e-4, 1e-3, 1e-2)  # scikit-learn's C, on standardised features.


@dataclass(frozen=True)
class Examples:
    """Tokens with a yes-or-no label."""

    labels: np.ndarray  # [tokens]
    splits: np.ndarray  # [tokens]
    features: Callable[[int], np.ndarray]  # A candidate layer's index -> [tokens, d_model]


@dataclass(frozen=True)
class Fitted:
    index: int  # Among the candidate layers.
    weight: np.ndarray
    bias: float

    def chance(self, features: np.ndarray) -> np.ndarray:
        chances: np.ndarray = expit(features @ self.weight + self.bias)
        return chances

    def probe(self, tensor: str, layers: Sequence[int], sign: int = 1) -> Probe:
        return Probe(weight=tensor, layer=layers[self.index], bias=sign * self.bias)


def fit_probe(title: str, examples: Examples, n_layers: int) -> Fitted:
    """Fit on train. Validation picks the layer and penalty, then scales the logit to a chance."""
    labels = examples.labels
    train, validation = examples.splits == "train", examples.splits == "validation"
    for name, rows in (("train", train), ("validation", validation)):
        if len(set(labels[rows])) < 2:
            raise KnowsteerError(
                f"Cannot fit {title}: the {name} split has {labels[rows].sum()} positive tokens "
                f"among {rows.sum()}. Give more entities or text."
            )
    trials = []
    for index in range(n_layers):
        features = examples.features(index)
        mean, spread = features[train].mean(0), features[train].std(0) + 1e-6
        standard = (features[train] - mean) / spread
        for penalty in _PENALTIES:
            model = LogisticRegression(C=penalty, class_weight="balanced", max_iter=300, tol=1e-3)
            weight = model.fit(standard, labels[train]).coef_[0] / spread
            weight /= (features[train] @ weight).std()  # Or the penalty below would depend on it.
            logits = features[validation] @ weight
            trials.append((roc_auc_score(labels[validation], logits), index, weight, logits))
    _, index, weight, logits = max(trials, key=lambda trial: trial[0])
    platt = LogisticRegression(C=10).fit(logits[:, None], labels[validation])
    return Fitted(index, weight * platt.coef_[0, 0], float(platt.intercept_[0]))


def rate(hits: int, n: int) -> dict[str, Any]:
    if n == 0:
        return {"n": 0}
    return {"value": round(hits / n, 3), "n": n, "interval": [round(x, 3) for x in wilson(hits, n)]}


def auroc(
    labels: np.ndarray, scores: np.ndarray, units: np.ndarray, strata: np.ndarray | None = None
) -> dict[str, Any]:
    """The chance that a positive outscores a negative of the same stratum.

    The 95% interval resamples `units` (entities or documents), as their tokens are not independent.
    """
    strata = np.zeros(len(labels)) if strata is None else strata
    ranks = np.unique(scores, return_inverse=True)[1]
    groups = [strata == stratum for stratum in np.unique(strata)]

    def value(weights: np.ndarray) -> float:
        # By hand, as scikit-learn's input checks would dominate thousands of resamples.
        wins = pairs = 0.0
        for rows in groups:
            positives = np.bincount(ranks, weights * (rows & labels))
            negatives = np.bincount(ranks, weights * (rows & ~labels))
            wins += positives @ (negatives.cumsum() - negatives / 2)
            pairs += positives.sum() * negatives.sum()
        return float(wins / pairs) if pairs else np.nan

    counts = {"n": len(labels), "positives": int(labels.sum())}
    if np.isnan(measured := value(np.ones(len(labels)))):
        return counts
    names, unit_of = np.unique(units, return_inverse=True)
    draws = np.random.default_rng(0).multinomial(
        len(names), np.full(len(names), 1 / len(names)), 1000
    )
    interval = np.nanpercentile([value(draw[unit_of]) for draw in draws], [2.5, 97.5])
    return {"value": round(measured, 3), **counts, "interval": interval.round(3).tolist()}

"""Figures with their 95% intervals.

An interval resamples `units` (entities or documents), as the rows of one are not independent.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from sklearn.metrics import roc_curve

from knowsteer_common.rates import wilson

Figure = dict[str, Any]
Weighted = Callable[[np.ndarray], float]  # A statistic, given each row's weight.
_RESAMPLES, _BINS = 1000, 10


def rate(hits: int, n: int) -> Figure:
    if n == 0:
        return {"n": 0}
    return {"value": round(hits / n, 3), "n": n, "interval": [round(x, 3) for x in wilson(hits, n)]}


def estimate(statistic: Weighted, units: np.ndarray, **counts: int) -> Figure:
    """A figure has no value where its statistic is undefined."""
    counts = {"n": len(units), **counts}
    with np.errstate(divide="ignore", invalid="ignore"):
        if not len(units) or not np.isfinite(measured := statistic(np.ones(len(units)))):
            return counts
        names, unit_of = np.unique(units, return_inverse=True)
        rng, even = np.random.default_rng(0), np.full(len(names), 1 / len(names))
        values = [statistic(rng.multinomial(len(names), even)[unit_of]) for _ in range(_RESAMPLES)]
    interval = np.nanpercentile(values, [2.5, 97.5]).round(3).tolist()
    return {"value": round(float(measured), 3), **counts, "interval": interval}


def mean(values: np.ndarray, units: np.ndarray) -> Figure:
    return estimate(lambda weights: weights @ values / weights.sum(), units)


def ranking(labels: np.ndarray, scores: np.ndarray, strata: np.ndarray | None = None) -> Weighted:
    """The chance that a positive outscores a negative of the same stratum."""
    strata = np.zeros(len(labels)) if strata is None else strata
    groups = [np.flatnonzero(strata == stratum) for stratum in np.unique(strata)]
    ranks = [np.unique(scores[rows], return_inverse=True)[1] for rows in groups]

    def value(weights: np.ndarray) -> float:
        # By hand, as scikit-learn's input checks would dominate thousands of resamples.
        wins = pairs = 0.0
        for rows, rank in zip(groups, ranks, strict=True):
            positives = np.bincount(rank, weights[rows] * labels[rows])
            negatives = np.bincount(rank, weights[rows] * ~labels[rows])
            wins += positives @ (negatives.cumsum() - negatives / 2)
            pairs += positives.sum() * negatives.sum()
        return float(wins / pairs) if pairs else np.nan

    return value


def auroc(
    labels: np.ndarray, scores: np.ndarray, units: np.ndarray, strata: np.ndarray | None = None
) -> Figure:
    return estimate(ranking(labels, scores, strata), units, positives=int(labels.sum()))


def correlation(x: np.ndarray, y: np.ndarray) -> Weighted:
    """Pearson's."""

    def value(weights: np.ndarray) -> float:
        dx, dy = (each - weights @ each / weights.sum() for each in (x, y))
        spread = np.sqrt((weights @ dx**2) * (weights @ dy**2))
        return float(weights @ (dx * dy) / spread) if spread > 1e-12 else np.nan

    return value


def bins_of(chances: np.ndarray) -> np.ndarray:
    return np.asarray(chances * _BINS, int).clip(max=_BINS - 1)


def calibration_error(labels: np.ndarray, chances: np.ndarray, units: np.ndarray) -> Figure:
    """The mean distance between promised and real frequency, over ten equal bins."""
    bins, errors = bins_of(chances), labels - chances
    return estimate(lambda w: np.abs(np.bincount(bins, w * errors)).sum() / w.sum(), units)


def best_threshold(labels: np.ndarray, scores: np.ndarray) -> float:
    """The one with the best F1, among 100 evenly spaced values. A score above it is a yes."""
    thresholds = np.linspace(scores.min(), scores.max(), 100)
    said = scores > thresholds[:, None]
    return float(thresholds[np.argmax((said & labels).sum(1) / (said.sum(1) + labels.sum()))])


def best_accuracy(labels: np.ndarray, scores: np.ndarray) -> float:
    """With the threshold that suits these very rows, which flatters the score."""
    false, true, _ = roc_curve(labels, scores)
    return round(float((true * labels.mean() + (1 - false) * (1 - labels.mean())).max()), 3)


def balanced(labels: np.ndarray, groups: np.ndarray | None = None) -> np.ndarray:
    """Rows, in order, such that each group has as many positives as negatives."""
    groups = np.zeros(len(labels)) if groups is None else groups
    rng, kept = np.random.default_rng(0), []
    for group in np.unique(groups):
        sides = [np.flatnonzero((groups == group) & (labels == side)) for side in (False, True)]
        kept += [row for rows in sides for row in rng.permutation(rows)[: min(map(len, sides))]]
    return np.sort(np.array(kept, int))

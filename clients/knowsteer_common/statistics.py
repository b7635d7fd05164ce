"""Figures with their 95% intervals.

`units` gives each row's entity or document. Intervals allow for the rows of one being alike.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

Figure = dict[str, Any]  # `n`, and if there is data a `value` and its `interval`.
Weighted = Callable[[np.ndarray], float]  # A statistic, given each row's weight.
_RESAMPLES, _BINS, _Z = 1000, 10, 1.96


def wilson(hits: float, n: float) -> tuple[float, float]:
    """The Wilson 95% interval, which stays inside [0, 1] and is never of zero width."""
    centre = hits + _Z**2 / 2
    half = _Z * math.sqrt(max(hits * (n - hits), 0) / n + _Z**2 / 4)
    return max((centre - half) / (n + _Z**2), 0), min((centre + half) / (n + _Z**2), 1)


def share(hits: np.ndarray, units: np.ndarray) -> Figure:
    """The share of true rows, unrounded, with Wilson's interval at the effective sample size."""
    if not (n := len(hits)):
        return {"n": 0}
    value, unit_of = float(hits.mean()), np.unique(units, return_inverse=True)[1]
    variance = (np.bincount(unit_of, hits - value) ** 2).sum() / n**2
    # Where no unit differs from the rest, nothing shows that a unit is worth more than one row.
    size = float(min(value * (1 - value) / variance, n) if variance > 1e-20 else unit_of.max() + 1)
    return {"value": value, "n": n, "interval": list(wilson(value * size, size))}


def rate(hits: int, n: int) -> Figure:
    """Of independent trials."""
    return rounded({"value": hits / n, "n": n, "interval": wilson(hits, n)}) if n else {"n": 0}


def rounded(figure: Figure) -> Figure:
    if "value" not in figure:
        return figure
    interval = [round(float(end), 3) for end in figure["interval"]]
    return figure | {"value": round(float(figure["value"]), 3), "interval": interval}


def estimate(statistic: Weighted, units: np.ndarray, **counts: int) -> Figure:
    """A figure has no value where its statistic is undefined."""
    counts = {"n": len(units), **counts}
    with np.errstate(divide="ignore", invalid="ignore"):
        if not len(units) or not np.isfinite(measured := statistic(np.ones(len(units)))):
            return counts
        names, unit_of = np.unique(units, return_inverse=True)
        rng, even = np.random.default_rng(0), np.full(len(names), 1 / len(names))
        values = [statistic(rng.multinomial(len(names), even)[unit_of]) for _ in range(_RESAMPLES)]
    interval = np.nanpercentile(values, [2.5, 97.5])
    return rounded({"value": measured, **counts, "interval": interval})


def mean(values: np.ndarray, units: np.ndarray) -> Figure:
    return estimate(lambda weights: weights @ values / weights.sum(), units)


def ranking(labels: np.ndarray, scores: np.ndarray, strata: np.ndarray | None = None) -> Weighted:
    """The chance that a positive outscores a negative of the same stratum.

    The ranks are found once, and serve thousands of resamples.
    """
    strata = np.zeros(len(labels)) if strata is None else strata
    groups = [np.flatnonzero(strata == stratum) for stratum in np.unique(strata)]
    ranks = [np.unique(scores[rows], return_inverse=True)[1] for rows in groups]

    def value(weights: np.ndarray) -> float:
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


def roc_curve(labels: np.ndarray, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The shares of negatives and of positives that are flagged, as the threshold falls."""
    rank = np.unique(-scores, return_inverse=True)[1]
    false, true = (np.cumsum([0, *np.bincount(rank, labels == side)]) for side in (False, True))
    return false / false[-1], true / true[-1]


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


def threshold(of_right_answers: np.ndarray, false_alarms: float) -> float | None:
    """The lowest value that a new right answer exceeds with at most this chance.

    None if there are too few answers to promise that.
    """
    rank = math.ceil(round((len(of_right_answers) + 1) * (1 - false_alarms), 9))
    return float(np.sort(of_right_answers)[rank - 1]) if rank <= len(of_right_answers) else None


def paired(differences: np.ndarray) -> tuple[float, float, float, float]:
    """The mean of paired differences in [-1, 1], its 95% interval, and a two-sided p-value.

    The interval is Agresti and Min's. Outcomes of 0 and 1 get McNemar's exact test. Shares get a
    t-test, since their differences are skewed and their signs say little about their mean.
    """
    # Half a pair is added to each of the four outcomes.
    n = len(differences) + 2
    centre = differences.sum() / n
    half = _Z * math.sqrt((((differences**2).sum() + 1) / n - centre**2) / n)
    up, down = int((differences > 0).sum()), int((differences < 0).sum())
    mean = float(differences.mean())
    if np.isin(differences, (-1, 0, 1)).all() or np.ptp(differences) < 1e-9:
        p = _sign_test(up, down)
    else:
        p = _t_test(differences)
    return mean, min(max(centre - half, -1), mean), max(min(centre + half, 1), mean), p


def _sign_test(up: int, down: int) -> float:
    """Twice the smaller tail of a fair coin's binomial. SciPy would double the client's size."""
    heads = np.arange(1, min(up, down) + 1)
    log_ways = np.cumsum([0, *np.log((up + down + 1 - heads) / heads)])
    return min(2 * float(np.exp(log_ways - (up + down) * math.log(2)).sum()), 1)


def _t_test(values: np.ndarray) -> float:
    """With t = sqrt(df) tan(angle), Student's density is proportional to cos(angle) ** (df - 1)."""
    df = len(values) - 1
    angles, step = np.linspace(
        math.atan(abs(values.mean()) / values.std()), math.pi / 2, 100_001, retstep=True
    )
    tail = (np.cos(angles[:-1] + step / 2) ** (df - 1)).sum() * step
    half = math.exp(math.lgamma(df / 2) - math.lgamma((df + 1) / 2)) * math.sqrt(math.pi) / 2
    return min(float(tail / half), 1)

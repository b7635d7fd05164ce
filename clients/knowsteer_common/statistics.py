"""Figures with their 95% intervals.

`units` gives each row's entity or document. Intervals allow for the rows of one being alike.
"""

import math
from collections.abc import Callable, Iterator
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


def _resamples(units: np.ndarray) -> Iterator[np.ndarray]:
    """The rows' weights in each bootstrap sample of the units. They are the same on every call."""
    names, unit_of = np.unique(units, return_inverse=True)
    rng, even = np.random.default_rng(0), np.full(len(names), 1 / len(names))
    return (rng.multinomial(len(names), even)[unit_of] for _ in range(_RESAMPLES))


def estimate(statistic: Weighted, units: np.ndarray, **counts: int) -> Figure:
    """A figure has no value where its statistic is undefined."""
    counts = {"n": len(units), **counts}
    with np.errstate(divide="ignore", invalid="ignore"):
        if not len(units) or not np.isfinite(measured := statistic(np.ones(len(units)))):
            return counts
        interval = np.nanpercentile([*map(statistic, _resamples(units))], [2.5, 97.5])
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


class _Auroc:
    """Resampling finds no doubt in a few rows that happen to be ranked perfectly.

    So the interval also spans Newcombe's score interval (2006), at the effective sample size.
    """

    def __init__(
        self, labels: np.ndarray, scores: np.ndarray, units: np.ndarray, strata: np.ndarray
    ) -> None:
        statistic = ranking(labels, scores, strata)
        self.value = value = statistic(np.ones(len(units)))
        self.draws = np.array([*map(statistic, _resamples(units))])
        draws = np.append(self.draws[~np.isnan(self.draws)], value)
        # Each class's rows that have something to be ranked against.
        sides = [labels == side for side in (True, False)]
        sides = [side & np.isin(strata, strata[~side]) for side in sides]
        most = max(side.sum() / len(np.unique(units[side])) for side in sides)
        sizes = [side.sum() for side in sides]
        alike = draws.var() / _variance(value, *sizes) if draws.std() > 1e-9 else most
        truths = np.linspace(0, 1, 2001)
        doubt = _Z**2 * _variance(truths, *(size / np.clip(alike, 1, most) for size in sizes))
        ends = [*truths[(truths - value) ** 2 <= doubt], *np.percentile(draws, [2.5, 97.5]), value]
        self.low, self.high = min(ends), max(ends)


def _variance(value: Any, positives: float, negatives: float) -> Any:
    """Hanley and McNeil's, of an AUROC, as Newcombe made it symmetric."""
    shape = (1 - value) / (2 - value) + value / (1 + value)
    others = max((positives + negatives) / 2 - 1, 0)
    return value * (1 - value) * (1 + others * shape) / (positives * negatives)


def auroc(
    labels: np.ndarray, scores: np.ndarray, units: np.ndarray, strata: np.ndarray | None = None
) -> Figure:
    counts = {"n": len(units), "positives": int(labels.sum())}
    strata = np.zeros(len(labels)) if strata is None else strata
    if not np.isin(strata[labels], strata[~labels]).any():
        return counts
    found = _Auroc(labels, scores, units, strata)
    return rounded({"value": found.value, **counts, "interval": (found.low, found.high)})


def auroc_lead(
    labels: np.ndarray, scores: np.ndarray, baseline: np.ndarray, units: np.ndarray
) -> Figure:
    """The paired difference of two AUROCs. Their intervals are joined as by Zou and Donner."""
    if labels.all() or not labels.any():
        return {"n": len(units)}
    a, b = (_Auroc(labels, each, units, np.zeros(len(labels))) for each in (scores, baseline))
    drawn = ~np.isnan(a.draws)
    # Shrunk, since a few rows can agree by luck.
    alike = np.nan_to_num(correlation(a.draws[drawn], b.draws[drawn])(np.ones(drawn.sum())))
    alike *= 1 - 1 / min(len(np.unique(units[labels == side])) for side in (True, False))
    below, above = (
        math.sqrt(x**2 + y**2 - 2 * alike * x * y)
        for x, y in ((a.value - a.low, b.high - b.value), (a.high - a.value, b.value - b.low))
    )
    lead = a.value - b.value
    return rounded({"value": lead, "n": len(units), "interval": (lead - below, lead + above)})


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
    if not len(units):
        return {"n": 0}
    bins, errors = bins_of(chances), labels - chances
    gaps = np.bincount(bins, errors) / len(units)
    draws = np.array([np.bincount(bins, w * errors) / w.sum() for w in _resamples(units)])
    value, unseen = np.abs(gaps).sum(), wilson(0, len(np.unique(units)))[1]
    # Noise alone makes it positive, and outcomes that no row showed could change it either way.
    low = value - max(np.percentile(np.abs(draws - gaps).sum(1), 95), unseen)
    high = max(np.percentile(np.abs(draws).sum(1), 97.5), value + unseen)
    return rounded({"value": value, "n": len(units), "interval": (max(low, 0), min(high, 1))})


def threshold(of_right_answers: np.ndarray, false_alarms: float) -> float | None:
    """The lowest value that a new right answer exceeds with at most this chance.

    None if there are too few answers to promise that.
    """
    rank = math.ceil(round((len(of_right_answers) + 1) * (1 - false_alarms), 9))
    return float(np.sort(of_right_answers)[rank - 1]) if rank <= len(of_right_answers) else None


def paired(
    differences: np.ndarray, units: np.ndarray | None = None
) -> tuple[float, float, float, float]:
    """The mean of paired differences in [-1, 1], its 95% interval, and a two-sided p-value.

    Each unit counts once. The interval is Agresti and Min's. Outcomes of 0 and 1 get McNemar's
    exact test. Shares are skewed, so their signs say little: they get the interval's own test,
    which is never surer than if every unit had changed outright.
    """
    mean = float(differences.mean())
    if units is not None:
        unit_of = np.unique(units, return_inverse=True)[1]
        differences = np.bincount(unit_of, differences) / np.bincount(unit_of)
    # Half a pair is added to each of the four outcomes.
    n = len(differences) + 2
    centre = float(differences.sum() / n)
    error = math.sqrt((((differences**2).sum() + 1) / n - centre**2) / n)
    up, down = int((differences > 0).sum()), int((differences < 0).sum())
    if np.isin(differences, (-1, 0, 1)).all():
        p = _sign_test(up, down)
    else:
        p = max(math.erfc(abs(centre) / error / math.sqrt(2)), _sign_test(up + down, 0))
    ends = [centre - _Z * error, centre + _Z * error, mean, *([0.0] if p >= 0.05 else [])]
    return mean, max(min(ends), -1), min(max(ends), 1), p


def student(
    values: np.ndarray, units: np.ndarray
) -> tuple[float, float | None, float | None, float]:
    """As `paired`, for values of any size: by Student's t, with each unit counted once.

    The p-value is never surer than if every unit had the same sign. One unit gives no interval.
    """
    unit_of = np.unique(units, return_inverse=True)[1]
    values = np.bincount(unit_of, values) / np.bincount(unit_of)
    mean, freedom = float(values.mean()), min(len(values) - 1, 1000)
    if not freedom:
        return mean, None, None, 1.0
    # With t = sqrt(freedom) * tan(angle), the angle's density is a power of its cosine.
    angles = np.linspace(np.pi / 2, 0, 4001)
    tails = np.cumsum([0, *np.cos((angles[1:] + angles[:-1]) / 2) ** (freedom - 1)])
    tails /= tails[-1]
    scale = math.sqrt(freedom * values.var(ddof=1) / len(values))
    half = scale * math.tan(np.interp(0.05, tails, angles))
    p = float(np.interp(-math.atan2(abs(mean), scale), -angles, tails))
    return mean, mean - half, mean + half, max(p, _sign_test(len(values), 0))


def _sign_test(up: int, down: int) -> float:
    """Twice the smaller tail of a fair coin's binomial."""
    heads = np.arange(1, min(up, down) + 1)
    log_ways = np.cumsum([0, *np.log((up + down + 1 - heads) / heads)])
    return min(2 * float(np.exp(log_ways - (up + down) * math.log(2)).sum()), 1)

"""How far a measured rate can be trusted."""

import math

import numpy as np

_Z = 1.96


def wilson(hits: float, n: int) -> tuple[float, float]:
    """The Wilson 95% interval, which stays inside [0, 1] and is never of zero width."""
    centre = hits + _Z**2 / 2
    half = _Z * math.sqrt(max(hits * (n - hits), 0) / n + _Z**2 / 4)
    return max((centre - half) / (n + _Z**2), 0), min((centre + half) / (n + _Z**2), 1)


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
    from scipy import stats  # Slow to import.

    # Half a pair is added to each of the four outcomes.
    n = len(differences) + 2
    centre = differences.sum() / n
    half = _Z * math.sqrt((((differences**2).sum() + 1) / n - centre**2) / n)
    up, down = int((differences > 0).sum()), int((differences < 0).sum())
    mean = float(differences.mean())
    if np.isin(differences, (-1, 0, 1)).all() or np.ptp(differences) < 1e-9:
        p = stats.binomtest(up, up + down).pvalue if up + down else 1
    else:
        p = stats.ttest_1samp(differences, 0).pvalue
    return mean, min(max(centre - half, -1), mean), max(min(centre + half, 1), mean), float(p)

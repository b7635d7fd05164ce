"""How far a measured rate can be trusted."""

import math

_Z = 1.96


def wilson(hits: int, n: int) -> tuple[float, float]:
    """The Wilson 95% interval, which stays inside [0, 1] and is never of zero width."""
    centre = hits + _Z**2 / 2
    half = _Z * math.sqrt(hits * (n - hits) / n + _Z**2 / 4)
    return max((centre - half) / (n + _Z**2), 0), min((centre + half) / (n + _Z**2), 1)

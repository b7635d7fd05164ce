"""How a guard is judged, in calibration and in evaluation. Arrays have a row for each answer."""

import numpy as np

from knowsteer_common.statistics import Figure, share


def guard_rates(fired: np.ndarray, wrong: np.ndarray, units: np.ndarray) -> dict[str, Figure]:
    return {
        "wrong_removed": share(fired[wrong], units[wrong]),
        "right_kept": share(~fired[~wrong], units[~wrong]),
    }


def logprob_baseline(fired: np.ndarray, wrong: np.ndarray, mean_logprobs: np.ndarray) -> np.ndarray:
    """Where the least likely answers would be removed, at the same cost in right answers."""
    floors = np.append(np.sort(mean_logprobs[~wrong]), 0)
    return np.asarray(mean_logprobs < floors[fired[~wrong].sum()])

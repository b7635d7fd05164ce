"""The papers' protocol for judging a classifier: balanced classes, and a threshold for F1."""

import numpy as np


def best_threshold(labels: np.ndarray, scores: np.ndarray) -> float:
    """The one with the best F1, among 100 evenly spaced values. A score above it is a yes."""
    thresholds = np.linspace(scores.min(), scores.max(), 100)
    said = scores > thresholds[:, None]
    return float(thresholds[np.argmax((said & labels).sum(1) / (said.sum(1) + labels.sum()))])


def balanced(labels: np.ndarray, groups: np.ndarray | None = None) -> np.ndarray:
    """Rows, in order, such that each group has as many positives as negatives."""
    groups = np.zeros(len(labels)) if groups is None else groups
    rng, kept = np.random.default_rng(0), []
    for group in np.unique(groups):
        sides = [np.flatnonzero((groups == group) & (labels == side)) for side in (False, True)]
        kept += [row for rows in sides for row in rng.permutation(rows)[: min(map(len, sides))]]
    return np.sort(np.array(kept, int))

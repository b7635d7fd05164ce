"""What the papers' own experiments share: their training, their loss and their judging."""

from collections.abc import Callable
from copy import deepcopy

import numpy as np
import torch
from torch import Tensor, nn


def descend(
    model: nn.Module,
    loss: Callable[[Tensor], Tensor],
    n_rows: int,
    merit: Callable[[], float],
    *,
    lr: float,
    epochs: int,
    batch: int,
) -> float:
    """AdamW on `loss` of some training rows. Leaves `model` at its best, and returns that merit."""
    optimizer = torch.optim.AdamW(model.parameters(), lr, weight_decay=0.01)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs)
    generator = torch.Generator().manual_seed(0)
    best, state = -float("inf"), deepcopy(model.state_dict())
    for _ in range(epochs):
        model.train()
        for rows in torch.randperm(n_rows, generator=generator).split(batch):
            optimizer.zero_grad()
            loss(rows).backward()
            optimizer.step()
        schedule.step()
        model.eval()
        with torch.no_grad():
            if (value := merit()) > best:
                best, state = value, deepcopy(model.state_dict())
    model.load_state_dict(state)
    model.requires_grad_(False)
    return best


def divergence(chances: Tensor, others: Tensor) -> Tensor:
    """The mean KL between chances [positions, some tokens]. All other tokens are one outcome."""
    p, q = (torch.cat([x, 1 - x.sum(1, True)], 1).clamp(min=1e-6) for x in (chances, others))
    return (p * (p / q).log()).sum(1).mean()


def best_threshold(labels: np.ndarray, scores: np.ndarray) -> float:
    """The one with the best F1, among 100 evenly spaced values. A score above it is a yes."""
    thresholds = np.linspace(scores.min(), scores.max(), 100)
    said = scores > thresholds[:, None]
    f1 = (said & labels).sum(1) / (said.sum(1) + labels.sum()).clip(1)
    return float(thresholds[f1.argmax()])


def balanced(labels: np.ndarray, groups: np.ndarray | None = None) -> np.ndarray:
    """Rows, in order, such that each group has as many positives as negatives."""
    groups = np.zeros(len(labels)) if groups is None else groups
    rng, kept = np.random.default_rng(0), []
    for group in np.unique(groups):
        sides = [np.flatnonzero((groups == group) & (labels == side)) for side in (False, True)]
        kept += [row for rows in sides for row in rng.permutation(rows)[: min(map(len, sides))]]
    return np.sort(np.array(kept, int))

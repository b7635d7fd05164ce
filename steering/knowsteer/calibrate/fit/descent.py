"""Gradient descent for the papers' own probes, keeping the epoch that validation likes best."""

from collections.abc import Callable
from copy import deepcopy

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

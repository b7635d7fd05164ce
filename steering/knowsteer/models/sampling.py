"""Choosing the next token."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Sampler:
    """One sequence's settings and random stream, so that its neighbours cannot change its text."""

    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    generator: torch.Generator | None = None

    def __call__(self, logits: Tensor) -> int:
        """`logits` is [vocabulary], on the CPU."""
        if self.temperature < 1e-5:
            return int(logits.argmax())
        chances = (logits / self.temperature).softmax(-1)
        if 0 < self.top_k < len(chances):
            chances = chances * (chances >= chances.topk(self.top_k).values[-1])
        if self.top_p < 1:
            ranked = chances.sort(descending=True).values
            ahead = ranked.cumsum(0) - ranked
            kept = max(int((ahead < self.top_p * ranked.sum()).sum()), 1)
            chances = chances * (chances >= ranked[kept - 1])
        return int(torch.multinomial(chances, 1, generator=self.generator))

"""Choosing the next token."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
import torch
from torch import Tensor


class Adjustment(Protocol):
    """Something that changes one sequence's logits, by what that has written so far."""

    def adjusted(self, logits: Tensor) -> Tensor:
        """A new tensor, since log-probabilities and scores come from the model's own."""

    def note(self, token: int) -> None:
        """This token was chosen."""


@dataclass(frozen=True)
class Penalties:
    """OpenAI's `logit_bias` and two penalties, and vLLM's `repetition_penalty`, in vLLM's order."""

    prompt: Tensor  # Only the repetition penalty counts these tokens.
    bias: Mapping[int, float]
    repetition: float
    frequency: float
    presence: float
    _counts: Counter[int] = field(default_factory=Counter)

    def adjusted(self, logits: Tensor) -> Tensor:
        logits, written = logits.clone(), torch.tensor([*self._counts], dtype=torch.long)
        logits[list(self.bias)] += torch.tensor([*self.bias.values()])
        seen = torch.cat([self.prompt, written])
        own = logits[seen]
        logits[seen] = torch.where(own > 0, own / self.repetition, own * self.repetition)
        logits[written] -= self.frequency * torch.tensor([*self._counts.values()]) + self.presence
        return logits

    def note(self, token: int) -> None:
        self._counts[token] += 1


@dataclass(frozen=True)
class Sampler:
    """One sequence's settings and random stream, so that its neighbours cannot change its text."""

    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    generator: torch.Generator | None = None
    adjustments: Sequence[Adjustment] = ()

    def __call__(self, logits: Tensor) -> int:
        """`logits` is [vocabulary], on the CPU."""
        for adjustment in self.adjustments:
            logits = adjustment.adjusted(logits)
        token = int(logits.numpy().argmax()) if self.temperature < 1e-5 else self._draw(logits)
        for adjustment in self.adjustments:
            adjustment.note(token)
        return token

    def _draw(self, logits: Tensor) -> int:
        chances = (logits / self.temperature).softmax(-1)
        if self.min_p:
            chances = chances * (chances >= self.min_p * chances.max())
        if 0 < self.top_k < len(chances):
            chances = chances * (chances >= chances.topk(self.top_k).values[-1])
        if self.top_p < 1:
            ranked = torch.from_numpy(np.sort(chances.numpy())).flip(0)  # Torch's is far slower.
            ahead = ranked.cumsum(0) - ranked
            kept = max(int((ahead < self.top_p * ranked.sum()).sum()), 1)
            chances = chances * (chances >= ranked[kept - 1])
        return int(torch.multinomial(chances, 1, generator=self.generator))

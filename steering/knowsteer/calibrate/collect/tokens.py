"""A selection of tokens, whose activations stay on disk until a layer is asked for."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch

from knowsteer.calibrate.collect.activations import Activations

MAX_ROWS = 60_000  # A fit draws this many at most, so its memory does not grow with the corpus.


@dataclass(frozen=True)
class Tokens:
    passages: Sequence[Activations]
    indices: np.ndarray  # Rising, among the positions of all the passages laid end to end.

    @classmethod
    def of(cls, passages: Sequence[Activations]) -> Self:
        return cls(passages, np.arange(sum(len(each.entropy) for each in passages)))

    def __getitem__(self, rows: np.ndarray) -> Self:
        return replace(self, indices=self.indices[rows])

    def at_most(self, count: int = MAX_ROWS) -> Self:
        return self[np.sort(np.random.default_rng(0).permutation(len(self.indices))[:count])]

    def pick(self, by_passage: Sequence[Sequence[object] | torch.Tensor]) -> np.ndarray:
        """These tokens' values, given one for each position of each passage."""
        return np.take(np.concatenate([np.asarray(each) for each in by_passage]), self.indices, 0)

    @property
    def owners(self) -> np.ndarray:
        return self.pick([[index] * len(o.entropy) for index, o in enumerate(self.passages)])

    @property
    def positions(self) -> np.ndarray:
        return self.pick([each.passage.positions for each in self.passages])

    @property
    def ids(self) -> np.ndarray:
        return self.pick([o.passage.tokens[o.passage.positions[0] :] for o in self.passages])

    @property
    def splits(self) -> np.ndarray:
        return np.take([each.split for each in self.passages], self.owners)

    @property
    def entropy(self) -> np.ndarray:
        return self.pick([each.entropy for each in self.passages])

    @property
    def reference_entropy(self) -> np.ndarray:
        return self.pick([each.reference.entropy for each in self.passages if each.reference])

    def features(self, layer: int) -> np.ndarray:
        """[tokens, d_model]"""
        starts = np.cumsum([0, *(len(each.entropy) for each in self.passages)])
        groups = np.split(self.indices, self.indices.searchsorted(starts[1:-1]))
        members = zip(self.passages, groups, starts, strict=False)
        return np.concatenate([o.streams[layer].numpy()[rows - at] for o, rows, at in members])

"""A selection of observed tokens, whose activations stay on disk until a layer is asked for."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch

from knowsteer.calibrate.collect.activations import Observed

MAX_ROWS = 60_000  # A fit draws this many at most, so its memory does not grow with the corpus.


@dataclass(frozen=True)
class Tokens:
    observed: Sequence[Observed]
    indices: np.ndarray  # Rising, among the positions of all the passages laid end to end.

    @classmethod
    def of(cls, observed: Sequence[Observed]) -> Self:
        return cls(observed, np.arange(sum(len(each.entropy) for each in observed)))

    def __getitem__(self, rows: np.ndarray) -> Self:
        return replace(self, indices=self.indices[rows])

    def at_most(self, count: int = MAX_ROWS) -> Self:
        return self[np.sort(np.random.default_rng(0).permutation(len(self.indices))[:count])]

    def pick(self, by_passage: Sequence[Sequence[object] | torch.Tensor]) -> np.ndarray:
        """These tokens' values, given one for each position of each passage."""
        return np.take(np.concatenate([np.asarray(each) for each in by_passage]), self.indices, 0)

    @property
    def owners(self) -> np.ndarray:
        return self.pick([[index] * len(o.entropy) for index, o in enumerate(self.observed)])

    @property
    def positions(self) -> np.ndarray:
        return self.pick([each.passage.positions for each in self.observed])

    @property
    def ids(self) -> np.ndarray:
        return self.pick([o.passage.tokens[o.passage.positions[0] :] for o in self.observed])

    @property
    def splits(self) -> np.ndarray:
        return np.take([each.split for each in self.observed], self.owners)

    @property
    def entropy(self) -> np.ndarray:
        return self.pick([each.entropy for each in self.observed])

    def features(self, layer: int) -> np.ndarray:
        """[tokens, d_model]"""
        starts = np.cumsum([0, *(len(each.entropy) for each in self.observed)])
        groups = np.split(self.indices, self.indices.searchsorted(starts[1:-1]))
        members = zip(self.observed, groups, starts, strict=False)
        return np.concatenate([o.streams[layer].numpy()[rows - at] for o, rows, at in members])

"""A selection of tokens, whose activations stay on disk until a layer is asked for."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch

from knowsteer.calibrate.activations import Activations

MAX_ROWS = 60_000  # A fit draws this many at most, so its memory does not grow with the corpus.


@dataclass(frozen=True)
class Tokens:
    snippets: Sequence[Activations]
    indices: np.ndarray  # Rising, among the positions of all the snippets laid end to end.

    @classmethod
    def of(cls, snippets: Sequence[Activations]) -> Self:
        return cls(snippets, np.arange(sum(len(each.snippet.positions) for each in snippets)))

    def __getitem__(self, rows: np.ndarray) -> Self:
        return replace(self, indices=self.indices[rows])

    def at_most(self, count: int = MAX_ROWS) -> Self:
        return self[np.sort(np.random.default_rng(0).permutation(len(self.indices))[:count])]

    def pick(self, by_snippet: Sequence[Sequence[object] | torch.Tensor]) -> np.ndarray:
        """These tokens' values, given one for each position of each snippet."""
        return np.take(np.concatenate([np.asarray(each) for each in by_snippet]), self.indices, 0)

    @property
    def owners(self) -> np.ndarray:
        return self.pick(
            [[index] * len(o.snippet.positions) for index, o in enumerate(self.snippets)]
        )

    @property
    def positions(self) -> np.ndarray:
        return self.pick([each.snippet.positions for each in self.snippets])

    @property
    def ids(self) -> np.ndarray:
        return self.pick([o.snippet.tokens[o.snippet.positions[0] :] for o in self.snippets])

    @property
    def folds(self) -> np.ndarray:
        return np.take([each.fold for each in self.snippets], self.owners)

    @property
    def entropy(self) -> np.ndarray:
        return self.pick([each.entropy for each in self.snippets])

    @property
    def reference_entropy(self) -> np.ndarray:
        return self.pick([each.reference.entropy for each in self.snippets if each.reference])

    def features(self, layer: int) -> np.ndarray:
        """[tokens, d_model]"""
        starts = np.cumsum([0, *(len(each.snippet.positions) for each in self.snippets)])
        groups = np.split(self.indices, self.indices.searchsorted(starts[1:-1]))
        members = zip(self.snippets, groups, starts, strict=False)
        return np.concatenate([o.streams[layer].numpy()[rows - at] for o, rows, at in members])

"""Separation scores: how much more often a latent fires on known entities than on unknown ones."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from knowsteer.calibrate.labels import Labelled
from knowsteer.calibrate.probes import CannotFit
from knowsteer_common.statistics import Figure, estimate

SIGNS = {"known": 1, "unknown": -1}
_PAPER_LIMIT, _PAPER_LATENTS, _LOOSEST = 0.02, 16_384, 0.25
_FEWEST = 5  # Of each label outside the test split, for a type to have a say.


@dataclass(frozen=True)
class Groups:
    """The entities' labels, types and splits."""

    known: np.ndarray
    kinds: np.ndarray
    splits: np.ndarray
    types: list[str]  # Those with enough of both labels.
    entities: Sequence[Labelled] = ()

    @staticmethod
    def of(entities: Sequence[Labelled], types: Sequence[str] = ()) -> "Groups":
        entities = [each for each in entities if each.known is not None]
        known = np.array([each.known for each in entities], bool)
        kinds = np.array([each.entity.type for each in entities])
        splits = np.array([each.split for each in entities])
        types = [*types] or types_with_both(known[splits != "test"], kinds[splits != "test"])
        if not types:
            raise CannotFit(
                f"No entity type has {_FEWEST} known and {_FEWEST} unknown entities outside its "
                "test split. Give more famous and obscure ones, or raise --max-entities."
            )
        return Groups(known, kinds, splits, types, entities)

    def rows(self, kind: str, *, known: bool, test: bool = False) -> np.ndarray:
        """Latents are chosen on the train and validation splits together."""
        in_split = (self.splits == "test") == test
        return np.asarray(in_split & (self.kinds == kind) & (self.known == known))

    def rates(self, fired: np.ndarray) -> np.ndarray:
        """fired [entities, latents] -> [types, 2, latents]: on known and unknown entities."""
        return np.array(
            [
                [fired[self.rows(kind, known=known)].mean(0) for known in (True, False)]
                for kind in self.types
            ]
        )

    def counts(self) -> dict[str, dict[str, int]]:
        """Of the names that latents are chosen on."""
        return {
            kind: {name: int(self.rows(kind, known=sign > 0).sum()) for name, sign in SIGNS.items()}
            for kind in self.types
        }

    def on_test(self, fired: np.ndarray, sign: int, types: Sequence[str] = ()) -> Figure:
        """The lowest score over the types. With several latents [entities, latents], its mean."""
        types = types or self.types
        used = (self.splits == "test") & np.isin(self.kinds, types)
        sides = np.array(
            [[self.rows(kind, known=k, test=True)[used] for k in (True, False)] for kind in types]
        )
        fired = fired.reshape(len(fired), -1)[used]

        def lowest(weights: np.ndarray) -> float:
            rates = (sides * weights) @ fired / (sides @ weights)[..., None]
            return float((sign * (rates[:, 0] - rates[:, 1])).min(0).mean())

        return estimate(lowest, np.flatnonzero(used))


def types_with_both(labels: np.ndarray, kinds: np.ndarray) -> list[str]:
    return [
        str(kind)
        for kind in np.unique(kinds)
        if np.bincount(labels[kinds == kind], minlength=2).min() >= _FEWEST
    ]


def scores(rates: np.ndarray, sign: int) -> np.ndarray:
    """[types, latents]"""
    return np.asarray(sign * (rates[:, 0] - rates[:, 1]))


def background_limit(n_latents: int) -> float:
    """The paper's 2% is for 16,384 latents. Where there are fewer, each must fire more often."""
    return float(np.clip(_PAPER_LIMIT * _PAPER_LATENTS / n_latents, _PAPER_LIMIT, _LOOSEST))


def ranked(rates: np.ndarray, background: np.ndarray, sign: int) -> list[int]:
    """Latents that are quiet on general text, by their lowest score over the types, best first."""
    by_type = scores(rates, sign)
    order = np.lexsort((-by_type.mean(0), -by_type.min(0)))
    return [int(j) for j in order if background[j] < background_limit(len(background))]


def controls(rates: np.ndarray, background: np.ndarray, count: int) -> list[int]:
    """Random latents that separate nothing. A dead one was never trained, so it is no control."""
    alive = (background > 0) | rates.any((0, 1))
    by_type = scores(rates, 1)
    distance = np.abs(by_type.min(0)) + np.abs(by_type.max(0)) + ~alive
    shuffled = np.random.default_rng(0).permutation(len(distance))
    return [int(latent) for latent in shuffled[np.argsort(distance[shuffled], stable=True)][:count]]

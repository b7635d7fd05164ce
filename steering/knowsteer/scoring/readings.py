"""A forward pass's raw readings, and the score rows that are made of them.

Readings are a few arrays, so a worker spends no Python on each request. They become lists only
where the requests are answered.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from knowsteer.scoring.scores import Row, Scorer

# For each run that reads: its index, its first position with a row, and its rows.
StepRows = Iterator[tuple[int, int, list[Row]]]
ENTROPY, SURPRISE = -2, -1  # Columns of the raw readings. Both are of the next token.


class Extras(NamedTuple):
    """What the runs of one kind read from the kept streams, for each of their tokens with a row."""

    kind: int
    columns: np.ndarray | None  # [tokens, columns]
    captured: np.ndarray | None  # Which of the tokens have their streams in the next field.
    streams: np.ndarray | None  # [layers, captured, d_model]


class Readings(NamedTuple):
    starts: np.ndarray  # For each run: its first position with a row,
    counts: np.ndarray  # its number of rows,
    kinds: np.ndarray  # and a number that all runs share which read the same scores.
    raw: np.ndarray  # [rows, terms + 2]: the profile's terms, the entropy and the surprise.
    extras: list[Extras]
    rejected: np.ndarray | None = None  # Each run's last rows, which are of drafts that never were.

    def rows(self, scorer_of: Callable[[int], Scorer | None]) -> StepRows:
        """A run with no scorer is no longer wanted."""
        extras = {each.kind: each for each in self.extras}
        ends, unread = self.counts.cumsum(), np.flatnonzero(self.counts)
        while len(unread):
            same = self.kinds[unread] == (kind := self.kinds[unread[0]])
            own, unread = unread[same], unread[~same]
            if scorer := next(filter(None, map(scorer_of, own.tolist())), None):
                raw = self.raw[last_tokens(ends[own], self.counts[own])]
                yield from self._alike(scorer, own, raw, extras.get(int(kind)))

    def surprises(self) -> Iterator[tuple[int, int, float]]:
        """Of each token that was sampled and read: its run, its position, and its surprise."""
        ends, rows = self.counts.cumsum(), np.flatnonzero(~np.isnan(self.raw[:, SURPRISE]))
        runs = ends.searchsorted(rows, "right")
        if self.rejected is not None:
            stands = rows < (ends - self.rejected)[runs]
            rows, runs = rows[stands], runs[stands]
        positions = rows + (self.starts + self.counts - ends + 1)[runs]
        values = self.raw[rows, SURPRISE]
        return zip(runs.tolist(), positions.tolist(), values.tolist(), strict=True)

    def _alike(
        self, scorer: Scorer, runs: np.ndarray, raw: np.ndarray, extras: Extras | None
    ) -> StepRows:
        starts, counts = self.starts[runs], self.counts[runs]
        firsts = counts.cumsum() - counts
        raw = raw[:, : SURPRISE if scorer.entropy else ENTROPY]
        if extras and extras.columns is not None:
            raw = np.hstack([raw, extras.columns])
        rows = scorer.rows(raw, firsts[starts == 0].tolist())
        if extras and extras.captured is not None and extras.streams is not None:
            for place, index in enumerate(extras.captured.tolist()):
                rows[index].append(extras.streams[:, place].tobytes())
        kept = counts if self.rejected is None else np.maximum(counts - self.rejected[runs], 0)
        own = map(rows.__getitem__, map(slice, firsts.tolist(), (firsts + kept).tolist()))
        return zip(runs.tolist(), starts.tolist(), own, strict=True)


def last_tokens(ends: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """The last `counts` tokens of the runs that end at `ends`."""
    stops = counts.cumsum()
    tokens: np.ndarray = (ends - stops).repeat(counts) + np.arange(stops[-1])
    return tokens

"""Which scores a request wants, and how an engine's raw readings become their values.

The raw columns of a token are the profile's linear terms, then entropy if wanted, then each
probe that a caller has defined, then each SAE reading. Its row has one value for each score.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from knowsteer.artifacts.catalog import Catalog, LinearProbe
from knowsteer.artifacts.profile import EntropyProbe, Latent, LatentProbe, Probe, ReadAt, Readout
from knowsteer.scoring.features import Probed
from knowsteer_common.errors import RequestError, listing

STANDARD = ("known", "unknown", "epistemic")
PER_ENTITY = ("known", "unknown", "keen")
MAX_TOP = 64
_ON_TOKENS = ("token", "previous")
Row = list[Any]  # None is a score that could not be read.
Wanted = tuple[str, ...] | None  # None: the standard scores, or else the profile's own.


class Capture(NamedTuple):
    """The row at each of these positions ends with the stream: [layers, d_model] as float32."""

    layers: tuple[int, ...]
    positions: bytes  # As int64.


class Reading(NamedTuple):
    """What an engine must read for one request."""

    first: int  # The first position whose row is needed.
    wanted: Wanted
    finds: bool = False  # Whether each row ends with the name finder's three values.
    judges: bool = False  # Whether the rows have the entropy, without which no claim is judged.
    probes: tuple[LinearProbe, ...] = ()  # Those of `wanted` that a caller has defined.
    capture: Capture | None = None
    first_entropy: int = 0  # Earlier rows go without it, since it costs a pass through the head.


class _Factor(NamedTuple):
    """sigmoid(scale * the sum of some columns + entropy * its column + bias)"""

    columns: list[int]
    bias: float
    scale: float = 1.0
    entropy: float = 0.0


@dataclass(frozen=True)
class _Score:
    read_at: ReadAt
    columns: list[int]
    factors: list[_Factor] | None = None  # Only a calibrated readout has them.
    top: bool = False


class Scorer:
    """The scores that one request names."""

    def __init__(self, wanted: Wanted, catalog: Catalog, finds: bool, judges: bool = False) -> None:
        readouts, self._terms = catalog.profile.manifest.readouts, catalog.terms
        self.wanted, finder = wanted, catalog.profile.manifest.finder
        # After its scores, a row has log-odds: those of `Probed`, and then the finder's.
        self._odds = []
        if judging := catalog.profile.manifest.judging_probes():
            found = map(judging.get, Probed._fields[:-1])
            self._odds = [self._factor(each) if each else _Factor([], 0.0) for each in found]
            self._odds.append(_Factor([], 0.0, entropy=float(judges)))
        self._n_probed = len(self._odds)
        self._odds += [*map(self._factor, finder.probes())] if finds and finder else []
        if wanted is None:
            own = (name for name, each in readouts.items() if each.read_at in _ON_TOKENS)
            wanted = tuple(name for name in STANDARD if name in readouts) or tuple(own)
        self.names = wanted
        names = [name for name in dict.fromkeys([*wanted, *PER_ENTITY, "risk"]) if name in readouts]
        probes = [probe for name in names for probe in readouts[name].probes]
        self.entropy = judges or "entropy" in wanted or any(map(_takes_entropy, probes))
        self._finds, self._judges = finds, judges
        self.probes = tuple(catalog.probes[name] for name in wanted if name in catalog.probes)
        self._first_latent = len(self._terms) + self.entropy + len(self.probes)
        self.latents: list[tuple[str, int]] = []  # SAE name and latent: one column each.
        self._scores = {name: self._readout(readouts[name]) for name in names}
        for column, probe in enumerate(self.probes, len(self._terms) + self.entropy):
            self._scores[probe.name] = _Score(probe.read_at, [], [_Factor([column], probe.bias)])
        if "entropy" in wanted:
            self._scores["entropy"] = _Score("previous", [len(self._terms)])

        tops = {}
        for index, name in enumerate(wanted):
            param = f"scores[{index}]"
            if name in self._scores:
                continue
            if not (match := re.fullmatch(r"(.+)/(top:)?([0-9]{1,9})", name)):
                raise RequestError(
                    param,
                    f"no readout is named {name!r}. Valid readouts: "
                    f"{listing([*readouts, *catalog.probes, 'entropy'])}, and SAE/INDEX or "
                    f"SAE/top:K for a loaded SAE. To fit readouts: {catalog.how_to_calibrate()}",
                )
            number = int(match[3])
            if match[2]:
                most = min(MAX_TOP, catalog.sae(match[1], None, param).n_latents)
                if not 1 <= number <= most:
                    raise RequestError(param, f"top takes 1 to {most}; got {number}.")
                tops[name] = (match[1], number)
            else:
                catalog.sae(match[1], number, param)
                column = self._column(Latent(sae=match[1], latent=number))
                self._scores[name] = _Score("token", [column])
        width = self._first_latent + len(self.latents)
        for name, (_, k) in tops.items():
            self._scores[name] = _Score("token", list(range(width, width + 2 * k)), top=True)
            width += 2 * k
        self.tops = list(tops.values())  # SAE name and k: k latents, then their k activations.
        self._lay_out(width)
        self._place = {name: place for place, name in enumerate(self._scores)}
        read_at = {name: self._scores[name].read_at for name in wanted}
        self._per_token = [
            (name, self._place[name], at == "previous")
            for name, at in read_at.items()
            if at in _ON_TOKENS
        ]
        on_itself = [name for name, at in read_at.items() if at == "token"]
        self._per_entity = list(dict.fromkeys([*PER_ENTITY, *on_itself]))

    def reading(self, first: int, first_scored: int = 0) -> Reading:
        """The rows from `first` to `first_scored` serve only to find and to score entities."""
        scores = [self._scores[name] for name in self._per_entity if name in self._scores]
        factors = [factor for score in scores for factor in score.factors or ()]
        factors += self._odds[self._n_probed :]
        first_entropy = 0 if any(factor.entropy for factor in factors) else first_scored
        kind = self.wanted, self._finds, self._judges, self.probes
        return Reading(first, *kind, first_entropy=first_entropy)

    def is_empty(self) -> bool:
        return not self._scores

    def _column(self, of: Latent) -> int:
        if (key := (of.sae, of.latent)) not in self.latents:
            self.latents.append(key)
        return self._first_latent + self.latents.index(key)

    def _readout(self, readout: Readout) -> _Score:
        if readout.of:
            return _Score(readout.read_at, [self._column(readout.of)])
        return _Score(readout.read_at, [], [*map(self._factor, readout.probes)])

    def _factor(self, probe: Probe | LatentProbe | EntropyProbe) -> _Factor:
        if isinstance(probe, EntropyProbe):
            return _Factor([], probe.bias, entropy=probe.scale)
        if isinstance(probe, LatentProbe):
            return _Factor([self._column(probe.of)], probe.bias, probe.scale)
        return _Factor([*map(self._terms.index, probe.terms())], probe.bias, 1, probe.entropy or 0)

    def _lay_out(self, width: int) -> None:
        """Make every factor of every value a column of one matrix, since a step has little time."""
        values = [score.factors or [_Factor(score.columns, 0.0)] for score in self._scores.values()]
        sizes = [*map(len, values), *(1 for _ in self._odds)]
        factors = [*chain.from_iterable(values), *self._odds]
        self._weights = np.zeros((width, len(factors)))
        for weights, factor in zip(self._weights.T, factors, strict=True):
            np.add.at(weights, factor.columns, factor.scale)
            if factor.entropy:
                weights[len(self._terms)] = factor.entropy
        self._biases, self._firsts = (
            np.array([f.bias for f in factors]),
            np.cumsum([0, *sizes[:-1]]),
        )
        calibrated = [score.factors is not None for score in self._scores.values()]
        self._calibrated = np.array(calibrated + [False] * len(self._odds))
        self._fitted = np.array(calibrated + [True] * len(self._odds))

    def rows(self, raw: np.ndarray, opening: Sequence[int]) -> list[Row]:
        """A whole step's rows at once. `opening` lists those that are a prompt's first token."""
        if not len(self._biases):
            return [[] for _ in raw]
        finite = np.isfinite(raw)
        sums = np.where(finite, raw, 0) @ self._weights + self._biases
        if not (whole := finite.all()):
            sums[~finite @ (self._weights != 0)], raw = np.nan, np.where(finite, raw, np.nan)
        chances = np.multiply.reduceat(0.5 + 0.5 * np.tanh(sums / 2), self._firsts, axis=1)
        values = np.where(self._calibrated, chances.round(6), sums[:, self._firsts])
        if opening:  # An attention sink, 100 times the usual norm: no probe was fitted on it.
            values[np.ix_(np.array(opening), self._fitted)] = np.nan
        rows: list[Row] = values.tolist()
        for place, score in enumerate(self._scores.values()):
            if score.top:
                for row, pairs in zip(rows, raw[:, score.columns].tolist(), strict=True):
                    row[place] = _strongest(pairs)
        if opening or not whole:
            for index, place in np.argwhere(np.isnan(values)).tolist():
                rows[index][place] = None
        return rows

    def token(self, rows: "Rows", position: int, entry: dict[str, Any]) -> dict[str, Any]:
        """`entry`, with the scores of the token at this position."""
        own, before = rows.get(position), rows.get(position - 1)
        for name, place, previous in self._per_token:
            row = before if previous else own
            entry[name] = row and row[place]
        return entry

    def entity(self, rows: "Rows", position: int) -> dict[str, Any]:
        """The scores of the entity whose last token is at this position."""
        return {name: self.value(name, rows.get(position)) for name in self._per_entity}

    def risk(self, rows: "Rows", n_prompt: int) -> Any:
        return self.value("risk", rows.get(n_prompt - 1))

    def probed(self, rows: "Rows", position: int) -> Probed | None:
        """What the claim probes read at this position. Its entropy is 0 without `judges`."""
        values = (rows.get(position) or [])[len(self._scores) :][: self._n_probed]
        return Probed(*values) if values and None not in values else None

    def name_odds(self, rows: "Rows", position: int) -> list[float]:
        """A token that could not be read says nothing either way."""
        return [value or 0.0 for value in (rows.get(position) or [0, 0, 0])[-3:]]

    def read_at(self, name: str) -> ReadAt:
        return self._scores[name].read_at

    def value(self, name: str, row: Row | None) -> Any:
        return row[self._place[name]] if row and name in self._place else None


scorer_for = lru_cache(256)(Scorer)


def scorers_of(catalog: Catalog) -> Callable[[Reading], Scorer]:
    """A reading carries its caller's probes, so the catalog of the start serves every one."""

    @lru_cache(256)
    def made(wanted: Wanted, finds: bool, judges: bool, probes: tuple[LinearProbe, ...]) -> Scorer:
        own = replace(catalog, probes={probe.name: probe for probe in probes})
        return Scorer(wanted, own, finds, judges)

    return lambda reading: made(reading.wanted, reading.finds, reading.judges, reading.probes)


def _takes_entropy(probe: Probe | LatentProbe | EntropyProbe) -> bool:
    return isinstance(probe, EntropyProbe) or (isinstance(probe, Probe) and bool(probe.entropy))


def _strongest(pairs: list[float]) -> list[dict[str, float]]:
    k = len(pairs) // 2
    found = zip(pairs[:k], pairs[k:], strict=True)
    return [{"latent": int(latent), "activation": value} for latent, value in found if value > 0]


class Rows:
    """One sequence's score rows, from position `first` on."""

    def __init__(self, first: int) -> None:
        self._first = self.end = first
        self._rows: list[Row] = []
        self._closed = False

    def extend(self, start: int, rows: list[Row]) -> None:
        """A preempted request runs some positions again. Their new rows replace the old."""
        if self._closed:  # An engine can run on past a stop string.
            return
        if not self._first <= start <= self.end:
            raise RuntimeError(f"Score rows jumped from position {self.end} to {start}.")
        self._rows[start - self._first : start - self._first + len(rows)] = rows
        self.end = self._first + len(self._rows)

    def close(self, end: int) -> None:
        """Keep only the rows before this position, and take no more."""
        self._closed = True
        del self._rows[end - self._first :]
        self.end = self._first + len(self._rows)

    def get(self, position: int) -> Row | None:
        return self._rows[position - self._first] if self._first <= position < self.end else None

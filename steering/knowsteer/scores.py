"""Which scores a request wants, and how raw score rows become their values.

An engine yields one row for each token that it feeds to the model. The columns are the profile's
linear terms, then entropy if wanted, then each SAE reading.
"""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from knowsteer.catalog import Catalog
from knowsteer.errors import RequestError, listing
from knowsteer.profile import Latent, LatentProbe, ReadAt, Readout

STANDARD = ("known", "unknown", "epistemic")
_PER_ENTITY = ("known", "unknown", "keen")
MAX_TOP = 64


@dataclass(frozen=True)
class Reading:
    """What an engine must read for one request."""

    first: int  # The first position whose row is needed.
    entropy: bool = False
    latents: tuple[tuple[str, int], ...] = ()  # SAE name and latent: one column each.
    tops: tuple[tuple[str, int], ...] = ()  # SAE name and k: k latents, then their k activations.


@dataclass(frozen=True)
class _Factor:
    """sigmoid(scale * the sum of some columns + bias)"""

    columns: list[int]
    bias: float
    scale: float = 1.0


@dataclass(frozen=True)
class _Score:
    read_at: ReadAt
    columns: list[int]
    factors: list[_Factor] | None = None  # Only a calibrated readout has them.
    top: bool = False


class Scorer:
    """The scores that one request names."""

    def __init__(self, wanted: Sequence[str] | None, catalog: Catalog) -> None:
        """`wanted` is None for the standard scores."""
        readouts, self._terms = catalog.profile.manifest.readouts, catalog.profile.terms()
        if wanted is None:
            wanted = [name for name in STANDARD if name in readouts]
        self._entropy = "entropy" in wanted
        self._latents: list[tuple[str, int]] = []
        self._scores = {
            name: self._readout(readouts[name])
            for name in dict.fromkeys([*wanted, *_PER_ENTITY, "risk"])
            if name in readouts
        }
        if self._entropy:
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
                    f"{listing([*readouts, 'entropy'])}, and SAE/INDEX or SAE/top:K for a loaded "
                    f"SAE. To fit readouts: {catalog.how_to_calibrate()}",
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
        width = len(self._terms) + self._entropy + len(self._latents)
        for name, (_, k) in tops.items():
            self._scores[name] = _Score("token", list(range(width, width + 2 * k)), top=True)
            width += 2 * k
        self._tops = tuple(tops.values())
        self._per_token = [n for n in wanted if self._scores[n].read_at in ("token", "previous")]
        on_itself = [n for n in self._per_token if self._scores[n].read_at == "token"]
        self._per_entity = list(dict.fromkeys([*_PER_ENTITY, *on_itself]))

    def _column(self, of: Latent) -> int:
        if (key := (of.sae, of.latent)) not in self._latents:
            self._latents.append(key)
        return len(self._terms) + self._entropy + self._latents.index(key)

    def _readout(self, readout: Readout) -> _Score:
        if readout.of:
            return _Score(readout.read_at, [self._column(readout.of)])
        factors = [
            _Factor([self._column(probe.of)], probe.bias, probe.scale)
            if isinstance(probe, LatentProbe)
            else _Factor([*map(self._terms.index, probe.terms())], probe.bias)
            for probe in readout.probes
        ]
        return _Score(readout.read_at, [c for factor in factors for c in factor.columns], factors)

    def reading(self, first: int) -> Reading:
        return Reading(first, self._entropy, tuple(self._latents), self._tops)

    def token(self, rows: "Rows", position: int) -> dict[str, Any]:
        """The scores of the token at this position."""
        return {
            name: self._value(name, rows, position - (self._scores[name].read_at == "previous"))
            for name in self._per_token
        }

    def entity(self, rows: "Rows", position: int) -> dict[str, Any]:
        """The scores of the entity whose last token is at this position."""
        return {name: self._value(name, rows, position) for name in self._per_entity}

    def risk(self, rows: "Rows", n_prompt: int) -> Any:
        return self._value("risk", rows, n_prompt - 1)

    def _value(self, name: str, rows: "Rows", position: int) -> Any:
        score, row = self._scores.get(name), rows.get(position)
        if score is None or row is None:
            return None
        values = [row[column] for column in score.columns]
        if not all(map(math.isfinite, values)):
            return None
        if score.top:
            k = len(values) // 2
            pairs = zip(values[:k], values[k:], strict=True)
            return [{"latent": int(latent), "activation": v} for latent, v in pairs if v > 0]
        if score.factors is None:
            return values[0] + 0.0  # A silent latent comes as -0.0.
        if position == 0:  # An attention sink, 100 times the usual norm: no probe was fitted on it.
            return None
        logits = (f.scale * sum(row[c] for c in f.columns) + f.bias for f in score.factors)
        return round(math.prod(0.5 + 0.5 * math.tanh(logit / 2) for logit in logits), 6)


class Rows:
    """One sequence's score rows, from position `first` on."""

    def __init__(self, first: int) -> None:
        self._first = first
        self._rows: list[list[float]] = []

    @property
    def end(self) -> int:
        return self._first + len(self._rows)

    def extend(self, start: int, rows: np.ndarray) -> None:
        if start != self.end:
            raise RuntimeError(f"Score rows jumped from position {self.end} to {start}.")
        self._rows += rows.tolist()

    def cut(self, end: int) -> None:
        del self._rows[end - self._first :]

    def get(self, position: int) -> list[float] | None:
        return self._rows[position - self._first] if self._first <= position < self.end else None

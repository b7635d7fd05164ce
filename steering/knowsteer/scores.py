"""Which scores a request wants, and how raw score rows become their values.

An engine yields one row for each token that it feeds to the model. The columns are the profile's
probes before their bias and sigmoid, then entropy if wanted, then each SAE reading.
"""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from knowsteer.catalog import Catalog
from knowsteer.errors import RequestError, listing
from knowsteer.profile import ReadAt

STANDARD = ("known", "unknown", "epistemic")
MAX_TOP = 64


@dataclass(frozen=True)
class Reading:
    """What an engine must read for one request."""

    first: int  # The first position whose row is needed.
    entropy: bool = False
    latents: tuple[tuple[str, int], ...] = ()  # SAE name and latent: one column each.
    tops: tuple[tuple[str, int], ...] = ()  # SAE name and k: k latents, then their k activations.


@dataclass(frozen=True)
class _Score:
    read_at: ReadAt
    columns: list[int]
    biases: list[float] | None = None  # Only a calibrated readout has them.
    top: bool = False


class Scorer:
    """The scores that one request names."""

    def __init__(self, wanted: Sequence[str] | None, catalog: Catalog) -> None:
        """`wanted` is None for the standard scores."""
        readouts, probes = catalog.profile.manifest.readouts, catalog.profile.probes()
        if wanted is None:
            wanted = [name for name in STANDARD if name in readouts]
        self._scores = {
            name: _Score(r.read_at, [*map(probes.index, r.probes)], [p.bias for p in r.probes])
            for name, r in readouts.items()
        }
        self._entropy = "entropy" in wanted
        width = len(probes) + self._entropy
        if self._entropy:
            self._scores["entropy"] = _Score("previous", [width - 1])

        latents, tops = {}, {}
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
                most = min(MAX_TOP, catalog.sae(match[1], 0, param).n_latents)
                if not 1 <= number <= most:
                    raise RequestError(param, f"top takes 1 to {most}; got {number}.")
                tops[name] = (match[1], number)
            else:
                catalog.sae(match[1], number, param)
                latents[name] = (match[1], number)
        for name in latents:
            self._scores[name] = _Score("token", [width])
            width += 1
        for name, (_, k) in tops.items():
            self._scores[name] = _Score("token", list(range(width, width + 2 * k)), top=True)
            width += 2 * k
        self._latents, self._tops = tuple(latents.values()), tuple(tops.values())
        self._per_token = [n for n in wanted if self._scores[n].read_at in ("token", "previous")]
        on_itself = [n for n in self._per_token if self._scores[n].read_at == "token"]
        self._per_entity = list(dict.fromkeys(["known", "unknown", "keen", *on_itself]))

    def reading(self, first: int) -> Reading:
        return Reading(first, self._entropy, self._latents, self._tops)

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
        if score.biases is None:
            return values[0]
        if position == 0:  # An attention sink, 100 times the usual norm: no probe was fitted on it.
            return None
        logits = map(sum, zip(values, score.biases, strict=True))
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

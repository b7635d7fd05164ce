"""What the taps record during a forward pass, and the score rows that are made of it afterwards."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import accumulate, compress, pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from knowsteer.artifacts.catalog import Catalog, LinearProbe
from knowsteer.scoring.scores import Reading, Row, Scorer, scorer_for
from knowsteer.steering.bank import Loaded, to_device

_CHUNK = 256  # Tokens whose whole vocabulary or SAE width is in memory at once.

# The logits of these tokens of the pass. Under tensor parallelism, some ranks have none.
LogitsAt = Callable[[Tensor], Tensor | None]
# For each run that reads: its index, its first position with a row, and its rows.
StepRows = Iterator[tuple[int, int, list[Row]]]
# Runs that read alike: their indices, first positions with a row, counts of rows, and all the rows.
Group = tuple[list[int], list[int], list[int], list[Row]]


class Run(NamedTuple):
    """Consecutive tokens of one request in a step: positions `start` to `start + length`."""

    start: int
    length: int
    plan: Loaded | None = None
    reading: Reading | None = None


class Sampled(NamedTuple):
    """The logits that a step computes anyway, to sample from."""

    counts: np.ndarray  # For each run, how many of its last tokens they cover.
    logits: Tensor | None  # Before any penalty or grammar.


def summary_of(reading: Reading | None) -> tuple[int, int, int]:
    """Its two first positions, and a number that all readings of the same scores share."""
    if reading is None:
        return 2**31 - 1, 0, 0
    kind = hash(reading._replace(first=0, first_entropy=0))
    return reading.first, reading.first_entropy, kind


def by_run(groups: Sequence[Group]) -> StepRows:
    for indices, starts, counts, rows in groups:
        own = (rows[start:end] for start, end in pairwise(accumulate(counts, initial=0)))
        yield from zip(indices, starts, own, strict=True)


@dataclass(frozen=True)
class Sensor:
    """What one layer records."""

    weights: Tensor  # [n_probes, d_model]
    probed: Tensor  # [max_tokens, n_probes]: its own columns of a buffer that all layers share.
    kept: Tensor | None  # [max_tokens, d_model]: the stream itself, if it is read later.

    def record(self, stream: Tensor) -> None:
        stream = stream.detach()  # A notebook may have gradients on.
        self.probed[: len(stream)] = stream @ self.weights.T
        if self.kept is not None:
            self.kept[: len(stream)] = stream


@dataclass(frozen=True)
class _Alike:
    """The runs of a step that read the same scores, and what is on its way to the host for them."""

    runs: np.ndarray
    scorer: Scorer
    owners: np.ndarray  # For each token that has a row: its run,
    tokens: np.ndarray  # its place in the pass,
    positions: np.ndarray  # and its place in its sequence.
    extras: Tensor | None  # [tokens, columns]
    captured: np.ndarray | None  # Which of the tokens have their streams in the next field.
    streams: Tensor | None  # [captured, layers, d_model]

    def group(self, raw: np.ndarray, ends: np.ndarray | None) -> Group:
        """`raw` is the pass's first columns. A run has no rows from its position in `ends` on."""
        raw = raw[self.tokens, : raw.shape[1] - 1 + self.scorer.entropy]
        raw = raw if self.extras is None else np.hstack([raw, self.extras.numpy()])
        rows = self.scorer.rows(raw, np.flatnonzero(self.positions == 0).tolist())
        if self.captured is not None and self.streams is not None:
            for index, stream in zip(self.captured.tolist(), self.streams.numpy(), strict=True):
                rows[index].append(stream.tobytes())
        owners = self.owners
        if ends is not None:
            stands = self.positions < ends[owners]
            rows, owners = list(compress(rows, stands)), owners[stands]
        starts = self.positions[self.owners.searchsorted(self.runs)]
        counts = np.bincount(owners, minlength=self.runs[-1] + 1)[self.runs]
        return self.runs.tolist(), starts.tolist(), counts.tolist(), rows


class Sensors:
    def __init__(
        self, catalog: Catalog | None, max_tokens: int, device: torch.device, *, keep_all: bool
    ) -> None:
        """With `keep_all`, each layer keeps its stream, for captures and for probes yet unknown."""
        self._device, self._on_gpu = device, device.type == "cuda"
        self.by_layer: dict[int, Sensor] = {}
        if catalog is None:
            return
        self._with_probes = lru_cache(256)(partial(_with_probes, catalog))
        self._weights_of = lru_cache(256)(lambda probe: to_device(probe.vector(), device))
        self._saes = {name: sae.encoder_on(device) for name, sae in catalog.saes.items()}
        d_model, layers = catalog.shape.d_model, [term.layer for term in catalog.terms]
        vectors = np.array([catalog.profile.tensors[t.weight] for t in catalog.terms], np.float32)
        weights = to_device(vectors.reshape(len(layers), d_model), device)
        self._probed = weights.new_zeros(max_tokens, len(layers))
        kept = range(catalog.shape.n_layers) if keep_all else {s.layer for s in self._saes.values()}
        self._streams = {layer: weights.new_zeros(max_tokens, d_model) for layer in kept}
        for layer in {*layers, *self._streams}:
            own = slice(*np.searchsorted(layers, [layer, layer + 1]))
            sensor = Sensor(weights[own], self._probed[:, own], self._streams.get(layer))
            self.by_layer[layer] = sensor

    def read(
        self, runs: Sequence[Run], logits_at: LogitsAt, sampled: Sampled | None = None
    ) -> Callable[[], StepRows] | None:
        """Start the last pass's rows on their way to the host. The result waits for them."""
        if not any(run.reading for run in runs):
            return None
        columns = np.array([(at, n, *summary_of(reading)) for at, n, _, reading in runs]).T
        groups = self.start(tuple(columns), lambda index: runs[index].reading, logits_at, sampled)
        return lambda: by_run(groups(None))

    def start(
        self,
        runs: Sequence[np.ndarray],
        reading_of: Callable[[int], Any],
        logits_at: LogitsAt,
        sampled: Sampled | None,
    ) -> Callable[[np.ndarray | None], list[Group]]:
        """`read`, with no Python for each run. Those that read alike are read together.

        `runs` is five arrays [runs]: their starts, their lengths, and `summary_of` their readings.
        The result takes how many of each run's last tokens were drafts that have been rejected.
        """
        starts, lengths, firsts, first_entropies, kinds = runs
        ends = lengths.cumsum()
        counts = lengths - np.maximum(firsts - starts, 0)
        needs_entropy = np.zeros(ends[-1], bool)
        pending, unread = [], np.flatnonzero(counts > 0)
        while len(unread):
            same = kinds[unread] == kinds[unread[0]]
            own, unread = unread[same], unread[~same]
            owners, tokens = own.repeat(counts[own]), _last_tokens(ends[own], counts[own])
            positions = tokens + (starts + lengths - ends)[owners]
            alike = self._alike(reading_of(own[0]), own, owners, tokens, positions)
            if alike.captured is not None:
                needs_entropy[tokens[alike.captured]] = alike.scorer.entropy
            elif alike.scorer.entropy:
                needs_entropy[tokens] = positions >= first_entropies[owners]
            pending.append(alike)
        probed = self._probed[: ends[-1]].to("cpu", non_blocking=self._on_gpu, copy=True)
        entropies = [
            (tokens, self._to_host(nats))
            for tokens, nats in self._entropies(needs_entropy, ends, logits_at, sampled)
        ]
        copied = torch.cuda.current_stream().record_event() if self._on_gpu else None

        def collect(rejected: np.ndarray | None) -> list[Group]:
            if copied:
                copied.synchronize()
            raw = np.full((len(probed), probed.shape[1] + 1), np.nan, np.float32)
            raw[:, :-1] = probed.numpy()
            for tokens, nats in entropies:
                raw[tokens, -1] = nats.numpy()
            last = None if rejected is None else starts + lengths - rejected
            return [alike.group(raw, last) for alike in pending]

        return collect

    def _alike(self, reading: Reading, runs: np.ndarray, *places: np.ndarray) -> _Alike:
        owners, tokens, positions = places
        catalog = self._with_probes(reading.probes)
        scorer = scorer_for(reading.wanted, catalog, reading.finds, reading.judges)
        extras = captured = streams = None
        if scorer.probes or scorer.latents or scorer.tops:
            extras = self._to_host(self._extras(scorer, tokens))
        if capture := reading.capture:
            wanted = np.frombuffer(capture.positions, np.int64)
            captured = np.flatnonzero(np.isin(positions, wanted))
            at = to_device(tokens[captured], self._device)
            layers = [self._streams[layer][at] for layer in capture.layers]
            streams = self._to_host(torch.stack(layers, dim=1))
        return _Alike(runs, scorer, owners, tokens, positions, extras, captured, streams)

    def _to_host(self, tensor: Tensor) -> Tensor:
        return tensor.to("cpu", non_blocking=self._on_gpu)

    def _entropies(
        self, needed: np.ndarray, ends: np.ndarray, logits_at: LogitsAt, sampled: Sampled | None
    ) -> Iterator[tuple[np.ndarray, Tensor]]:
        """Tokens and their entropies. Only those that the sampler skips go through the head."""
        if sampled and needed.any():
            tokens = _last_tokens(ends, sampled.counts)
            rows = np.flatnonzero(needed[tokens])
            needed[tokens] = False
            if (logits := sampled.logits) is not None and len(rows):
                assert len(logits) == len(tokens), "the sampler's logits are of other tokens"
                if len(rows) < len(tokens):
                    logits = logits[to_device(rows, logits.device)]
                yield tokens[rows], torch.cat([*map(entropy, logits.split(_CHUNK))])
        tokens = np.flatnonzero(needed)
        for start in range(0, len(tokens), _CHUNK):
            chunk = tokens[start : start + _CHUNK]
            if (logits := logits_at(to_device(chunk, self._device))) is not None:
                yield chunk, entropy(logits.detach())

    def _extras(self, scorer: Scorer, tokens: np.ndarray) -> Tensor:
        """The columns that are read from the kept streams, after the forward pass."""
        chunks = []
        for chunk in to_device(tokens, self._device).split(_CHUNK):
            columns = [
                self._streams[probe.layer][chunk] @ self._weights_of(probe)[:, None]
                for probe in scorer.probes
            ]
            names = {name for name, _ in (*scorer.latents, *scorer.tops)}
            streams = {name: self._streams[self._saes[name].layer][chunk] for name in names}
            for name, latent in scorer.latents:
                columns.append(self._saes[name].encode(streams[name], [latent]))
            for name, k in scorer.tops:
                activations, latents = self._saes[name].encode(streams[name]).topk(k)
                columns += [latents.float(), activations]
            chunks.append(torch.cat(columns, dim=1))
        return torch.cat(chunks)


def _with_probes(catalog: Catalog, probes: tuple[LinearProbe, ...]) -> Catalog:
    return replace(catalog, probes={probe.name: probe for probe in probes}) if probes else catalog


def _last_tokens(ends: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """The last `counts` tokens of the runs that end at `ends`."""
    stops = counts.cumsum()
    tokens: np.ndarray = (ends - stops).repeat(counts) + np.arange(stops[-1])
    return tokens


def entropy(logits: Tensor) -> Tensor:
    """[tokens, vocabulary] -> [tokens], in nats."""
    if logits.is_cuda:  # It moves the least memory. On a CPU, its logarithm is slow.
        nats: Tensor = torch.special.entr(logits.softmax(-1, dtype=torch.float32)).sum(-1)
        return nats
    logits = logits.float().clamp(min=-1e30)  # A banned token's 0 * -inf would be NaN.
    return -(logits.softmax(-1) * logits.log_softmax(-1)).sum(-1)

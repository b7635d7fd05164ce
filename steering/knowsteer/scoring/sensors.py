"""What the taps record during a forward pass, and how that gets to the host afterwards."""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from knowsteer.artifacts.catalog import Catalog
from knowsteer.scoring.readings import ENTROPY, SURPRISE, Extras, Readings, StepRows, last_tokens
from knowsteer.scoring.scores import Capture, Reading, Scorer, scorers_of
from knowsteer.steering.bank import Loaded, to_device

# vLLM sizes its cache to leave little of a card free, and knows nothing of these readings. So only
# so many tokens at once have their stream or their SAE's width in new memory, or pass the head.
_CHUNK, _HEAD_CHUNK = 256, 64
_NEVER = 2**31 - 1
_RAREST = 1e-37  # A grammar can force a token whose chance float32 cannot hold.

# The logits of these tokens of the pass. Under tensor parallelism, some ranks have none.
LogitsAt = Callable[[Tensor], Tensor | None]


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
    hidden: bool = False  # The sampler keeps its logits to itself, so the head must give them.


class Summary(NamedTuple):
    """A reading as numbers, which a step takes in arrays."""

    first: int = _NEVER
    first_entropy: int = _NEVER
    kind: int = 0  # All readings of the same scores share it.
    has_extras: int = 0
    judges: int = 0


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


class Pending:
    """A pass's readings, on their way to the host."""

    def __init__(self, readings: Readings, ends: np.ndarray, device: torch.device) -> None:
        """`readings` still has a raw row for each token of the pass."""
        self._readings, self._ends, self._device = readings, ends, device
        self._late: list[tuple[np.ndarray, int, np.ndarray]] = []  # Tokens, a column, and values.
        self._copied: Any = None
        # If surprises are wanted: the tokens that are sampled from, where their choices will lie
        # among the sampler's, and their distributions [tokens, vocabulary].
        self.awaited: tuple[np.ndarray, np.ndarray, np.ndarray, Tensor] | None = None

    def add(self, tokens: np.ndarray, column: int, values: Tensor) -> None:
        self._late.append((tokens, column, _to_host(values)))

    def mark(self) -> None:
        """All that is to be collected has been asked of the device."""
        if self._device.type == "cuda":
            self._copied = torch.cuda.current_stream().record_event()

    def note_chosen(self, chosen: Tensor) -> None:
        """`chosen` is [runs, most drafts + 1]. After a rejected draft, it can hold any number."""
        if self.awaited:
            (tokens, runs, drafts, chances), self.awaited = self.awaited, None
            at = to_device(runs * chosen.shape[1] + drafts, self._device)
            ids = chosen.take(at).long().clamp_(0, chances.shape[1] - 1)
            self.add(
                tokens, SURPRISE, -chances.gather(1, ids[:, None])[:, 0].clamp_(_RAREST).log_()
            )
            self.mark()

    def collect(self) -> Readings:
        if self._copied:
            self._copied.synchronize()
        raw, counts = self._readings.raw, self._readings.counts
        for tokens, column, values in self._late:
            raw[tokens, column] = values
        if counts.sum() < len(raw):
            return self._readings._replace(raw=raw[last_tokens(self._ends, counts)])
        return self._readings


class Sensors:
    def __init__(
        self, catalog: Catalog | None, max_tokens: int, device: torch.device, *, keep_all: bool
    ) -> None:
        """With `keep_all`, each layer keeps its stream, for captures and for probes yet unknown."""
        self._device, self._on_gpu = device, device.type == "cuda"
        self.by_layer: dict[int, Sensor] = {}
        if catalog is None:
            return
        self.scorer_of = scorers_of(catalog)
        self._weights_of = lru_cache(256)(lambda probe: to_device(probe.vector(), device))
        self._saes = {name: sae.encoder_on(device) for name, sae in catalog.saes.items()}
        d_model, layers = catalog.shape.d_model, [term.layer for term in catalog.terms]
        self._term_layers = layers
        vectors = np.array([catalog.profile.tensors[t.weight] for t in catalog.terms], np.float32)
        weights = to_device(vectors.reshape(len(layers), d_model), device)
        self._probed = weights.new_zeros(max_tokens, len(layers) + 2)
        self._probed[:, ENTROPY:] = torch.nan  # These two columns are filled on the host.
        kept = range(catalog.shape.n_layers) if keep_all else {s.layer for s in self._saes.values()}
        self._streams = {layer: weights.new_zeros(max_tokens, d_model) for layer in kept}
        for layer in {*layers, *self._streams}:
            own = slice(*np.searchsorted(layers, [layer, layer + 1]))
            sensor = Sensor(weights[own], self._probed[:, own], self._streams.get(layer))
            self.by_layer[layer] = sensor

    def summary_of(self, reading: Reading | None) -> Summary:
        if reading is None:
            return Summary()
        scorer, capture = self.scorer_of(reading), reading.capture
        everywhere = scorer.entropy and not capture
        return Summary(
            reading.first,
            max(reading.first, reading.first_entropy) if everywhere else _NEVER,
            hash(reading._replace(first=0, first_entropy=0)),
            bool(scorer.probes or scorer.latents or scorer.tops or capture),
            reading.judges,
        )

    def recorded_below(
        self, layer: int, n_tokens: int, readings: Iterable[Reading]
    ) -> dict[str, Tensor]:
        """Views of all that these readings take from the layers under this one."""
        kept = set[int]()
        for reading in readings:
            scorer = self.scorer_of(reading)
            kept.update(probe.layer for probe in scorer.probes)
            kept.update(self._saes[name].layer for name, _ in (*scorer.latents, *scorer.tops))
            kept.update(reading.capture.layers if reading.capture else ())
        views = {str(each): self._streams[each][:n_tokens] for each in sorted(kept) if each < layer}
        if n_terms := bisect_left(self._term_layers, layer):
            views["terms"] = self._probed[:n_tokens, :n_terms]
        return views

    def read(
        self, runs: Sequence[Run], logits_at: LogitsAt, sampled: Sampled | None = None
    ) -> Callable[[], StepRows] | None:
        """Start the last pass's rows on their way to the host. The result waits for them."""
        readings: list[Any] = [run.reading for run in runs]
        if not any(readings):
            return None
        columns = np.array([(at, n, *self.summary_of(reading)) for at, n, _, reading in runs]).T
        pending = self.start(tuple(columns), readings.__getitem__, logits_at, sampled)
        return lambda: pending.collect().rows(lambda index: self.scorer_of(readings[index]))

    def start(
        self,
        runs: Sequence[np.ndarray],
        reading_of: Callable[[int], Any],
        logits_at: LogitsAt,
        sampled: Sampled | None,
    ) -> Pending:
        """`read`, with no Python for each run.

        `runs` is arrays [runs]: their starts, their lengths, and each field of their `Summary`.
        """
        starts, lengths, firsts, first_entropies, kinds, has_extras, judges = runs
        ends, stops = lengths.cumsum(), starts + lengths
        starts = np.minimum(np.maximum(starts, firsts), stops)
        counts, n_tokens = stops - starts, int(ends[-1])
        needs_entropy = (stops - first_entropies - ends).repeat(lengths) >= -np.arange(n_tokens)

        extras, unread = [], np.flatnonzero(has_extras * counts)
        while len(unread):
            same = kinds[unread] == (kind := kinds[unread[0]])
            own, unread = unread[same], unread[~same]
            tokens, reading = last_tokens(ends[own], counts[own]), reading_of(own[0])
            scorer, captured, streams = self.scorer_of(reading), None, None
            if capture := reading.capture:
                positions = tokens + (stops - ends)[own].repeat(counts[own])
                wanted = np.frombuffer(capture.positions, np.int64)
                captured = np.flatnonzero(np.isin(positions, wanted))
                needs_entropy[tokens[captured]] = scorer.entropy
                streams = self._captured(capture, tokens[captured])
            extras.append(Extras(int(kind), self._extras(scorer, tokens), captured, streams))

        raw = self._probed[:n_tokens].to("cpu", non_blocking=self._on_gpu, copy=True).numpy()
        pending = Pending(Readings(starts, counts, kinds, raw, extras), ends, self._device)
        if sampled and needs_entropy.any():
            self._read_sampled(pending, needs_entropy, ends, sampled, logits_at, judges.any())
        tokens = np.flatnonzero(needs_entropy)
        for start in range(0, len(tokens), _HEAD_CHUNK):
            chunk = tokens[start : start + _HEAD_CHUNK]
            if (logits := logits_at(to_device(chunk, self._device))) is not None:
                pending.add(chunk, ENTROPY, entropy(logits.detach()))
        pending.mark()
        return pending

    def _read_sampled(
        self,
        pending: Pending,
        needed: np.ndarray,
        ends: np.ndarray,
        sampled: Sampled,
        logits_at: LogitsAt,
        judges: np.bool,
    ) -> None:
        """The tokens that the sampler has logits of leave `needed`, and skip the head."""
        counts, logits = sampled.counts, sampled.logits
        every = last_tokens(ends, counts)
        tokens = every[rows := np.flatnonzero(needed[every])]
        needed[every] = False
        if sampled.hidden and len(rows):
            logits = logits_at(to_device(tokens, self._device))
        elif logits is not None and len(rows) < len(every):
            logits = logits[to_device(rows, logits.device)]
        if logits is None or not len(rows):
            return
        assert len(logits) == len(rows), "the sampler's logits are of other tokens"
        chances = chances_of(logits)
        pending.add(tokens, ENTROPY, entropy(logits, chances))
        if judges:
            runs = ends.searchsorted(tokens, "right")
            pending.awaited = tokens, runs, tokens - (ends - counts)[runs], chances

    def _captured(self, capture: Capture, tokens: np.ndarray) -> np.ndarray:
        """[layers, tokens, d_model], which is whole once the device's queue has come this far."""
        streams = [self._streams[layer] for layer in capture.layers]
        size = len(streams), len(tokens), streams[0].shape[1]
        host = torch.empty(size, dtype=torch.float32, device="cpu", pin_memory=self._on_gpu)
        chunks = to_device(tokens, self._device).split(_CHUNK)
        for stream, own in zip(streams, host, strict=True):
            for chunk, place in zip(chunks, own.split(_CHUNK), strict=True):
                place.copy_(stream[chunk], non_blocking=self._on_gpu)
        return host.numpy()

    def _extras(self, scorer: Scorer, tokens: np.ndarray) -> np.ndarray | None:
        """The columns that are read from the kept streams, after the forward pass."""
        if not (scorer.probes or scorer.latents or scorer.tops):
            return None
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
        return _to_host(torch.cat(chunks))


def _to_host(values: Tensor) -> np.ndarray:
    """It is whole once the device's queue has come this far."""
    return values.to("cpu", non_blocking=values.is_cuda).numpy()


def chances_of(logits: Tensor) -> Tensor:
    return logits.softmax(-1, dtype=torch.float32)


def entropy(logits: Tensor, chances: Tensor | None = None) -> Tensor:
    """[tokens, vocabulary] -> [tokens], or [vocabulary] -> [], in nats."""
    if logits.dim() == 1:
        return entropy(logits[None])[0]
    chances = chances_of(logits) if chances is None else chances
    if logits.is_cuda:  # It moves the least memory.
        return torch.cat([torch.special.entr(each).sum(-1) for each in chances.split(_CHUNK)])
    # A CPU's logarithm is slow, so only the likeliest token's is taken. The sum skips a banned
    # token's 0 * -inf, and a few rows at a time stay in the processor's cache.
    n_rows = max(2**17 // logits.shape[1], 1)
    parts = logits.split(n_rows), logits.amax(-1, True).float().split(n_rows), chances.split(n_rows)
    gaps = [(top - own).mul_(each).nansum(-1) for own, top, each in zip(*parts, strict=True)]
    return torch.cat(gaps) - chances.amax(-1).log()

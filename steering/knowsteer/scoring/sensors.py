"""What the taps record during a forward pass, and how that gets to the host afterwards."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from knowsteer.artifacts.catalog import Catalog
from knowsteer.scoring.readings import Extras, Readings, StepRows, last_tokens
from knowsteer.scoring.scores import Capture, Reading, Scorer, scorers_of
from knowsteer.steering.bank import Loaded, to_device

# vLLM sizes its cache to leave little of a card free, and knows nothing of these readings. So only
# so many tokens at once have their stream or their SAE's width in new memory, or pass the head.
_CHUNK, _HEAD_CHUNK = 256, 64
_NEVER = 2**31 - 1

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


class Summary(NamedTuple):
    """A reading as numbers, which a step takes in arrays."""

    first: int = _NEVER
    first_entropy: int = _NEVER
    kind: int = 0  # All readings of the same scores share it.
    has_extras: int = 0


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
        vectors = np.array([catalog.profile.tensors[t.weight] for t in catalog.terms], np.float32)
        weights = to_device(vectors.reshape(len(layers), d_model), device)
        self._probed = weights.new_zeros(max_tokens, len(layers) + 1)
        self._probed[:, -1] = torch.nan  # On the host, the entropies go here.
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
        )

    def read(
        self, runs: Sequence[Run], logits_at: LogitsAt, sampled: Sampled | None = None
    ) -> Callable[[], StepRows] | None:
        """Start the last pass's rows on their way to the host. The result waits for them."""
        readings: list[Any] = [run.reading for run in runs]
        if not any(readings):
            return None
        columns = np.array([(at, n, *self.summary_of(reading)) for at, n, _, reading in runs]).T
        collect = self.start(tuple(columns), readings.__getitem__, logits_at, sampled)
        return lambda: collect().rows(lambda index: self.scorer_of(readings[index]))

    def start(
        self,
        runs: Sequence[np.ndarray],
        reading_of: Callable[[int], Any],
        logits_at: LogitsAt,
        sampled: Sampled | None,
    ) -> Callable[[], Readings]:
        """`read`, with no Python for each run.

        `runs` is six arrays [runs]: their starts, their lengths, and each field of their `Summary`.
        """
        starts, lengths, firsts, first_entropies, kinds, has_extras = runs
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
        entropies = [
            (tokens, nats.to("cpu", non_blocking=self._on_gpu).numpy())
            for tokens, nats in self._entropies(needs_entropy, ends, logits_at, sampled)
        ]
        copied = torch.cuda.current_stream().record_event() if self._on_gpu else None

        def collect() -> Readings:
            if copied:
                copied.synchronize()
            for tokens, nats in entropies:
                raw[tokens, -1] = nats
            own = raw if counts.sum() == n_tokens else raw[last_tokens(ends, counts)]
            return Readings(starts, counts, kinds, own, extras)

        return collect

    def _entropies(
        self, needed: np.ndarray, ends: np.ndarray, logits_at: LogitsAt, sampled: Sampled | None
    ) -> Iterator[tuple[np.ndarray, Tensor]]:
        """Tokens and their entropies. Only those that the sampler skips go through the head."""
        if sampled and needed.any():
            tokens = last_tokens(ends, sampled.counts)
            rows = np.flatnonzero(needed[tokens])
            needed[tokens] = False
            if (logits := sampled.logits) is not None and len(rows):
                assert len(logits) == len(tokens), "the sampler's logits are of other tokens"
                if len(rows) < len(tokens):
                    logits = logits[to_device(rows, logits.device)]
                yield tokens[rows], entropy(logits)
        tokens = np.flatnonzero(needed)
        for start in range(0, len(tokens), _HEAD_CHUNK):
            chunk = tokens[start : start + _HEAD_CHUNK]
            if (logits := logits_at(to_device(chunk, self._device))) is not None:
                yield chunk, entropy(logits.detach())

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
        return torch.cat(chunks).to("cpu", non_blocking=self._on_gpu).numpy()


def entropy(logits: Tensor) -> Tensor:
    """[tokens, vocabulary] -> [tokens], in nats."""
    if len(logits) > _CHUNK:
        return torch.cat([*map(entropy, logits.split(_CHUNK))])
    if logits.is_cuda:  # It moves the least memory. On a CPU, its logarithm is slow.
        nats: Tensor = torch.special.entr(logits.softmax(-1, dtype=torch.float32)).sum(-1)
        return nats
    # A banned token's 0 * -inf would be NaN, and the exponential of less than this is slow.
    logs = logits.log_softmax(-1, dtype=torch.float32).clamp_(min=-80)
    return -logs.exp().mul_(logs).sum(-1)

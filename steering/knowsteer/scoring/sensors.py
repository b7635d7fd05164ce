"""What the taps record during a forward pass, and the score rows that are made of it afterwards."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from knowsteer.artifacts.catalog import Catalog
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


def first_and_kind(reading: Reading | None) -> tuple[int, int]:
    """The first position to read, and a number that the readings of the same scores share."""
    return (reading.first, hash(reading[1:])) if reading else (2**31 - 1, 0)


def by_run(groups: Sequence[Group]) -> StepRows:
    for indices, starts, counts, rows in groups:
        own = (rows[start:end] for start, end in pairwise(accumulate(counts, initial=0)))
        yield from zip(indices, starts, own, strict=True)


@dataclass(frozen=True)
class Sensor:
    """What one layer records."""

    weights: Tensor  # [n_probes, d_model]
    probed: Tensor  # [max_tokens, n_probes]: its own columns of a buffer that all layers share.
    kept: Tensor | None  # [max_tokens, d_model]: the stream itself, if an SAE reads it.

    def record(self, stream: Tensor) -> None:
        stream = stream.detach()  # A notebook may have gradients on.
        self.probed[: len(stream)] = stream @ self.weights.T
        if self.kept is not None:
            self.kept[: len(stream)] = stream


class Sensors:
    def __init__(self, catalog: Catalog | None, max_tokens: int, device: torch.device) -> None:
        self._device = device
        self.by_layer: dict[int, Sensor] = {}
        if catalog is None:
            return
        self._catalog = catalog
        self._saes = {name: sae.encoder_on(device) for name, sae in catalog.saes.items()}
        d_model, layers = catalog.shape.d_model, [term.layer for term in catalog.terms]
        vectors = np.array([catalog.profile.tensors[t.weight] for t in catalog.terms], np.float32)
        weights = to_device(vectors.reshape(len(layers), d_model), device)
        self._probed = weights.new_zeros(max_tokens, len(layers))
        self._streams = {
            layer: weights.new_zeros(max_tokens, d_model)
            for layer in {sae.layer for sae in self._saes.values()}
        }
        for layer in {*layers, *self._streams}:
            own = slice(*np.searchsorted(layers, [layer, layer + 1]))
            sensor = Sensor(weights[own], self._probed[:, own], self._streams.get(layer))
            self.by_layer[layer] = sensor

    def read(self, runs: Sequence[Run], logits_at: LogitsAt) -> Callable[[], StepRows] | None:
        """Start the last pass's rows on their way to the host. The result waits for them."""
        if not any(run.reading for run in runs):
            return None
        columns = np.array([(at, n, *first_and_kind(reading)) for at, n, _, reading in runs]).T
        groups = self.start(tuple(columns), lambda index: runs[index].reading, logits_at)
        return lambda: by_run(groups())

    def start(
        self, runs: Sequence[np.ndarray], reading_of: Callable[[int], Any], logits_at: LogitsAt
    ) -> Callable[[], list[Group]]:
        """`read`, with no Python for each run. Those that read alike are read together.

        `runs` is four arrays [runs]: their starts, their lengths, and `first_and_kind`.
        """
        (starts, lengths, firsts, kinds), on_gpu = runs, self._device.type == "cuda"
        ends, skipped = lengths.cumsum(), np.maximum(firsts - starts, 0)
        starts, counts = starts + skipped, lengths - skipped
        probed = self._probed[: ends[-1]].to("cpu", non_blocking=on_gpu, copy=True)
        pending, unread = [], np.flatnonzero(counts > 0)
        while len(unread):
            alike = kinds[unread] == kinds[unread[0]]
            own, unread = unread[alike], unread[~alike]
            _, wanted, *kind = reading_of(own[0])
            scorer, sizes = scorer_for(wanted, self._catalog, *kind), counts[own]
            stops = sizes.cumsum()
            tokens = (ends[own] - stops).repeat(sizes) + np.arange(stops[-1])
            extras = None
            if scorer.entropy or scorer.latents or scorer.tops:
                extras = self._extras(scorer, tokens, logits_at).to("cpu", non_blocking=on_gpu)
            pending.append((own, scorer, tokens, extras, (stops - sizes)[starts[own] == 0]))
        copied = torch.cuda.current_stream().record_event() if on_gpu else None

        def collect() -> list[Group]:
            if copied:
                copied.synchronize()
            groups = []
            for own, scorer, tokens, extras, opening in pending:
                raw = probed.numpy()[tokens]
                raw = raw if extras is None else np.hstack([raw, extras.numpy()])
                rows = scorer.rows(raw, opening.tolist())
                groups.append((own.tolist(), starts[own].tolist(), counts[own].tolist(), rows))
            return groups

        return collect

    def _extras(self, scorer: Scorer, tokens: np.ndarray, logits_at: LogitsAt) -> Tensor:
        """The columns that cost too much to compute for every token inside the forward pass."""
        chunks = []
        for chunk in to_device(tokens, self._device).split(_CHUNK):
            columns = []
            if scorer.entropy:
                logits = logits_at(chunk)
                logits = self._probed.new_zeros(len(chunk), 1) if logits is None else logits
                columns.append(entropy(logits)[:, None])
            names = {name for name, _ in (*scorer.latents, *scorer.tops)}
            streams = {name: self._streams[self._saes[name].layer][chunk] for name in names}
            for name, latent in scorer.latents:
                columns.append(self._saes[name].encode(streams[name], [latent]))
            for name, k in scorer.tops:
                activations, latents = self._saes[name].encode(streams[name]).topk(k)
                columns += [latents.float(), activations]
            chunks.append(torch.cat(columns, dim=1))
        return torch.cat(chunks)


def entropy(logits: Tensor) -> Tensor:
    """[tokens, vocabulary] -> [tokens], in nats."""
    logits = logits.float().clamp(min=-1e30)  # A banned token's 0 * -inf would be NaN.
    return -(logits.softmax(-1) * logits.log_softmax(-1)).sum(-1)

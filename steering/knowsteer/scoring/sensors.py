"""What the taps record during a forward pass, and the score rows that are made of it afterwards."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from knowsteer.artifacts.catalog import Catalog
from knowsteer.scoring.scores import Reading, Row, Scorer, Wanted, scorer_for
from knowsteer.steering.bank import Loaded, to_device

_CHUNK = 256  # Tokens whose whole vocabulary or SAE width is in memory at once.

# The logits of these tokens of the pass. Under tensor parallelism, some ranks have none.
LogitsAt = Callable[[Tensor], Tensor | None]
# For each run that reads: its index, its first position with a row, and its rows.
StepRows = Iterator[tuple[int, int, list[Row]]]


class Run(NamedTuple):
    """Consecutive tokens of one request in a step: positions `start` to `start + length`."""

    start: int
    length: int
    plan: Loaded | None = None
    reading: Reading | None = None


@dataclass(frozen=True)
class Sensor:
    """What one layer records."""

    weights: Tensor  # [n_probes, d_model]
    probed: Tensor  # [max_tokens, n_probes]: its own columns of a buffer that all layers share.
    kept: Tensor | None  # [max_tokens, d_model]: the stream itself, if an SAE reads it.

    def record(self, stream: Tensor) -> None:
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
        # Requests that read alike are read together: for each, their tokens and their places.
        groups: defaultdict[tuple[Wanted, bool], tuple[list[int], list[tuple[int, int, slice]]]]
        groups, at = defaultdict(lambda: ([], [])), 0
        for index, (start, length, _, reading) in enumerate(runs):
            at += length
            if reading and (count := min(length, start + length - reading.first)) > 0:
                tokens, places = groups[reading[1:]]
                places.append(
                    (index, start + length - count, slice(len(tokens), len(tokens) + count))
                )
                tokens += range(at - count, at)
        if not groups:
            return None

        on_gpu = self._device.type == "cuda"
        probed = self._probed[:at].to("cpu", non_blocking=on_gpu, copy=True)
        scorers = {kind: scorer_for(kind[0], self._catalog, kind[1]) for kind in groups}
        extras = {
            kind: self._extras(scorer, groups[kind][0], logits_at).to("cpu", non_blocking=on_gpu)
            for kind, scorer in scorers.items()
            if scorer.entropy or scorer.latents or scorer.tops
        }
        copied = torch.cuda.current_stream().record_event() if on_gpu else None

        def collect() -> StepRows:
            if copied:
                copied.synchronize()
            for kind, (tokens, places) in groups.items():
                raw = probed.numpy()[tokens]
                if kind in extras:
                    raw = np.hstack([raw, extras[kind].numpy()])
                rows = scorers[kind].rows(raw, [own.start for _, start, own in places if not start])
                for index, start, own in places:
                    yield index, start, rows[own]

        return collect

    def _extras(self, scorer: Scorer, tokens: list[int], logits_at: LogitsAt) -> Tensor:
        """The columns that cost too much to compute for every token inside the forward pass."""
        chunks = []
        for chunk in to_device(np.array(tokens), self._device).split(_CHUNK):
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
    nats: Tensor = torch.special.entr(logits.float().softmax(-1)).sum(-1)
    return nats

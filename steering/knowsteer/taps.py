"""Forward hooks that steer and read a model, and the per-step buffers behind them.

Both engines and the notebook use this class. Before a forward pass, `begin` says which request
each token belongs to. After it, `read` collects the score rows.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from knowsteer import ops
from knowsteer.architecture import anatomy_of
from knowsteer.bank import CAPACITY, Bank, Loaded, Room, to_device
from knowsteer.catalog import Catalog
from knowsteer.scores import Reading

# eager: idle hooks are skipped. In a compiled graph every hook runs, and the compiler either traces
# the ops or calls them as they are.
Mode = Literal["eager", "traced", "opaque"]
Hook = Callable[[Any, Any, Any], Any]
_CHUNK = 256  # Tokens whose whole vocabulary or SAE width is in memory at once.


@dataclass(frozen=True)
class Run:
    """Consecutive tokens of one request in a step: positions `start` to `start + count`."""

    start: int
    count: int
    plan: Loaded | None = None
    reading: Reading | None = None


@dataclass(frozen=True)
class StepRows:
    """One step's score rows, packed so that they leave the device in one copy."""

    values: Tensor  # [rows, widest]
    # For each run that reads: its index, its first position, and its place in `values`.
    places: list[tuple[int, int, slice, slice]]


class Taps:
    def __init__(
        self,
        model: Any,
        catalog: Catalog | None = None,
        *,
        max_tokens: int,
        room: Room = CAPACITY,
        mode: Mode = "eager",
    ) -> None:
        """`catalog` holds what can be read. Steering alone needs none."""
        anatomy = anatomy_of(model)
        shape, self._mode, self.max_tokens = anatomy.shape, mode, max_tokens
        self.device = device = next(model.parameters()).device
        gains = {
            tap: gain
            for layer, sublayers in enumerate(anatomy.sublayers)
            for tap, sublayer in zip(shape.sublayer_taps(layer), sublayers, strict=True)
            if (gain := sublayer.gain()) is not None
        }
        self.bank = Bank(
            shape.d_model, {t: g.cpu().numpy() for t, g in gains.items()}, room, device
        )

        # Longer than any step, so the compiler cannot take a slice for the whole buffer,
        # and a multiple of 16, so each tap's row is aligned.
        length = (max_tokens // 16 + 1) * 16
        self._ids = torch.zeros(shape.n_taps, length, dtype=torch.int32, device=device)
        self._busy = [False] * shape.n_taps
        self._reading = False

        by_layer = defaultdict(list)
        self._saes = {}
        if catalog:
            for term in catalog.profile.terms():
                by_layer[term.layer].append(catalog.profile.tensors[term.weight])
            self._saes = {name: sae.encoder_on(device) for name, sae in catalog.saes.items()}
        floats = self.bank.vectors
        weights = {layer: floats.new_tensor(np.array(rows)) for layer, rows in by_layer.items()}
        self._probed = {layer: floats.new_zeros(length, len(w)) for layer, w in weights.items()}
        self._streams = {
            sae.layer: floats.new_zeros(length, shape.d_model) for sae in self._saes.values()
        }

        hooks = [(m, self._projector(shape.embedding_tap, None)) for m in anatomy.embeddings]
        for layer, block in enumerate(anatomy.blocks):
            hooks.append((block, self._block_hook(layer, weights.get(layer))))
            for tap, sub in zip(shape.sublayer_taps(layer), anatomy.sublayers[layer], strict=True):
                hooks.append((sub.module, self._projector(tap, gains.get(tap))))
        self._handles: list[RemovableHandle] = [m.register_forward_hook(h) for m, h in hooks]

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()

    def begin(self, runs: Sequence[Run]) -> None:
        """Point each token of the coming forward pass at its programs."""
        self._reading = any(run.reading for run in runs)
        if not any(self._busy) and not any(run.plan for run in runs):
            return
        ids = np.zeros((sum(run.count for run in runs), len(self._busy)), np.int32)
        at = 0
        for run in runs:
            if plan := run.plan:
                positions = np.arange(run.start, run.start + run.count)
                ids[at : at + run.count] = plan.table[
                    plan.starts.searchsorted(positions, "right") - 1
                ]
            at += run.count
        self._busy = (ids.max(axis=0, initial=0) > 0).tolist()
        if any(self._busy):
            self._ids[:, :at] = to_device(ids, self.device).T
        else:
            self._ids.zero_()

    def _block_hook(self, layer: int, weights: Tensor | None) -> Hook:
        ids, probed, kept = self._ids[layer], self._probed.get(layer), self._streams.get(layer)
        buffers, static = self.bank.buffers, self._mode != "eager"
        steer = ops.steer_opaque if self._mode == "opaque" else ops.steer

        def hook(_module: Any, _inputs: Any, output: Any) -> Any:
            steers, reads = static or self._busy[layer], static or self._reading
            if not steers and not reads:
                return None
            # vLLM's blocks defer the last addition: the stream is the sum of the pair.
            hidden, rest = output if isinstance(output, tuple) else (output, None)
            stream = (hidden.float() if rest is None else hidden.float() + rest).flatten(0, -2)
            n_tokens = stream.shape[0]
            if reads and probed is not None and weights is not None:
                probed[:n_tokens] = (stream[:, None] * weights).sum(-1)
            if reads and kept is not None:
                kept[:n_tokens] = stream
            if not steers:
                return None
            change = steer(stream, ids[:n_tokens], *buffers).view(hidden.shape)
            hidden = (hidden + change).to(hidden.dtype)
            return hidden if rest is None else (hidden, rest)

        return hook

    def _projector(self, tap: int, gain: Tensor | None) -> Hook:
        ids, buffers, static = self._ids[tap], self.bank.buffers, self._mode != "eager"
        project = ops.project_opaque if self._mode == "opaque" else ops.project

        def hook(_module: Any, _inputs: Any, output: Any) -> Any:
            if not static and not self._busy[tap]:
                return None
            written = output[0] if isinstance(output, tuple) else output
            flat = written.float().flatten(0, -2)
            change = project(flat, ids[: flat.shape[0]], *buffers, gain).view(written.shape)
            written = (written + change).to(written.dtype)
            return (written, *output[1:]) if isinstance(output, tuple) else written

        return hook

    def read(
        self, runs: Sequence[Run], logits_at: Callable[[slice], Tensor | None]
    ) -> StepRows | None:
        """The rows of the pass just made. `logits_at` gives the logits of some of its tokens."""
        tokens: list[int] = []
        wanted = []
        at = 0
        for index, run in enumerate(runs):
            if run.reading and (skip := max(run.reading.first - run.start, 0)) < run.count:
                rows = slice(len(tokens), len(tokens) + run.count - skip)
                wanted.append((index, run.start + skip, rows, at + skip, run.reading))
                tokens += range(at + skip, at + run.count)
            at += run.count
        if not wanted:
            return None

        n_probes = sum(buffer.shape[1] for buffer in self._probed.values())
        widths = [
            n_probes + r.entropy + len(r.latents) + sum(2 * k for _, k in r.tops)
            for *_, r in wanted
        ]
        values = self.bank.vectors.new_zeros(len(tokens), max(widths))
        if n_probes:
            probed = torch.cat([buffer[:at] for buffer in self._probed.values()], dim=1)
            values[:, :n_probes] = probed[to_device(np.array(tokens), self.device)]
        places = []
        for (index, start, rows, token, reading), width in zip(wanted, widths, strict=True):
            places.append((index, start, rows, slice(width)))
            if width > n_probes:
                for chunk in values[rows, n_probes:width].split(_CHUNK):
                    chunk[:] = self._extras(reading, slice(token, token + len(chunk)), logits_at)
                    token += len(chunk)
        return StepRows(values, places)

    def _extras(
        self, reading: Reading, tokens: slice, logits_at: Callable[[slice], Tensor | None]
    ) -> Tensor:
        """The columns that cost too much to compute for every token inside the forward pass."""
        columns = []
        if reading.entropy:
            logits = logits_at(tokens)
            if logits is None:  # Under tensor parallelism, only the rank that reports has logits.
                logits = self.bank.vectors.new_zeros(tokens.stop - tokens.start, 1)
            columns.append(entropy(logits)[:, None])
        for name, latent in reading.latents:
            sae = self._saes[name]
            columns.append(sae.encode(self._streams[sae.layer][tokens], [latent]))
        for name, k in reading.tops:
            sae = self._saes[name]
            activations, latents = sae.encode(self._streams[sae.layer][tokens]).topk(k)
            columns += [latents.float(), activations]
        return torch.cat(columns, dim=1)


def entropy(logits: Tensor) -> Tensor:
    """[tokens, vocabulary] -> [tokens], in nats."""
    nats: Tensor = torch.special.entr(logits.float().softmax(-1)).sum(-1)
    return nats

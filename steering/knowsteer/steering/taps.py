"""Forward hooks that steer and read a model, and the per-step buffers behind them.

Both engines and the notebook use this class. Before a forward pass, `begin` says which request
each token belongs to. After it, `sensors.read` collects the score rows.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from knowsteer.artifacts.catalog import Catalog
from knowsteer.models.architecture import Anatomy, anatomy_of
from knowsteer.scoring.sensors import Run, Sensors
from knowsteer.steering import ops
from knowsteer.steering.bank import CAPACITY, Bank, BankSize, to_device

Hook = Callable[[Any, Any, Any], Any]


class Taps:
    def __init__(
        self,
        model: Any,
        catalog: Catalog | None = None,
        *,
        max_tokens: int,
        room: BankSize = CAPACITY,
        first: bool = False,
        keep_all: bool = False,
    ) -> None:
        """`catalog` holds what can be read. Steering alone needs none.

        With `first`, these hooks run ahead of those that the model already has. With `keep_all`,
        any layer's stream can be read after a pass.
        """
        anatomy = anatomy_of(model)
        shape, self.layers = anatomy.shape, anatomy.layers
        self.max_tokens = max_tokens = max(max_tokens, shape.n_layers + 2)  # For `check_taps`.
        self.device = device = next(model.parameters()).device
        self.bank = Bank(shape.d_model, room, device)
        self.sensors = Sensors(catalog, max_tokens, device, keep_all=keep_all)
        self.ids = torch.zeros(max_tokens, shape.n_taps, dtype=torch.int32, device=device)
        self.untouched, self._written = bytes(4 * shape.n_taps), b""
        # For each tap, one byte: whether this step steers there, and whether it steers or reads.
        self._steers = self.needed = bytes(shape.n_taps)
        self._senses = np.array([tap in self.sensors.by_layer for tap in range(shape.n_taps)])
        self.reading = False
        self._basis: tuple[Any, list[Tensor]] = None, []  # The last one, and what it is for.

        self._handles = [m.register_forward_hook(h, prepend=first) for m, h in self._hooks(anatomy)]

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()

    def begin(self, runs: Sequence[Run]) -> None:
        """Point each token of the coming forward pass at its programs."""
        ids = b"".join([p.ids(at, n) if p else self.untouched * n for at, n, p, _ in runs])
        self.write(ids, reading=any(run.reading for run in runs))

    def write(self, ids: bytes, *, reading: bool) -> None:
        """`ids` is [tokens, n_taps] in int32, or empty if no token is steered."""
        self.bank.write()
        self._basis = None, []
        if ids == self._written and reading == self.reading:  # As in most decoding steps.
            return
        table = np.frombuffer(ids, np.int32).reshape(-1, len(self.needed))
        if ids:
            self.ids[: len(table)] = to_device(table, self.device)
        elif self._written:
            self.ids.zero_()
        self._written, self.reading = ids, reading
        steers = table.max(axis=0, initial=0) > 0
        self._steers = self.needed = steers.tobytes()
        if reading:
            self.needed = (steers | self._senses).tobytes()

    def steered(self, layer: int, stream: Tensor) -> Tensor | None:
        """Read a block's output [tokens, d_model], and return what to add to it, if anything."""
        if self.reading and (sensor := self.sensors.by_layer.get(layer)):
            sensor.record(stream)
        if not self._steers[layer]:
            return None
        return ops.steer(stream, self.ids[: len(stream), layer], *self.bank.buffers)

    def basis(self, tap: int, gain: Tensor | None, n_tokens: int) -> list[Tensor]:
        """What to remove from a module's output. Most often it is the same as at the last tap."""
        programs = np.frombuffer(self._written, np.int32)[tap :: len(self.needed)].tobytes()
        if (key := (programs, id(gain), n_tokens)) != self._basis[0]:
            vectors, rows, _ = self.bank.buffers
            self._basis = key, ops.basis(self.ids[:n_tokens, tap], vectors, rows, gain)
        return self._basis[1]

    def projected(self, tap: int, gain: Tensor | None, written: Tensor) -> Tensor:
        """What to add to a module's output [tokens, d_model] to orthogonalize it."""
        return -ops.along(written, self.basis(tap, gain, len(written)))

    def _hooks(self, anatomy: Anatomy) -> list[tuple[nn.Module, Hook]]:
        shape = anatomy.shape
        writers: list[tuple[nn.Module, int, Tensor | None]]
        writers = [(module, shape.embedding_tap, None) for module in anatomy.embeddings]
        for layer, sublayers in anatomy.sublayers.items():
            taps = zip(shape.sublayer_taps(layer), sublayers, strict=True)
            writers += [(sublayer.module, tap, sublayer.gain()) for tap, sublayer in taps]
        return [
            *((m, self._hook(tap, partial(self.projected, tap, gain))) for m, tap, gain in writers),
            *((m, self._hook(i, partial(self.steered, i))) for i, m in anatomy.blocks.items()),
        ]

    def _hook(self, tap: int, change_of: Callable[[Tensor], Tensor | None]) -> Hook:
        """It makes a new tensor, so that gradients can flow through a steered model."""

        def hook(_module: Any, _inputs: Any, output: Any) -> Any:
            x = output[0] if isinstance(output, tuple) else output
            if not self.needed[tap] or (change := change_of(x.float().flatten(0, -2))) is None:
                return None
            x = (x + change.view(x.shape)).to(x.dtype)
            return (x, *output[1:]) if isinstance(output, tuple) else x

        return hook

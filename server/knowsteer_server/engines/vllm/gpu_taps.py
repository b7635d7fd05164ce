"""The taps on a CUDA device, where each is one Triton kernel."""

from typing import Any

import torch
from torch import Tensor

from knowsteer_server.engines.vllm import kernel
from knowsteer_server.engines.vllm.taps import CompiledTaps, Site


class GpuTaps(CompiledTaps):
    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self._reads = self.ids.new_zeros(1)  # `reading`, where a CUDA graph can see it.
        self._compiled: set[int] = set()

    def write(self, ids: bytes, *, reading: bool) -> None:
        if reading != self.reading:
            self._reads.fill_(reading)
        super().write(ids, reading=reading)

    def _work(self, site: Site, written: Tensor, residual: Tensor | None) -> None:
        """A graph holds every tap. Outside one, a tap that the step does not need is skipped."""
        taps = site.projected, site.layer
        if (
            id(site) in self._compiled
            and not any(tap is not None and self.needed[tap] for tap in taps)
            and not (written.is_cuda and torch.cuda.is_current_stream_capturing())
        ):
            return
        self._compiled.add(id(site))
        sensor = None if site.layer is None else self.sensors.by_layer.get(site.layer)
        kernel.tap(
            written, residual, self.ids, *taps, self.bank, sensor, self._reads, site.gain, site.eps
        )

"""The taps as vLLM needs them: one op that works in place, and that the compiler leaves alone.

It acts on tensors that the stock graph writes to memory anyway, so the compiler fuses the model's
own kernels as before.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from inspect import signature
from typing import Any

import torch
from torch import Tensor, nn
from vllm.utils.torch_utils import direct_register_custom_op

from knowsteer.models.architecture import Anatomy
from knowsteer.steering.taps import Hook, Taps

# By the address of a handle. A tap's number would make each layer's graph compile on its own.
_WORK: dict[int, Callable[[Tensor, Tensor | None], None]] = {}


def _tap(written: Tensor, residual: Tensor | None, handle: Tensor) -> None:
    # vLLM's Transformers backend has a batch of one in front.
    _WORK[handle.data_ptr()](written[0] if written.dim() == 3 else written, residual)


direct_register_custom_op(
    "knowsteer_tap", _tap, ["written", "residual"], fake_impl=lambda *_, **__: None
)


@dataclass(frozen=True)
class Site:
    """A module's output, `written`, which is orthogonalized under the tap `projected`.

    If it ends the block `layer`, the stream is then read and steered. The stream is `written`,
    after any post-norm, plus any `residual`.
    """

    projected: int | None
    layer: int | None = None
    gain: Tensor | None = None
    eps: float = 0.0


class CompiledTaps(Taps):
    """Plain torch does the work here. A GPU has its own kernel: see `gpu_taps.py`."""

    def _hooks(self, anatomy: Anatomy) -> list[tuple[nn.Module, Hook]]:
        shape = anatomy.shape
        hooks = [(m, self._hook_at(Site(shape.embedding_tap))) for m in anatomy.embeddings]
        for layer, block in anatomy.blocks.items():
            if not anatomy.sublayers:
                hooks.append((block, self._hook_at(Site(None, layer))))
                continue
            (attention, mlp), taps = anatomy.sublayers[layer], shape.sublayer_taps(layer)
            hooks.append((attention.module, self._hook_at(Site(taps[0], gain=attention.gain()))))
            if "residual" not in signature(block.forward).parameters:
                hooks.append((mlp.module, self._hook_at(Site(taps[1], gain=mlp.gain()))))
                hooks.append((block, self._hook_at(Site(None, layer))))
                continue
            # Other blocks put off their last addition: they return the MLP's output and the rest.
            norm = mlp.post_norm
            site = Site(taps[1], layer, mlp.gain(), getattr(norm, "variance_epsilon", 0.0))
            hooks.append((block, self._hook_at(site, norm)))
            if norm is not None:  # It must wait for the tap, and then fuses with the next norm.
                hooks.append((norm, lambda _module, inputs, _output: inputs[0]))
        return hooks

    def _hook_at(self, site: Site, norm: Any = None) -> Hook:
        handle = self.ids.new_zeros(4)
        _WORK[handle.data_ptr()] = partial(self._work, site)

        def hook(_module: Any, _inputs: Any, output: Any) -> Any:
            written, residual = (*output, None)[:2] if isinstance(output, tuple) else (output, None)
            torch.ops.vllm.knowsteer_tap(written, residual, handle)
            return output if norm is None else (norm.forward(written), residual)

        return hook

    def _work(self, site: Site, written: Tensor, residual: Tensor | None) -> None:
        if site.projected is not None and self.needed[site.projected]:
            for unit in self.basis(site.projected, site.gain, written.shape[0]):
                written.addcmul_((written * unit).sum(-1, keepdim=True), unit, value=-1)
        if site.layer is None or not self.needed[site.layer]:
            return
        stream = written.float()
        if site.gain is not None:
            stream = torch.rms_norm(stream, site.gain.shape, site.gain, site.eps)
        change = self.steered(site.layer, stream if residual is None else stream + residual)
        if change is not None:
            (written if residual is None else residual).add_(change)

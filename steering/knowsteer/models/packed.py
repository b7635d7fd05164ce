"""A Transformers model that advances many sequences by one packed forward pass."""

import os
from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from knowsteer.models import attention


@dataclass
class Context:
    """The tokens that a sequence has fed so far, as slots in the key-value pool."""

    slots: "array[int]" = field(default_factory=lambda: array("q"))  # Each step copies it whole.
    borrowed: int = 0

    def fork(self, length: int | None = None) -> "Context":
        """A sequence that shares the first `length` tokens. It must not outlive this one."""
        shared = self.slots[:length]
        return Context(shared, len(shared))


class PackedModel:
    def __init__(self, model: Any) -> None:
        """Takes the model over: it no longer runs through Transformers' own `generate`."""
        self.model = model
        self.device: torch.device = model.device
        self._pool = attention.KvPool()
        model.set_attn_implementation(attention.NAME)
        if self.device.type == "cpu" and model.dtype == torch.float32:
            _prepack(model)

    @torch.inference_mode()
    def forward(
        self, feeds: Iterable[tuple[Context, Sequence[int]]], watch: attention.Watch | None = None
    ) -> Tensor:
        """Feed each context its new tokens. Returns [tokens, d_model], after the final norm.

        `feeds` is read lazily, so a context may fork from an earlier one of the same pass.
        """
        tokens: list[int] = []
        positions: list[int] = []
        sequences = []
        for context, new in feeds:
            tokens += new
            positions += range(len(context.slots), len(context.slots) + len(new))
            context.slots.extend(self._pool.take(len(new)))
            sequences.append((len(new), context.slots))
        hidden: Tensor = self.model.base_model(
            input_ids=torch.tensor([tokens], device=self.device),
            position_ids=torch.tensor([positions], device=self.device),
            use_cache=False,
            packed=attention.PackedBatch(self._pool, sequences, self.device, watch),
        ).last_hidden_state
        return hidden[0]

    @torch.inference_mode()
    def logits(self, hidden: Tensor) -> Tensor:
        """[tokens, d_model] -> [tokens, vocabulary], in float32."""
        logits: Tensor = self.model.lm_head(hidden).float()
        if cap := getattr(self.model.config, "final_logit_softcapping", None):
            logits = cap * torch.tanh(logits / cap)
        return logits

    def release(self, context: Context) -> None:
        self._pool.give_back(context.slots[context.borrowed :])
        del context.slots[context.borrowed :]


class _PackedLinear(nn.Module):
    """Weights laid out once for oneDNN, instead of on each call. It pays most on small batches."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self._weight = torch.ops.mkldnn._reorder_linear_weight(weight.detach().contiguous(), 64)
        self._bias = None if bias is None else bias.detach()

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = torch.ops.mkldnn._linear_pointwise(x, self._weight, self._bias, "none", [], "")
        return y


def _prepack(parent: nn.Module) -> None:
    if not torch.backends.mkldnn.is_available():
        return
    # Each count of tokens makes new kernels, and the default 1,024 of them hold 500 MB.
    for cache in ("LRU_CACHE_CAPACITY", "ONEDNN_PRIMITIVE_CACHE_CAPACITY"):
        os.environ.setdefault(cache, "64")
    for name, child in list(parent.named_children()):
        if isinstance(child, nn.Linear):
            setattr(parent, name, _PackedLinear(child.weight, child.bias))
        elif isinstance(child, Conv1D):
            setattr(parent, name, _PackedLinear(child.weight.T, child.bias))
        else:
            _prepack(child)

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
from knowsteer.models.families import FAMILIES
from knowsteer_common.errors import KnowsteerError


def trial_tokens(config: Any) -> list[int]:
    """For checks at start. Low ids are often special tokens, on which rounding errors explode."""
    return [token % config.get_text_config().vocab_size for token in range(1000, 2000, 101)]


@dataclass
class Context:
    """The tokens that a sequence has fed so far, as slots in the key-value pool."""

    slots: "array[int]" = field(default_factory=lambda: array("q"))  # Each step copies it whole.
    borrowed: int = 0
    cache: dict[str, Any] = field(default_factory=dict)  # The model's own, if it is not packed.

    def fork(self, length: int | None = None) -> "Context":
        """A sequence that shares the first `length` tokens. It must not outlive this one."""
        shared = self.slots[:length]
        return Context(shared, len(shared))


class NotPackable(KnowsteerError):
    """The packed pass would not give this model's own logits."""


class PackedModel:
    def __init__(self, model: Any) -> None:
        """Takes the model over: it no longer runs through Transformers' own `generate`."""
        self.model, self._config = model, model.config.get_text_config()
        self.device: torch.device = model.device
        self.reset()
        model.set_attn_implementation("eager")
        tokens = trial_tokens(model.config)
        with torch.inference_mode():
            own = model(torch.tensor([tokens], device=self.device), use_cache=False).logits[0]
        model.set_attn_implementation(attention.NAME)
        try:
            fault = self._fault(tokens, own)
        except Exception as error:
            fault = f"it has what the packed pass lacks ({error})"
        if fault:
            raise NotPackable(f"This {self._config.model_type} cannot be batched, since {fault}.")
        self.reset()
        # Another family might read a linear layer's weights itself.
        listed = self._config.model_type in FAMILIES
        if listed and self.device.type == "cpu" and _packs(model.dtype):
            _prepack(model)

    def reset(self) -> None:
        """Free the key-value pool. No context may be in use."""
        self._pool = attention.KvPool()

    def _fault(self, tokens: list[int], own: Tensor) -> str | None:
        """`own` is the model's logits for them. Here they come in two parts, behind another."""
        config, other, context = self._config, Context(), Context()
        first = self.forward([(other, tokens[::-1]), (context, tokens[:5])])[len(tokens) :]
        rest = self.forward([(other, tokens[:1]), (context, tokens[5:])])[1:]
        # A long window would not show in so few tokens, so each layer must have named its own.
        window = getattr(config, "sliding_window", None) or None
        usual = ["sliding_attention" if window else "full_attention"] * config.num_hidden_layers
        windows = {"full_attention": None, "sliding_attention": window}
        kinds = getattr(config, "layer_types", None) or usual
        if self._pool.windows != {layer: windows.get(kind, 0) for layer, kind in enumerate(kinds)}:
            return "not all of its layers are plain or sliding attention"
        if not agree(self.logits(torch.cat([first, rest])), own, self.model.dtype):
            return "the packed pass does not give its own logits"
        return None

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
        if (scale := getattr(self._config, "logits_scaling", 1)) != 1:
            logits = logits / scale
        if cap := getattr(self._config, "final_logit_softcapping", None):
            logits = cap * torch.tanh(logits / cap)
        return logits

    def release(self, context: Context) -> None:
        self._pool.give_back(context.slots[context.borrowed :])
        del context.slots[context.borrowed :]


def agree(logits: Tensor, expected: Tensor, dtype: torch.dtype) -> bool:
    """Within rounding, which in 16 bits can send a token to another expert."""
    errors = (logits.float() - expected.float()).std(-1) / expected.float().std(-1)
    return bool(errors.max() < 1e-3 if dtype == torch.float32 else errors.median() < 0.1)


class _PackedLinear(nn.Module):
    """Weights laid out once for oneDNN, instead of on each call. It pays most on small batches."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self._weight = torch.ops.mkldnn._reorder_linear_weight(weight.detach().contiguous(), 64)
        self._bias = None if bias is None else bias.detach()

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = torch.ops.mkldnn._linear_pointwise(x, self._weight, self._bias, "none", [], "")
        return y


def _packs(dtype: torch.dtype) -> bool:
    if not torch.backends.mkldnn.is_available():
        return False
    in_16_bits = dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return bool(dtype == torch.float32 or in_16_bits)


def _prepack(parent: nn.Module) -> None:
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

"""A Transformers model that advances many sequences by one packed forward pass."""

import sys
from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from knowsteer.models import attention
from knowsteer.models.families import FAMILIES
from knowsteer.models.fused import FUSABLE, fuse
from knowsteer.models.linear import pack_linears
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
    def __init__(self, model: Any, *, rounded: bool = False) -> None:
        """Takes the model over: it no longer runs through Transformers' own `generate`.

        With `rounded`, a float32 model on a CPU takes its blocks' matrix products in bfloat16.
        """
        self.model, self._config = model, model.config.get_text_config()
        self.device: torch.device = model.device
        self.reset()
        model.set_attn_implementation("eager")
        tokens = trial_tokens(model.config)
        with torch.inference_mode():
            own = model(torch.tensor([tokens], device=self.device), use_cache=False).logits[0]
        model.set_attn_implementation(attention.NAME)
        try:
            fault = self._fault(tokens, own, model.dtype)
        except Exception as error:
            fault = f"it has what the packed pass lacks ({error})"
        if fault:
            raise NotPackable(f"This {self._config.model_type} cannot be batched, since {fault}.")
        # Another family might read a linear layer's weights itself.
        if self._config.model_type in FAMILIES and self.device.type == "cpu":
            if model.config.model_type in FUSABLE and model.dtype == torch.float32:
                fuse(model.base_model, self.pool.windows)
            pack_linears(model, rounded=rounded)
            if fault := self._fault(tokens, own, torch.bfloat16 if rounded else model.dtype):
                raise KnowsteerError(f"This CPU's kernels are at fault, since {fault}.")
        self.bytes_per_token = self.pool.bytes_per_token()
        self.reset()

    def reset(self, capacity: int = sys.maxsize) -> None:
        """Start a new key-value pool, for at most so many tokens. No context may be in use."""
        self.pool = attention.KvPool(capacity)

    def _fault(self, tokens: list[int], own: Tensor, dtype: torch.dtype) -> str | None:
        """`own` is the model's logits for them. Here they come in two parts, behind another."""
        config, other, context = self._config, Context(), Context()
        first = self.forward([(other, tokens[::-1]), (context, tokens[:5])])[len(tokens) :]
        rest = self.forward([(other, tokens[:1]), (context, tokens[5:])])[1:]
        # A long window would not show in so few tokens, so each layer must have named its own.
        window = getattr(config, "sliding_window", None) or None
        usual = ["sliding_attention" if window else "full_attention"] * config.num_hidden_layers
        windows = {"full_attention": None, "sliding_attention": window}
        kinds = getattr(config, "layer_types", None) or usual
        if self.pool.windows != {layer: windows.get(kind, 0) for layer, kind in enumerate(kinds)}:
            return "not all of its layers are plain or sliding attention"
        if not agree(self.logits(torch.cat([first, rest])), own, dtype):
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
            context.slots.extend(self.pool.take(len(new)))
            sequences.append((len(new), context.slots))
        hidden: Tensor = self.model.base_model(
            input_ids=torch.tensor([tokens], device=self.device),
            position_ids=torch.tensor([positions], device=self.device),
            use_cache=False,
            packed=attention.PackedBatch(self.pool, sequences, self.device, watch),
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
        self.pool.give_back(context.slots[context.borrowed :])
        del context.slots[context.borrowed :]


def agree(logits: Tensor, expected: Tensor, dtype: torch.dtype) -> bool:
    """Within rounding, which in 16 bits can send a token to another expert."""
    errors = (logits.float() - expected.float()).std(-1) / expected.float().std(-1)
    return bool(errors.max() < 1e-3 if dtype == torch.float32 else errors.median() < 0.1)

"""Where the residual stream is written, in Transformers' and vLLM's model classes alike."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from knowsteer.models.shape import ModelShape
from knowsteer_common.errors import KnowsteerError, listing

# A family is listed once its tests pass: a wrong guess about a block would steer silently wrong.
SUPPORTED = ("gemma2", "gpt2", "llama", "mistral", "qwen2", "qwen3", "qwen3_moe")


def shape_of(config: Any) -> ModelShape:
    """The shape of the model with this Transformers config, if it can be steered."""
    if config.model_type not in SUPPORTED:
        raise KnowsteerError(
            f"Models of type {config.model_type!r} are not supported. "
            f"Supported types: {listing(SUPPORTED)}."
        )
    return ModelShape(
        model_type=config.model_type,
        n_layers=config.num_hidden_layers,
        d_model=config.hidden_size,
    )


@dataclass(frozen=True)
class Sublayer:
    """The attention or the MLP of one block."""

    module: nn.Module
    projection: nn.Module | None  # Its last linear layer. A mixture of experts has no single one.
    post_norm: Any  # Gemma 2 normalises the output before adding it to the stream.

    def gain(self) -> Tensor | None:
        """[d_model] What the post-norm multiplies the output by."""
        return None if self.post_norm is None else 1 + self.post_norm.weight.detach().float()


@dataclass(frozen=True)
class Anatomy:
    """The modules that steering attaches to."""

    shape: ModelShape
    embeddings: list[nn.Module]  # Tokens first, then any learned positions.
    blocks: list[nn.Module]
    sublayers: list[tuple[Sublayer, Sublayer]]  # Attention and MLP, for each block.


def anatomy_of(model: Any) -> Anatomy:
    """Take a causal language model apart."""
    shape = shape_of(model.config)
    if shape.model_type == "gpt2":
        body = getattr(model, "transformer", model)
        sublayers = [
            (Sublayer(b.attn, b.attn.c_proj, None), Sublayer(b.mlp, b.mlp.c_proj, None))
            for b in body.h
        ]
        return Anatomy(shape, [body.wte, body.wpe], list(body.h), sublayers)

    body = getattr(model, "model", model)
    sublayers = []
    for block in body.layers:
        # In other families, post_attention_layernorm is the MLP's input norm.
        norms = (
            (block.post_attention_layernorm, block.post_feedforward_layernorm)
            if shape.post_norms
            else (None, None)
        )
        attention = Sublayer(block.self_attn, block.self_attn.o_proj, norms[0])
        mlp = Sublayer(block.mlp, getattr(block.mlp, "down_proj", None), norms[1])
        sublayers.append((attention, mlp))
    return Anatomy(shape, [body.embed_tokens], list(body.layers), sublayers)

"""The blocks of Llama and its close kin, in far fewer operations, for float32 on a CPU.

When one token is written, much of the time goes on starting small operations. The
blocks, attentions, MLPs and attentions' output projections keep their hooks.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from knowsteer.models.attention import PackedBatch

FUSABLE = ("llama", "mistral", "qwen2", "qwen3", "smollm3")


@torch.no_grad()
def fuse(body: Any, windows: Mapping[int, int | None]) -> None:
    """`body` is the model without its head. It then runs only on a `PackedBatch`."""
    for layer, block in enumerate(body.layers):
        _fuse_block(block)
        _fuse_attention(block.self_attn, windows[layer])
        _fuse_mlp(block.mlp)
    body.rotary_emb.register_forward_hook(partial(_turns, body.config))


def _fuse_block(block: Any) -> None:
    norms = block.input_layernorm, block.post_attention_layernorm
    first, second = (_norm_terms(norm.weight, norm.variance_epsilon) for norm in norms)
    attention, mlp = block.self_attn, block.mlp

    def forward(x: Tensor, position_embeddings: Tensor, packed: PackedBatch, **_unused: Any) -> Any:
        x = x + attention(_normed(*first, x), position_embeddings, packed)[0]
        return x.add_(mlp(_normed(*second, x)))

    block.forward = forward


def _norm_terms(gain: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    width = gain.shape[-1]
    return gain * width**0.5, torch.tensor(epsilon * width).sqrt()


def _normed(gain: Tensor, floor: Tensor, x: Tensor) -> Tensor:
    return (x * gain).div_(torch.linalg.vector_norm(x, 2, -1, True).hypot_(floor))


def _turns(config: Any, _module: nn.Module, _inputs: Any, angles: tuple[Tensor, Tensor]) -> Tensor:
    """What to multiply the joined projection by, as complex numbers. The values do not turn."""
    turn = torch.complex(*(part.chunk(2, -1)[0] for part in angles))
    n_heads, n_shared = config.num_attention_heads, config.num_key_value_heads
    return torch.cat([turn] * (n_heads + n_shared) + [torch.ones_like(turn)] * n_shared, -1)


def _fuse_attention(module: Any, window: int | None) -> None:
    config, d_head = module.config, module.head_dim
    n_heads, n_shared = config.num_attention_heads, config.num_key_value_heads
    # Rotation pairs a head's two halves. Interleaved, each pair is one complex number.
    paired = torch.arange(d_head).view(2, -1).T.flatten()
    rows = torch.arange((n_heads + 2 * n_shared) * d_head).view(-1, d_head)
    rows[:-n_shared] = rows[:-n_shared, paired]
    module.qkv_proj = qkv = _joined(module, ("q_proj", "k_proj", "v_proj"), rows.flatten())
    head_norm = None
    if hasattr(module, "q_norm"):
        gains = [module.q_norm.weight] * n_heads + [module.k_norm.weight] * n_shared
        head_norm = _norm_terms(torch.stack(gains)[:, paired], module.q_norm.variance_epsilon)
    turns, out = getattr(module, "use_rope", True), module.o_proj

    def forward(x: Tensor, angles: Tensor, packed: PackedBatch) -> tuple[Tensor, None]:
        joined = qkv.forward(x)
        heads = joined.view(-1, n_heads + 2 * n_shared, d_head)
        if head_norm:
            heads[:, :-n_shared] = _normed(*head_norm, heads[:, :-n_shared])
        if turns:
            joined.view(torch.complex64).mul_(angles)
        query, pairs = heads.split_with_sizes((n_heads, 2 * n_shared), 1)
        mixed = packed.attend(module.layer_idx, query, pairs, module.scaling, window, None)
        return out(mixed.reshape(1, -1, n_heads * d_head)), None

    module.forward = forward


def _fuse_mlp(module: Any) -> None:
    module.gate_up_proj = joined = _joined(module, ("gate_proj", "up_proj"), slice(None))
    activation, down, sizes = module.act_fn, module.down_proj, [module.intermediate_size] * 2

    def forward(x: Tensor) -> Any:
        gate, up = joined.forward(x).split_with_sizes(sizes, -1)
        return down.forward(activation.forward(gate).mul_(up))

    module.forward = forward


def _joined(module: nn.Module, names: tuple[str, ...], rows: Tensor | slice) -> nn.Linear:
    """One layer in the place of several that read the same input, with its rows in this order."""
    parts: list[Any] = [module.get_submodule(name) for name in names]
    joined = nn.Linear(1, 1, bias=parts[0].bias is not None, device="meta")
    for key in dict(joined.named_parameters()):
        whole = torch.cat([part.get_parameter(key) for part in parts])
        setattr(joined, key, nn.Parameter(whole[rows], requires_grad=False))
    for name in names:
        delattr(module, name)
    return joined

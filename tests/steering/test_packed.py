"""The CPU's fast kernels, held to Transformers' own forward pass."""

import pytest
import torch
from torch import nn

from knowsteer.models.fused import FUSABLE
from knowsteer.models.linear import pack_linears
from knowsteer.models.packed import Context, PackedModel
from support import tiny
from support.served import prompt_of


@pytest.mark.parametrize("saved_as", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("family", [*FUSABLE, "gpt2"])
def test_a_prompt_and_then_single_tokens_give_the_models_own_logits(family, saved_as):
    model, tokens = tiny.model(family), prompt_of(30, 0)
    for parameter in model.parameters():
        parameter.copy_(parameter.to(saved_as))
    expected = model(torch.tensor([tokens])).logits[0]
    packed, context = PackedModel(model), Context()
    assert hasattr(model.base_model, "h") or hasattr(model.model.layers[0].mlp, "gate_up_proj")
    parts = [tokens[:12], tokens[12:20], *([token] for token in tokens[20:])]
    logits = packed.logits(torch.cat([packed.forward([(context, part)]) for part in parts]))
    assert torch.allclose(logits, expected, atol=1e-4)


@pytest.mark.parametrize("scale", [1e-7, 1.0, 1e6])
@pytest.mark.parametrize("saved_as", [torch.float32, torch.bfloat16], ids=str)
def test_weights_are_kept_in_16_bits_only_if_that_loses_nothing(saved_as, scale):
    torch.manual_seed(0)
    layer, x = nn.Linear(64, 48, bias=False).requires_grad_(False), torch.randn(3, 64)
    layer.weight.copy_((layer.weight * scale).to(saved_as))
    expected = layer(x)
    pack_linears(layer, rounded=False)
    assert torch.allclose(layer(x), expected, atol=1e-5 * scale, rtol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_layer_in_16_bits_stays_in_them(dtype):
    torch.manual_seed(0)
    layer, x = nn.Linear(64, 48, dtype=dtype), torch.randn(2, 3, 64, dtype=dtype)
    expected = layer(x)
    pack_linears(layer, rounded=False)
    torch.testing.assert_close(layer(x), expected, atol=0.02, rtol=0)


@pytest.mark.parametrize("saved_as", [torch.float32, torch.bfloat16], ids=str)
def test_products_are_rounded_only_for_weights_that_were_saved_in_bfloat16(saved_as):
    model, tokens = tiny.model("qwen2"), prompt_of(30, 0)
    for parameter in model.parameters():
        parameter.copy_(parameter.to(saved_as))
    expected = model(torch.tensor([tokens])).logits[0]
    packed = PackedModel(model, rounded=True)
    error = (packed.logits(packed.forward([(Context(), tokens)])) - expected).abs().max()
    assert (1e-3 < error < 0.1) if saved_as == torch.bfloat16 else (error < 1e-4)

"""Linear layers for a CPU, with their weights laid out once for torch's fastest kernel."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

# Of a layer's largest weight. In float16, a bfloat16 checkpoint loses only the last bits of its
# smallest weights, which is about what float32 loses in adding them up.
_NEGLIGIBLE = 2**-20

Product = Callable[[Tensor], Tensor]


class PackedLinear(nn.Module):
    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        weight = layer.get_parameter("weight").detach()
        weight = weight.T if isinstance(layer, Conv1D) else weight
        bias = layer.bias.detach() if isinstance(layer.bias, Tensor) else None
        self.forward = _product(weight.contiguous(), bias)


def pack_linears(model: nn.Module) -> None:
    """Replace each linear layer. Its weights can no longer be read, edited or trained."""
    # Each count of tokens makes new kernels in oneDNN, and the default 1,024 of them hold 500 MB.
    for cache in ("LRU_CACHE_CAPACITY", "ONEDNN_PRIMITIVE_CACHE_CAPACITY"):
        os.environ.setdefault(cache, "64")

    def pack(name: str) -> None:
        model.set_submodule(name, PackedLinear(model.get_submodule(name)))

    names = [name for name, each in model.named_modules() if isinstance(each, nn.Linear | Conv1D)]
    # Packing keeps to one core. The head is the last layer and the largest, so it goes first.
    with ThreadPoolExecutor(torch.get_num_threads()) as threads:
        list(threads.map(pack, reversed(names)))


def _product(weight: Tensor, bias: Tensor | None) -> Product:
    onednn = torch.backends.mkldnn.is_available()
    if onednn and weight.dtype == torch.bfloat16 and _multiplies_bfloat16():
        return _onednn(weight, bias)
    if torch.backends.quantized.engine in ("x86", "fbgemm") and _fits_float16(weight):
        return _fbgemm(weight, bias)
    if onednn and weight.dtype == torch.float32:
        return _onednn(weight, bias)
    return partial(nn.functional.linear, weight=weight, bias=bias)


def _multiplies_bfloat16() -> bool:
    return any(map(torch.cpu.get_capabilities().get, ("avx512_bf16", "amx_bf16", "bf16")))


def _fits_float16(weight: Tensor) -> bool:
    parts = weight.split(256)  # Each stays in the processor's cache.
    lowest, highest = weight.aminmax()
    most = _NEGLIGIBLE * max(-float(lowest), float(highest))
    return all((rows - rows.half()).abs_().max() <= most for rows in parts)


def _fbgemm(weight: Tensor, bias: Tensor | None) -> Product:
    """Float32 arithmetic on weights that are kept in 16 bits. Writing waits on reading them."""
    ops, dtype = torch.ops.quantized, weight.dtype
    packed = ops.linear_prepack_fp16(weight.float(), None if bias is None else bias.float())
    multiply = ops.linear_dynamic_fp16.op  # Past a wrapper that inspects each argument in Python.
    if dtype == torch.float32:
        return lambda x: multiply(x, packed)
    return lambda x: multiply(x.float(), packed).to(dtype)


def _onednn(weight: Tensor, bias: Tensor | None) -> Product:
    packed = torch.ops.mkldnn._reorder_linear_weight(weight, 64)
    multiply = torch.ops.mkldnn._linear_pointwise.default
    return lambda x: multiply(x, packed, bias, "none", [], "")

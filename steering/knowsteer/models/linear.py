"""Linear layers for a CPU, with their weights laid out once for torch's fastest kernel."""

import ctypes
import os
import sys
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


def multiplies_bfloat16() -> bool:
    """Whether the CPU has instructions for that, and oneDNN uses them."""
    native = torch.cpu._is_avx512_bf16_supported()
    onednn = torch.backends.mkldnn.is_available()
    return bool(native and onednn and torch.ops.mkldnn._is_mkldnn_bf16_supported())


def pack_linears(model: nn.Module, *, rounded: bool) -> None:
    """Pack each linear layer. Its weights can then no longer be read, edited or trained.

    With `rounded`, a float32 model's blocks multiply in bfloat16, if their weights were saved so.
    Its head does not, since logits are too large for so few bits.
    """
    # Each count of tokens makes new kernels in oneDNN, and the default 1,024 of them hold 500 MB.
    for cache in ("LRU_CACHE_CAPACITY", "ONEDNN_PRIMITIVE_CACHE_CAPACITY"):
        os.environ.setdefault(cache, "64")

    layers = {n: each for n, each in model.named_modules() if isinstance(each, nn.Linear | Conv1D)}
    # Packing keeps to one core. The head is the last layer and the largest, so it goes first.
    with ThreadPoolExecutor(torch.get_num_threads()) as threads:
        list(threads.map(lambda n: _pack(layers[n], rounded and n != "lm_head"), reversed(layers)))
    if sys.platform == "linux":  # The heap would keep the room that the old weights took.
        ctypes.CDLL(None).malloc_trim(0)


def _pack(layer: nn.Linear | Conv1D, rounded: bool) -> None:
    weight = (layer.weight.T if isinstance(layer, Conv1D) else layer.weight).detach().contiguous()
    bias = None if layer.bias is None else layer.bias.detach()
    product = _rounded if rounded and _fits(weight, torch.bfloat16) else _product
    vars(layer)["forward"] = product(weight, bias)
    del layer.weight


def _product(weight: Tensor, bias: Tensor | None) -> Product:
    if weight.dtype == torch.bfloat16 and multiplies_bfloat16():
        return _onednn(weight, bias)
    if torch.backends.quantized.engine in ("x86", "fbgemm") and _fits(weight, torch.float16):
        return _fbgemm(weight, bias)
    if weight.dtype == torch.float32 and torch.backends.mkldnn.is_available():
        return _onednn(weight, bias)
    return partial(nn.functional.linear, weight=weight, bias=bias)


def _rounded(weight: Tensor, bias: Tensor | None) -> Product:
    product = _product(weight.bfloat16(), None if bias is None else bias.bfloat16())
    return lambda x: product(x.bfloat16()).float()


def _fits(weight: Tensor, dtype: torch.dtype) -> bool:
    lowest, highest = weight.aminmax()
    most = _NEGLIGIBLE * max(-float(lowest), float(highest))
    parts = weight.split(256)  # Each stays in the processor's cache.
    return all((rows - rows.to(dtype)).abs_().max() <= most for rows in parts)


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

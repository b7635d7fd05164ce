"""The `knowsteer` command, with vLLM made to run on a CPU as it does on a GPU.

A GPU gets the new model runner, async scheduling and piecewise compilation. That runner's kernels
are written in Triton, whose interpreter can run them on a CPU. Only CUDA graphs are left out.
vLLM's child processes import this module too.
"""

import gc
import os
from dataclasses import replace
from functools import cache
from types import SimpleNamespace

gc.set_threshold(100_000)  # As quick_vllm does, which comes too late for the imports here.
os.environ["TRITON_INTERPRET"] = "1"
os.environ["VLLM_USE_V2_MODEL_RUNNER"] = "1"

import triton.backends  # noqa: E402

triton.backends.backends["cpu"] = SimpleNamespace(driver=None)
import vllm.triton_utils  # noqa: E402, F401

del triton.backends.backends["cpu"]

from triton.runtime import interpreter  # noqa: E402
from vllm.compilation.passes.utility import fix_functionalization  # noqa: E402
from vllm.config import CompilationMode  # noqa: E402
from vllm.platforms.cpu import CpuPlatform  # noqa: E402
from vllm.v1.sample.ops import topk_topp_sampler  # noqa: E402

from knowsteer_server.engines.vllm import worker  # noqa: E402
from knowsteer_server.engines.vllm.gpu_taps import GpuTaps  # noqa: E402
from knowsteer_server.engines.vllm.taps import CompiledTaps  # noqa: E402
from support.quick_vllm import main  # noqa: E402

stock_update = CpuPlatform.check_and_update_config


def check_and_update_config(config):
    stock_update(config)
    config.scheduler_config.async_scheduling = not config.speculative_config
    config.compilation_config.mode = CompilationMode.VLLM_COMPILE
    config.compilation_config.compile_sizes = []


CpuPlatform.check_and_update_config = staticmethod(check_and_update_config)
# This pass names ops that only the CUDA build has.
fix_functionalization.FixFunctionalizationPass.__call__ = lambda _self, _graph: None
# The interpreter cannot run this kernel, and vLLM has the same in plain torch.
topk_topp_sampler.HAS_TRITON = False

stock_patch = interpreter._patch_lang


@cache
def patch_for_good(kernel):
    stock_patch(kernel)
    return interpreter._LangPatchScope()  # With nothing to undo.


# The interpreter would spend almost half of its time on patching Triton's language around every
# call, and on overflow checks whose result it ignores.
interpreter._patch_lang = patch_for_good
builder = interpreter.interpreter_builder
builder.options = replace(builder.options, sanitize_overflow=False)


def taps_for(model, catalog, **options):
    """The GPU's kernel is slow here, so only Gemma 2, which needs all of it, runs it."""
    kind = GpuTaps if catalog.shape.model_type == "gemma2" else CompiledTaps
    return kind(model, catalog, **options)


worker._Taps = taps_for

if __name__ == "__main__":
    main()

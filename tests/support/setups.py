"""How each shared server is started.

The engines are "transformers"; "vllm", on the CPU; "vllm_new", which is vLLM on the CPU made to run
as on a GPU (see gpu_runner_on_cpu.py); and "gpu", which is vLLM on a real one.
"""

import json
import os
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

from benchmarks.processes import started
from support import servers, tiny
from support.served import MODEL, Served

# A small token budget chunks nearly every prompt.
FLAGS = [f"--served-model-name={MODEL}", "--max-num-batched-tokens=16", "--max-num-seqs=16"]
# Few enough cache blocks that a full batch is preempted.
MEMORY = [
    "--num-gpu-blocks-override=28",
    f"--kv-cache-memory-bytes={2**26}",
    "--gpu-memory-utilization=0.02",
]
_VLLM_FLAGS = [
    "--engine=vllm",
    "--block-size=32",
    "--enable-prompt-tokens-details",
    "--enable-server-load-tracking",
    "--enable-auto-tool-choice",
    "--tool-call-parser=hermes",
    '--structured-outputs-config={"backend": "xgrammar", "disable_any_whitespace": true}',
]
# A start is slow, so each family's server also covers some feature, which every test then meets.
_EDITS = {"gemma2": ("spare", [0, 1, 2]), "gpt2": ("spare@0-1", [0, 1])}
_PARALLEL = {"qwen2": "--tensor-parallel-size=2", "mistral": "--data-parallel-size=2"}
_NO_RESEARCH = ("gpt2", "qwen3")
NGRAM = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1}


class Setup(NamedTuple):
    engine: str
    family: str
    variant: str  # A dtype, or "lora" for float16 with an adapter.


def on(engine, family="llama", variant="float32"):
    name = f"{engine}-{family}-{variant}".removesuffix("-float32")
    marks = [
        getattr(pytest.mark, "gpu" if engine == "gpu" else "vllm"),
        pytest.mark.xdist_group(name),
    ]
    return pytest.param(
        Setup(engine, family, variant), id=name, marks=[] if engine == "transformers" else marks
    )


def served_by(family, variant="float32", engines=("vllm", "gpu")):
    """Run a test once for each engine, with that server as its `served`."""
    setups = [on(engine, family, variant) for engine in engines]
    return pytest.mark.parametrize("served", setups, indirect=True)


def launcher(engine):
    """The module that is the `knowsteer` command, and its environment."""
    environment = {"VLLM_HOST_IP": "127.0.0.1", "OMP_NUM_THREADS": "1"}
    if engine == "gpu":  # Triton's float32 products would otherwise keep only 10 bits.
        return "knowsteer_server", environment | {"TRITON_F32_DEFAULT": "ieee"}
    environment["VLLM_CPU_OMP_THREADS_BIND"] = "nobind"
    # The worker then lives in the engine's process, as it does on one GPU. The default model's
    # server and the tensor-parallel one have it in a process of its own.
    environment["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    paths = [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")]
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    return "support.quick_vllm" if engine == "vllm" else "support.gpu_runner_on_cpu", environment


def edits_of(family):
    edit, layers = _EDITS.get(family, (None, None))
    receipt = {"direction": "spare", "op": "orthogonalize", "layers": layers}
    return [receipt | {"start": 0, "end": None, "at_load": True}] if edit else []


@contextmanager
def served(setup, folder, scratch, more_flags=()):
    engine, family, variant = setup
    if engine != "transformers":
        with vllm_process(setup, folder, scratch, more_flags) as process:
            yield Served(process.ready(), "vllm", family, edits_of(family), process.log)
        return
    saes, edit = {name: str(folder / name) for name in tiny.saes()}, _EDITS.get(family)
    settings = {"profile": folder / "profile", "orthogonalize": edit[:1] if edit else []}
    settings["enable_research_api"] = family not in _NO_RESEARCH
    flags = [*FLAGS, f"--dtype={variant}", "--enable-prompt-tokens-details"]
    with servers.in_thread(folder, flags=flags, saes=saes, **settings) as url:
        yield Served(url, engine, family, edits_of(family))


def vllm_process(setup, folder, scratch, more_flags=(), log="server.log"):
    """A context in which it runs. It need not be ready yet."""
    engine, family, variant = setup
    flags = [*FLAGS, f"--dtype={'float16' if variant == 'lora' else variant}"]
    flags += [*_VLLM_FLAGS, *MEMORY, f"--profile={folder / 'profile'}"]
    flags += [f"--sae={name}={folder / name}" for name in tiny.saes()]
    if family in _PARALLEL and (engine != "gpu" or torch.cuda.device_count() > 1):
        flags.append(_PARALLEL[family])
    flags += [*more_flags] if family in _NO_RESEARCH else [*more_flags, "--enable-research-api"]
    if family == "gpt2":
        flags.append(f"--speculative-config={json.dumps(NGRAM)}")
    if family == "qwen3":
        flags.append("--reasoning-parser=deepseek_r1")
    if variant == "lora":
        tiny.save_adapter(family, scratch / "adapter")
        # On a CPU, vLLM 0.32 gives the base model's tokens the last slot, so that must stay empty.
        flags += ["--enable-lora", "--max-loras=2", f"--lora-modules=adapter={scratch / 'adapter'}"]
    module, environment = launcher(engine)
    if family in _EDITS:
        flags.append(f"--orthogonalize={_EDITS[family][0]}")
        environment["VLLM_SERVER_DEV_MODE"] = "1"  # It has the routes that load weights again.
    environment["VLLM_CACHE_ROOT"] = str(scratch.parent / "vllm")
    return started(module, ["serve", folder, *flags], scratch / log, environment)

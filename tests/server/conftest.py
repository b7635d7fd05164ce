"""The shared servers. A test that takes `server` or `every_server` runs on both engines.

"vllm_new" is vLLM as it runs on a GPU: see support/gpu_runner_on_cpu.py.
"""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import cache
from pathlib import Path

import pytest

from support import servers, tiny
from support.served import MODEL, Served

# A small token budget chunks nearly every prompt.
FLAGS = [f"--served-model-name={MODEL}", "--max-num-batched-tokens=16", "--max-num-seqs=16"]
# Few enough cache blocks that a full batch is preempted.
VLLM_FLAGS = [
    "--engine=vllm",
    "--dtype=float32",
    "--block-size=32",
    "--num-gpu-blocks-override=28",
    "--enable-prompt-tokens-details",
    "--enable-auto-tool-choice",
    "--tool-call-parser=hermes",
    '--structured-outputs-config={"backend": "xgrammar", "disable_any_whitespace": true}',
]
VLLM_ENVIRONMENT = {
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": "1",
}
# Two families are served with weights edited at load, so every test also covers that.
EDITS = {"gemma2": ("spare", [0, 1, 2]), "gpt2": ("spare@0-1", [0, 1])}


@pytest.fixture(scope="session")
def serve(folder_of, tmp_path_factory):
    def start(engine, family):
        folder = folder_of(family)
        saes = {name: str(folder / name) for name in tiny.saes()}
        edit, layers = EDITS.get(family, (None, None))
        receipt = {"direction": "spare", "op": "orthogonalize", "layers": layers}
        edits = [receipt | {"start": 0, "end": None, "at_load": True}] if edit else []
        if engine == "transformers":
            server = servers.in_thread(
                folder,
                flags=FLAGS,
                profile=folder / "profile",
                saes=saes,
                orthogonalize=[edit] if edit else [],
            )
            return Served(stack.enter_context(server), engine, family, edits)

        arguments = [folder, *FLAGS, *VLLM_FLAGS, f"--profile={folder / 'profile'}"]
        arguments += [f"--sae={name}={path}" for name, path in saes.items()]
        arguments += [f"--orthogonalize={edit}"] if edit else []
        arguments += ["--tensor-parallel-size=2"] if family == "qwen2" else []
        log = tmp_path_factory.mktemp("vllm") / "server.log"
        if engine == "vllm":
            command = servers.as_command(arguments, log, VLLM_ENVIRONMENT)
        else:
            environment = VLLM_ENVIRONMENT | {"PYTHONPATH": str(Path(servers.__file__).parent)}
            command = servers.as_command(arguments, log, environment, module="gpu_runner_on_cpu")
        url = stack.enter_context(command)
        return Served(url, "vllm", family, edits, log)

    with ExitStack() as stack, ThreadPoolExecutor(1) as starter:
        # A future also remembers a failure, so a server that cannot start is not tried again.
        started = cache(lambda *which: starter.submit(start, *which))
        yield lambda engine, family: started(engine, family).result()


def _on(engine, family):
    marks = [] if engine == "transformers" else [pytest.mark.vllm]
    return pytest.param((engine, family), id=f"{engine}-{family}", marks=marks)


MAIN = [_on("transformers", "llama"), _on("vllm", "llama"), _on("vllm_new", "llama")]
OTHERS = [_on("transformers", family) for family in tiny.FAMILIES if family != "llama"]
OTHERS += [_on("vllm", "qwen2"), _on("vllm", "gpt2"), _on("vllm_new", "gemma2")]


@pytest.fixture(params=MAIN)
def server(request, serve):
    return serve(*request.param)


@pytest.fixture(params=MAIN + OTHERS)
def every_server(request, serve):
    return serve(*request.param)


@pytest.fixture
def embedded(serve):
    return serve("transformers", "llama")


@pytest.fixture(params=MAIN[1:])
def vllm(request, serve):
    return serve(*request.param)

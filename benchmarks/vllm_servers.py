"""The vLLM servers under comparison. They differ only in what their case names."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

import psutil
from vllm.utils.import_utils import import_pynvml

from benchmarks.models import Model
from benchmarks.processes import STOCK, Server, started


@contextmanager
def serving(
    names: Iterable[str], model: Model, n_requests: int, length: int, *, gpu: bool
) -> Iterator[dict[str, Server]]:
    # Each server takes a fixed cache, large enough for one wave, so that all fit side by side.
    cache = model.cache_bytes((n_requests + 8) * (length + 32), 2 if gpu else 4)
    flags = [
        "--host=127.0.0.1",
        "--load-format=dummy",
        f"--dtype={'bfloat16' if gpu else 'float32'}",
        f"--max-model-len={length + 32}",
        f"--max-num-seqs={n_requests}",
        f"--kv-cache-memory-bytes={cache}",
        "--gpu-memory-utilization=0.05",
        "--middleware=benchmarks.in_engine.Route",
        "--disable-uvicorn-access-log",
        *([] if gpu else ["--block-size=32"]),
    ]
    stock = STOCK, [f"--model={model.folder}"]
    ours = ["serve", model.folder, "--engine=vllm", f"--profile={model.folder / 'profile'}"]
    commands: dict[str, tuple[str, Sequence[object]]] = {
        "stock": stock,
        "stock-again": stock,
        "eager": (STOCK, [*stock[1], "--enforce-eager"]),
        "ours": ("knowsteer_server", ours),
        "edited": ("knowsteer_server", [*ours, "--orthogonalize=unknown"]),
    }
    # vLLM's engine process spins as it waits, and would stall a model that had every core.
    threads = max(1, len(psutil.Process().cpu_affinity()) - 1)
    on_cpu = {"VLLM_CPU_OMP_THREADS_BIND": "nobind", "OMP_NUM_THREADS": str(threads)}
    with ExitStack() as stack:
        servers = {}
        for name in dict.fromkeys(names):
            module, own = commands[name]
            # Servers that start together must not write one compile cache.
            environment = {
                "VLLM_HOST_IP": "127.0.0.1",
                "VLLM_CACHE_ROOT": str(model.folder / f"{name}-cache"),
            } | ({} if gpu else on_cpu)
            log = model.folder / f"{name}.log"
            servers[name] = stack.enter_context(started(module, [*own, *flags], log, environment))
        for server in servers.values():
            server.ready()
        yield servers


def device_megabytes(server: Server) -> float:
    """What the driver counts against the server's processes, on the first GPU."""
    nvml, process = import_pynvml(), psutil.Process(server.process.pid)
    own = {each.pid for each in [process, *process.children(recursive=True)]}
    nvml.nvmlInit()
    users = nvml.nvmlDeviceGetComputeRunningProcesses(nvml.nvmlDeviceGetHandleByIndex(0))
    return float(sum(user.usedGpuMemory for user in users if user.pid in own) / 1e6)

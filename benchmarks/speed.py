"""Compare knowsteer with stock vLLM, and its embedded engine with Transformers' `generate`."""

import argparse
import asyncio
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Coroutine, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch

from benchmarks import models, waves
from benchmarks.cases import BASELINE, CASES, Case, Workload
from benchmarks.embedded import Generate
from benchmarks.processes import started
from benchmarks.table import HEADER, rows
from benchmarks.waves import Body, Wave

Driver = Callable[[Sequence[Body]], Coroutine[None, None, Wave]]
_LEVELS = {"engine": waves.in_engine, "http": waves.over_http}


def main(argv: Sequence[str] | None = None) -> None:
    gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser("python -m benchmarks.speed", description=__doc__)
    add = parser.add_argument
    shapes = ["gemma-2-2b", "llama-3.1-8b"] if gpu else ["smollm2-135m"]
    add("--models", nargs="*", choices=models.SHAPES, default=shapes, help="to serve with vLLM")
    add("--embedded", nargs="*", choices=models.SHAPES, default=[] if gpu else ["smollm2-360m"])
    add("--cases", nargs="+", choices=CASES, default=list(CASES))
    add("--levels", nargs="+", choices=_LEVELS, default=list(_LEVELS))
    add("--requests", nargs="+", type=int, default=[1, 32, 256] if gpu else [1, 16])
    add("--prompt-tokens", type=int, default=128 if gpu else 40)
    add("--output-tokens", type=int, default=128 if gpu else 24)
    add("--rounds", type=int, default=5)
    args = parser.parse_args(argv)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that no server is left running.

    print(f"{torch.cuda.get_device_name() if gpu else 'CPU'}, torch {torch.__version__}, {args}")
    runs = [("vllm", name) for name in args.models] + [("embedded", n) for n in args.embedded]
    for engine, name in runs:
        with tempfile.TemporaryDirectory(prefix="knowsteer-benchmark-") as folder:
            model = models.write(name, Path(folder))
            print(f"\n## {name}, {engine}\n\n{HEADER}")
            lines = _vllm(model, args, gpu=gpu) if engine == "vllm" else _embedded(model, args)
            for each in lines:  # As they come, in case the run is cut short.
                print(each, flush=True)


def _vllm(model: models.Model, args: argparse.Namespace, *, gpu: bool) -> Iterator[str]:
    from benchmarks.vllm_servers import device_megabytes, serving

    cases = {name: CASES[name] for name in [BASELINE, *args.cases]}
    names, length = [c.server for c in cases.values()], args.prompt_tokens + args.output_tokens
    with serving(names, model, max(args.requests), length, gpu=gpu) as servers:
        for level in args.levels:
            drivers = {
                name: (case, partial(_LEVELS[level], servers[case.server].url))
                for name, case in cases.items()
            }
            for count in args.requests:
                yield rows(level, count, _alternate(drivers, model, count, args))
        if gpu:
            used = {name: device_megabytes(server) for name, server in servers.items()}
            extra = ", ".join(f"{name} {size - used['stock']:+.0f}" for name, size in used.items())
            yield f"\nDevice memory in MB, against {used['stock']:,.0f}: {extra}."


def _embedded(model: models.Model, args: argparse.Namespace) -> Iterator[str]:
    generate = Generate(model)
    flags = ["serve", model.folder, "--engine=transformers", f"--profile={model.folder}/profile"]
    with started("knowsteer_server", flags, model.folder / "server.log", {}) as server:
        drivers: dict[str, tuple[Case, Driver]] = {
            "generate": (CASES[BASELINE], generate),
            "steered": (CASES["steered"], partial(waves.over_http, server.ready())),
        }
        for count in args.requests:
            yield rows("http", count, _alternate(drivers, model, count, args))


def _alternate(
    drivers: Mapping[str, tuple[Case, Driver]],
    model: models.Model,
    count: int,
    args: argparse.Namespace,
) -> dict[str, list[Wave]]:
    """After a short warm-up, each round runs every case once, in the last round's reverse order."""
    rng, order = np.random.default_rng(), list(drivers)
    for case, drive in drivers.values():
        asyncio.run(drive(Workload(args.prompt_tokens, 8).bodies(case, model, count, rng)))
    workload = Workload(args.prompt_tokens, args.output_tokens)
    results: dict[str, list[Wave]] = {name: [] for name in drivers}
    for _ in range(args.rounds):
        for name in order:
            case, drive = drivers[name]
            # The last server spins for a second more, and this one may have been paged out.
            time.sleep(1)
            asyncio.run(drive(Workload(args.prompt_tokens, 2).bodies(case, model, 1, rng)))
            bodies = workload.bodies(case, model, count, rng)
            results[name].append(asyncio.run(drive(bodies)))
            print(f"{count} x {name}: {results[name][-1]}", file=sys.stderr)
        order.reverse()
    return results


if __name__ == "__main__":
    main()

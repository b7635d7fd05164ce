"""The processor time that vLLM's HTTP process spends on each streamed token, ours against stock.

Each round sends a wave of short chats and a wave of long ones. The difference between them is the
cost of the further tokens, with no part of the cost of a request.
"""

import argparse
import asyncio
import tempfile
from pathlib import Path
from statistics import median

import numpy as np
import psutil

from benchmarks import models, waves
from benchmarks.cases import BASELINE, CASES, Workload
from benchmarks.vllm_servers import serving

_PROMPT, _SHORT, _LONG = 8, 8, 136


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.http_cost", description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=["idle", "steered"])
    parser.add_argument("--requests", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    cases, rng = {name: CASES[name] for name in [BASELINE, *args.cases]}, np.random.default_rng()

    with tempfile.TemporaryDirectory(prefix="knowsteer-benchmark-") as folder:
        model, names = models.write("tiny", Path(folder)), [case.server for case in cases.values()]
        with serving(names, model, args.requests, _PROMPT + _LONG, gpu=False) as servers:

            def seconds(name: str, n_tokens: int) -> float:
                server = servers[cases[name].server]
                process = psutil.Process(server.process.pid)
                bodies = Workload(_PROMPT, n_tokens).bodies(cases[name], model, args.requests, rng)
                before = sum(process.cpu_times()[:2])
                asyncio.run(waves.over_http(server.url, bodies))
                return float(sum(process.cpu_times()[:2]) - before)

            costs: dict[str, list[float]] = {name: [] for name in cases}
            for name in cases:
                seconds(name, _SHORT)  # A warm-up.
            for name in [*cases] * args.rounds:
                more = seconds(name, _LONG) - seconds(name, _SHORT)
                costs[name].append(1e6 * more / args.requests / (_LONG - _SHORT))

    print("| Case | Microseconds a token | Against stock |\n|---|---|---|")
    for name, own in costs.items():
        ratios = np.divide(own, costs[BASELINE])
        spread = f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
        print(f"| {name} | {median(own):.1f} | {spread} |")


if __name__ == "__main__":
    main()

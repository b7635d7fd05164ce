"""Compare the embedded engine with llama.cpp on one request, and time its prefix cache."""

import argparse
import json
import random
import signal
import subprocess
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import Any

import httpx
import torch

from benchmarks.processes import started
from knowsteer_server.cli import DEFAULT_MODEL

SHORT, LONG, WRITTEN, CHANGED = 32, 400, 64, 10  # Tokens.


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.llama_cpp", description=__doc__)
    parser.add_argument(
        "llama_bench", type=Path, help="llama.cpp's llama-bench, built for this CPU"
    )
    parser.add_argument("gguf", type=Path, help="the same model, with 16-bit weights")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--rounds", type=int, default=5)
    args, flags = parser.parse_known_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that no server is left running.

    with tempfile.TemporaryDirectory(prefix="knowsteer-benchmark-") as folder:
        command, log, begun = ["serve", args.model, *flags], Path(folder) / "log", time.monotonic()
        with started("knowsteer_server", command, log, {}) as server:
            http = httpx.Client(base_url=server.ready(), timeout=600)
            print(f"{torch.get_num_threads()} threads. Start-up: {time.monotonic() - begun:.1f} s")
            _ours(http)
            rounds = [
                _ours(http) | _theirs(args.llama_bench, args.gguf) for _ in range(args.rounds)
            ]
    for each in rounds:
        for verb in ("writes", "reads"):
            each[f"{verb}, against llama.cpp"] = each[verb] / each[f"llama.cpp {verb}"]
    print("\n| Measured | Median | Range |\n|---|---|---|")
    for name in rounds[0]:
        values = [each[name] for each in rounds]
        print(f"| {name} | {median(values):.2f} | {min(values):.2f} to {max(values):.2f} |")


def _ours(http: httpx.Client) -> dict[str, float]:
    """Over HTTP and with scores. Rates are in tokens a second."""

    def seconds(prompt: list[int], max_tokens: int) -> float:
        body = {"prompt": prompt, "max_tokens": max_tokens, "temperature": 0, "ignore_eos": True}
        begun = time.perf_counter()
        http.post("/v1/completions", json=body | {"scores": True}).raise_for_status()
        return time.perf_counter() - begun

    writing = seconds(_tokens(SHORT), WRITTEN + 1) - seconds(_tokens(SHORT), 1)
    reading = seconds(prompt := _tokens(LONG), 1)
    again = seconds(prompt[:-CHANGED] + _tokens(CHANGED), 1)
    time.sleep(0.5)  # The server's threads spin for a while.
    return {
        "writes": WRITTEN / writing,
        "reads": LONG / reading,
        "repeat, speed-up": reading / again,
    }


def _tokens(count: int) -> list[int]:
    return random.choices(range(1000, 30_000), k=count)


def _theirs(llama_bench: Path, gguf: Path) -> dict[str, float]:
    def rate(*sizes: object) -> float:
        options = ["-m", gguf, "-t", torch.get_num_threads(), "-r", 1, "-o", "json", *sizes]
        run = subprocess.run([llama_bench, *map(str, options)], capture_output=True, check=True)
        result: Any = json.loads(run.stdout)
        return float(result[0]["avg_ts"])

    return {
        "llama.cpp writes": rate("-p", 0, "-n", WRITTEN, "-d", SHORT),
        "llama.cpp reads": rate("-p", LONG, "-n", 0, "--no-warmup"),
    }


if __name__ == "__main__":
    main()

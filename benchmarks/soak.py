"""Mixed requests on a tiny model, some cut off: statuses, leaks, memory, and growth with size."""

import argparse
import asyncio
import random
import statistics
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import httpx
import psutil
from prometheus_client.parser import text_string_to_metric_families
from tokenizers import Tokenizer, decoders
from tokenizers.models import BPE
from tokenizers.pre_tokenizers import ByteLevel
from tokenizers.trainers import BpeTrainer
from transformers import AutoModelForCausalLM

from benchmarks import models
from benchmarks.processes import Server, started
from knowsteer_server.generation.events import Json
from knowsteer_server.http.paths import CHAT, KNOWLEDGE
from knowsteer_server.http.responses import STREAM_ERROR

_CLIENTS = 16


def _chat(words: int, **fields: Any) -> Json:
    text = " ".join(f"w{5 + word % 500}" for word in range(words))
    return {"messages": [{"role": "user", "content": text}], **fields}


def _request(rng: random.Random) -> tuple[str, Json]:
    push = {"random": rng.randrange(2**32), "alpha": 1, "layers": [rng.randrange(4)]}
    kinds: list[Json] = [
        {},
        {"steering": [push]},
        {"steering": [push, {"direction": "unknown", "op": "orthogonalize"}], "scores": True},
        {"scores": ["known", "entropy"], "prompt_scores": True, "entities": ["w5"], "n": 2},
        {"entities": "auto", "steering": [{"direction": "unknown"}]},
        {
            "guard": {
                "on": rng.choice(["prompt", "answer"]),
                "action": rng.choice(["abstain", "steer"]),
                "max_risk": rng.randrange(2),
            }
        },
        {"steering": [{"direction": f"missing-{rng.random()}"}]},
    ]
    if rng.random() < 1 / 8:
        return KNOWLEDGE, _chat(rng.randint(2, 40))
    sizes = {"max_tokens": rng.randint(1, 16), "stream": rng.random() < 0.5}
    return CHAT, _chat(rng.randint(2, 40), **rng.choice(kinds), **sizes)


async def _send(url: str, count: int, rng: random.Random, outcomes: Counter[str]) -> None:
    async with httpx.AsyncClient(base_url=url, timeout=300) as http:
        for _ in range(count):
            path, body = _request(rng)
            try:
                async with asyncio.timeout(rng.uniform(0, 0.1) if rng.random() < 0.1 else None):
                    reply = await http.post(path, json=body)
                outcomes["500" if STREAM_ERROR in reply.content else str(reply.status_code)] += 1
            except TimeoutError:
                outcomes["cut off"] += 1


def _megabytes(server: Server) -> int:
    process = psutil.Process(server.process.pid)
    return int(sum(p.memory_info().rss for p in [process, *process.children(True)]) / 1e6)


async def _soak(server: Server, count: int) -> bool:
    outcomes, memory = Counter[str](), []
    for tenth in range(10):
        shares = [len(range(client, count // 10, _CLIENTS)) for client in range(_CLIENTS)]
        rngs = [random.Random(f"{tenth} {client}") for client in range(_CLIENTS)]
        await asyncio.gather(
            *(_send(server.url, n, rng, outcomes) for n, rng in zip(shares, rngs, strict=True))
        )
        memory.append(_megabytes(server))
    await asyncio.sleep(5)
    families = text_string_to_metric_families(httpx.get(f"{server.url}/metrics").text)
    samples = [sample for family in families for sample in family.samples]
    gauges = [f"knowsteer_{name}" for name in ("in_flight", "queue_depth", "slots_in_use")]
    left = {s.name: s.value for s in samples if s.name in gauges}
    ours = [s for s in samples if s.name == "knowsteer_requests_total"]
    failed = outcomes["500"] + sum(s.value for s in ours if s.labels["status"] >= "500")
    print(f"{outcomes.total():,} requests: {dict(outcomes)}. 5xx: {failed:.0f}. Left: {left}.")
    print(f"Megabytes after each tenth: {memory}")
    return not failed and not any(left.values())


def _growth(server: Server) -> None:
    def pushes(count: int) -> list[Json]:
        return [{"random": seed, "alpha": 1, "layers": "all"} for seed in range(count)]

    jobs: dict[str, tuple[int, Callable[[int], Json]]] = {
        "prompt tokens": (100, lambda k: _chat(k, prompt_scores=True, entities="auto")),
        "messages": (50, lambda k: {"messages": _chat(2)["messages"] * k, "entities": ["w5"]}),
        "entities": (6, lambda k: _chat(60, entities=[f"w{5 + i}" for i in range(k)], scores=True)),
        "steering items": (1, lambda k: _chat(20, steering=pushes(k))),
        "choices": (12, lambda k: _chat(20, n=k, scores=True)),
        "generated tokens": (50, lambda k: _chat(20, max_tokens=k, scores=True, stream=True)),
    }
    with httpx.Client(base_url=server.url, timeout=300) as http:

        def seconds(body: Json) -> float:
            start = time.perf_counter()
            http.post(CHAT, json={"max_tokens": 4, "ignore_eos": True} | body).raise_for_status()
            return time.perf_counter() - start

        for name, (usual, make) in jobs.items():
            before = _megabytes(server)
            pairs = [(seconds(make(usual)), seconds(make(10 * usual))) for _ in range(5)]
            small, large = map(statistics.median, zip(*pairs, strict=True))
            grown = _megabytes(server) - before
            print(
                f"{usual} to {10 * usual} {name}: {large / small:.1f} times as long, {grown:+} MB"
            )


def _write(folder: Path) -> None:
    """Locating entities needs a tokenizer that can spell any text."""
    config = models.write("tiny", folder).config
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)  # type: ignore[no-untyped-call]
    backend = Tokenizer(BPE())
    backend.pre_tokenizer, backend.decoder = (
        ByteLevel(add_prefix_space=False, use_regex=False),
        decoders.ByteLevel(),
    )
    alphabet = ByteLevel.alphabet()
    trainer = BpeTrainer(vocab_size=1024, initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator([f" w{word}" for word in range(768)], trainer)
    backend.save(str(folder / "tokenizer.json"))


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.soak", description=__doc__)
    parser.add_argument("--engine", choices=("transformers", "vllm"), default="transformers")
    parser.add_argument("--requests", type=int, default=10_000)
    parser.add_argument("--growth", action=argparse.BooleanOptionalAction, default=True)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        _write(Path(folder))
        flags = [f"--engine={args.engine}", f"--profile={folder}/profile", "--dtype=float32"]
        if args.engine == "vllm":
            flags += [f"--kv-cache-memory-bytes={2**26}", "--gpu-memory-utilization=0.05"]
        environment = {"OMP_NUM_THREADS": "1", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
        command, log = ["serve", folder, *flags], Path(folder, "log")
        with started("knowsteer_server", command, log, environment) as server:
            server.ready()
            sound = asyncio.run(_soak(server, args.requests))
            if args.growth:
                _growth(server)
        if not sound:
            lines = [line for line in log.read_text().splitlines() if "HTTP/1.1" not in line]
            raise SystemExit("\n".join(lines[-80:]))


if __name__ == "__main__":
    main()

"""`knowsteer eval load`. Its speed is measured by benchmarks/evaluator.py."""

import json
import threading
import time
from collections import Counter
from functools import partial

import httpx
import numpy as np
import pytest

from knowsteer_client import AsyncClient
from knowsteer_client.evaluation import command, sending
from support.mock import Raw, completion, mock


def kind_of(request):
    return "steered" if "steering" in request else "scored" if "scores" in request else "plain"


def test_the_mix_and_the_concurrency_are_as_asked(evaluate):
    four = threading.Barrier(4, timeout=30)  # It lets requests through only four at a time.
    with mock(lambda _: "It is Paris." if four.wait() < 4 else None) as server:
        flags = ["--requests=200", "--concurrency=4", "--check=0", "--mix", "plain=3", "steered=1"]
        run = evaluate("load", server.url, *flags)
    sent = Counter(map(kind_of, server.requests))
    assert sent == {name: run.rows[name]["n"] for name in ("plain", "steered")}
    assert 30 < sent["steered"] < 70
    timings = [result["timing"] for result in run.results]
    assert (
        max(sum(t["scheduled"] <= u["scheduled"] < t["finished"] for t in timings) for u in timings)
        == 4
    )

    row, seconds = (
        run.rows["all"],
        max(t["finished"] for t in timings) - min(t["scheduled"] for t in timings),
    )
    waits = [1000 * (t["first_token"] - t["scheduled"]) for t in timings]
    assert (row["requests_per_s"], row["tokens_per_s"]) == pytest.approx(
        (200 / seconds, 600 / seconds)
    )
    assert row["ttft_p95_ms"] == pytest.approx(np.percentile(waits, 95), rel=1e-4)


def test_at_a_rate_waiting_to_be_sent_counts(evaluate):
    with mock(lambda _: time.sleep(0.01) or "Paris.") as server:
        run = evaluate("load", server.url, "--rate=2000", "--concurrency=1", "--check=0")
    gaps = np.diff([result["timing"]["scheduled"] for result in run.results])
    assert gaps.mean() == pytest.approx(1 / 2000, rel=0.3)
    assert gaps.std() == pytest.approx(gaps.mean(), rel=0.3)  # As an exponential's is.
    assert run.rows["all"]["ttft_p99_ms"] > 500  # 60 requests of 10 ms each, due within 40 ms.


def test_errors_and_answers_that_differ_from_their_solo_runs_are_counted(evaluate):
    def answer(request):
        if len(server.requests) in (3, 4):
            return Raw(400)
        return "Alone." if len(server.requests) > 20 and kind_of(request) == "steered" else "Paris."

    with mock(answer) as server:
        flags = ["--requests=20", "--concurrency=1", "--check=20", "--max=all.error_rate=0.1"]
        run = evaluate("load", server.url, *flags)
    row, steered = run.rows["all"], run.rows["steered"]
    assert (run.code, row["errors"], row["checked"]) == (0, 2, 18)
    assert row["differed"] == steered["differed"] == steered["n"] > 0


def test_a_real_server_under_load_answers_as_it_does_alone(evaluate, real):
    run = evaluate("load", real, "--api-key=sesame", "--max-tokens=6", "--max=all.differed=0")
    assert run.code == 0
    assert (run.rows["all"]["n"], run.rows["all"]["checked"]) == (60, 12)
    for kind in ("plain", "steered", "scored"):
        own = [r for r in run.results if r["condition"] == kind and r["tokens"] > 1]
        gaps = [
            (r["timing"]["finished"] - r["timing"]["first_token"]) / (r["tokens"] - 1) for r in own
        ]
        assert 0 < run.rows[kind]["tpot_p50_ms"] == pytest.approx(1000 * np.median(gaps), rel=1e-4)


def test_latencies_are_those_of_the_stream(evaluate, monkeypatch):
    now = [0.0]

    async def events(request):
        # The role, then four words, then the end and the usage.
        pauses = [0.1, 0.2, 0.01, 0.02, 0.03, 0, 0, 0]
        lines = completion(request, "It is in Paris.").body.split(b"\n\n")[:-1]
        for pause, line in zip(pauses, lines, strict=True):
            now[0] += pause
            yield line + b"\n\n"

    transport = httpx.MockTransport(
        lambda request: httpx.Response(200, content=events(json.loads(request.content)))
    )
    monkeypatch.setattr(command, "AsyncClient", partial(AsyncClient, transport=transport))
    monkeypatch.setattr(sending.Sender, "clock", lambda _: now[0])
    with mock() as server:
        row = evaluate("load", server.url, "--requests=5", "--concurrency=1").rows["all"]
    keys = ("ttft_p50_ms", "tpot_p50_ms", "latency_p50_ms", "requests_per_s", "tokens_per_s")
    assert [row[key] for key in keys] == pytest.approx([300, 20, 360, 1 / 0.36, 4 / 0.36], rel=1e-4)

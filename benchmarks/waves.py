"""One wave: some chats that are sent at once and streamed to their end, and how long they took."""

import asyncio
import json
import time
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median
from typing import Any

import aiohttp

Body = dict[str, Any]
Times = tuple[float, float]  # Seconds from the wave's start to a chat's first and last token.
IN_ENGINE = "/benchmark"


@dataclass(frozen=True)
class Wave:
    tokens_per_second: float
    first_token_ms: float
    per_token_ms: float

    @staticmethod
    def of(times: Sequence[Times], n_tokens: int) -> "Wave":
        return Wave(
            len(times) * n_tokens / max(last for _, last in times),
            1000 * median(first for first, _ in times),
            1000 * median(last - first for first, last in times) / (n_tokens - 1),
        )


def _session() -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        timeout=aiohttp.ClientTimeout(total=None),
        raise_for_status=True,
    )


async def in_engine(url: str, bodies: Sequence[Body]) -> Wave:
    async with _session() as http, http.post(url + IN_ENGINE, json=bodies) as response:
        return Wave.of(await response.json(), bodies[0]["max_tokens"])


async def over_http(url: str, bodies: Sequence[Body]) -> Wave:
    """The streams are parsed only after the clock stops, so that the client is not the limit."""
    streamed = {"stream": True, "stream_options": {"include_usage": True}}

    async def chat(body: Body) -> tuple[Times, bytes]:
        async with http.post(f"{url}/v1/chat/completions", json=body | streamed) as response:
            opening = await response.content.readany()
            # A role chunk can come early. Every word of the vocabulary starts with a w.
            while b'"content":"w' not in opening.replace(b'":" ', b'":"'):
                if not (more := await response.content.readany()):
                    raise RuntimeError(f"No token came: {opening[:500]!r}")
                opening += more
            first = time.perf_counter() - start
            rest = await response.content.read()
            return (first, time.perf_counter() - start), opening + rest

    async with _session() as http:
        start = time.perf_counter()
        results = await asyncio.gather(*map(chat, bodies))
    for body, (_, stream) in zip(bodies, results, strict=True):
        _check(body, stream)
    return Wave.of([times for times, _ in results], bodies[0]["max_tokens"])


def _check(body: Body, stream: bytes) -> None:
    """A wave counts only if it did all the work that it asked for."""
    *chunks, last = [json.loads(event[6:]) for event in stream.split(b"\n\n")[:-2]]
    scores = [e for chunk in chunks for e in chunk["choices"][0]["delta"].get("token_scores", [])]
    if (
        last["usage"]["completion_tokens"] != body["max_tokens"]
        or ("steering" in body and not chunks[0].get("steering"))
        or (body.get("scores") and len(scores) != body["max_tokens"])
        or any(entry["epistemic"] is None for entry in scores)
    ):
        raise RuntimeError(f"An incomplete answer: {stream[:1000]!r}")

"""Taking a POST in: the queue's limit, the patience for a client, and the request's metrics."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from starlette.requests import Request
from starlette.types import Message, Receive, Scope, Send

from knowsteer_common.errors import RequestError
from knowsteer_server import asgi
from knowsteer_server.service import Service

_GONE = 499  # nginx's status for a client that left before the end.


class Queue:
    """Counts the choices of the requests that are being served."""

    def __init__(self, service: Service) -> None:
        self.most, self._held = service.policy.max_queue, 0
        service.metrics.in_flight.set_function(lambda: self._held)
        service.metrics.max_queue.set(self.most)

    @contextmanager
    def holding(self, count: int) -> Iterator[None]:
        if self._held + count > self.most:
            raise RequestError(
                None, f"The queue of {self.most} choices is full. Try again soon.", status=429
            )
        self._held += count
        try:
            yield
        finally:
            self._held -= count


def as_batch(given: Any) -> list[Any]:
    """A batch itself, or a list of the one chat or prompt, which may be a list of token ids."""
    several = isinstance(given, list) and given and isinstance(given[0], str | list)
    return given if several else [given]


def n_prompts(body: asgi.Json) -> int:
    return len(as_batch(body.get("prompt") or body.get("messages")))


def n_choices(body: Any, most: int) -> int:
    """A bad `n` is for the engine to explain."""
    if not isinstance(body, dict):
        return 1
    try:
        n = max(int(float(body.get("n") or 1)), 1)  # vLLM takes 2.0 and "2".
    except (TypeError, ValueError, OverflowError):
        n = 1
    if (count := n * n_prompts(body)) > most:
        raise RequestError("n", f"prompts times n must be at most {most}.")
    return count


class Visit:
    """One request. To the app behind, a client that stops reading has gone."""

    def __init__(self, service: Service, scope: Scope, receive: Receive, send: Send) -> None:
        self._metrics, self._patience = service.metrics, service.policy.client_timeout
        self._send, self._stalled = send, asyncio.Event()
        self._arrived, self._first_byte = time.perf_counter(), 0.0
        self._status, self._whole, self._left = _GONE, False, False

        async def listen() -> Message:
            message = await receive()
            self._left |= message["type"] == "http.disconnect" and not self._whole
            return message

        self.scope, self.receive, self.send = asgi.cut_off_by(
            self._stalled, scope, listen, self._speak
        )

    async def read(self) -> bytes:
        try:
            async with asyncio.timeout(self._patience):
                return await asgi.read_body(Request(self.scope, self.receive))
        except TimeoutError:
            raise RequestError(
                None, f"The body did not arrive in {self._patience:g} seconds.", status=408
            ) from None

    async def _speak(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self._status = message["status"]
        else:
            self._first_byte = self._first_byte or time.perf_counter()
            self._whole = not message.get("more_body")
            if asgi.STREAM_ERROR in message.get("body", b""):
                self._status = 500
        try:
            async with asyncio.timeout(self._patience):
                await self._send(message)
        except TimeoutError:
            self._left = True
            self._stalled.set()

    def count(self, route: str, *, crashed: bool) -> None:
        status = 500 if crashed else _GONE if self._left else self._status
        self._metrics.requests.labels(route, status).inc()
        if status == 200:
            self._metrics.seconds.labels(route).observe(time.perf_counter() - self._arrived)
            self._metrics.first_byte.labels(route).observe(self._first_byte - self._arrived)

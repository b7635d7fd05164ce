"""What every request passes on its way in: the API key, the body's limits and the queue."""

import asyncio
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from opentelemetry.trace import Span
from pydantic_core import to_json
from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from knowsteer_common.errors import RequestError
from knowsteer_common.spec import FIELDS
from knowsteer_server import playground
from knowsteer_server.generation.request import as_batch
from knowsteer_server.http import tracing
from knowsteer_server.http.body import Bodies, decode
from knowsteer_server.http.connection import Connection
from knowsteer_server.http.paths import CHAT, COMPLETIONS, GENERATING, RESPONSES
from knowsteer_server.http.responses import error_response
from knowsteer_server.http.spelling import check_spelling
from knowsteer_server.service import Service

BODY = "knowsteer.body"  # The decoded body's key in the scope.
RECORD = "knowsteer.record"  # And that of a guarded response's `Record`.
_OURS = f"{CHAT}, {COMPLETIONS} or {RESPONSES}"
_OPEN = ("/health", "/metrics", *playground.FILES)
_NEVER_GENERATE = ("/tokenize", "/detokenize", "/v1/load_lora_adapter", "/v1/unload_lora_adapter")


class Gateway:
    def __init__(self, app: ASGIApp, *, service: Service) -> None:
        self._app, self._service, self._config = app, service, service.config
        self._bodies = Bodies(self._config.client_timeout)
        self._in_flight = 0  # Choices, running or waiting.
        service.metrics.in_flight.set_function(lambda: self._in_flight)
        service.metrics.max_queue.set(self._config.max_queue)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._app(scope, partial(self._lifespan, receive), send)
        path = scope["path"].removeprefix(scope.get("root_path", ""))
        if scope.get("method") in ("POST", "PUT"):
            return await self._observed(path.rstrip("/"), scope, Connection(scope, receive, send))
        try:
            if path not in _OPEN:
                self._check_key(scope)
            await self._app(scope, receive, send)
        except RequestError as error:
            await error_response(error)(scope, receive, send)

    async def _lifespan(self, receive: Receive) -> Message:
        """uvicorn dies of SIGTERM once it has drained, so nothing runs at exit."""
        message = await receive()
        if message["type"] == "lifespan.shutdown" and self._service.verdict_log:
            await asyncio.to_thread(self._service.verdict_log.close)
        return message

    async def _observed(self, path: str, scope: Scope, connection: Connection) -> None:
        route = path if path in GENERATING else "other"
        with tracing.request_span(scope, route) as span:
            try:
                await self._post(path, scope, connection)
            finally:
                connection.count(self._service.metrics, route)
                if self._service.verdict_log or span.is_recording():
                    self._report(route, scope, connection, span)

    def _report(self, route: str, scope: Scope, connection: Connection, span: Span) -> None:
        request_id, line = Headers(scope=scope).get(tracing.REQUEST_ID), dict[str, Any]()
        if record := scope.get(RECORD):
            line = {"id": connection.response_id, "request_id": request_id, "route": route}
            line |= {"status": connection.status, **record.line()}
            if self._service.verdict_log:
                self._service.verdict_log.add(to_json(line, inf_nan_mode="null") + b"\n")
        tracing.describe(span, connection.status, line)

    def _check_key(self, scope: Scope) -> None:
        if not (key := self._config.api_key):
            return
        header = Headers(scope=scope).get("authorization", "")
        scheme, _, given = header.encode("latin-1").partition(b" ")
        if not (secrets.compare_digest(given, key.encode()) and scheme.lower() == b"bearer"):
            raise RequestError(None, "Send the API key as `Authorization: Bearer KEY`.", status=401)

    async def _post(self, path: str, scope: Scope, connection: Connection) -> None:
        try:
            self._check_key(scope)
            with self._queued(1):
                async with self._bodies.reading(Request(scope, connection.receive)) as raw:
                    await self._answer(path, scope, connection, raw)
        except RequestError as error:
            await connection.fail(error)
        except ClientDisconnect:
            pass
        except asyncio.CancelledError:  # The server has stopped waiting for running requests.
            await connection.fail(RequestError(None, "The server is shutting down.", status=503))
        except Exception:
            connection.status = 500
            raise

    async def _answer(self, path: str, scope: Scope, connection: Connection, raw: bytes) -> None:
        ours = path in GENERATING or scope["method"] == "PUT"
        evades = bool(self._service.guard) and not ours and path not in _NEVER_GENERATE
        kind = Headers(scope=scope).get("content-type", "json").lower()
        body = scope[BODY] = await decode(raw) if ours or "json" in kind else None
        if isinstance(body, dict):
            check_spelling(body)
        if ours:
            _check_object(body)
            scope["path"] = scope["path"].rstrip("/")
        else:
            self._check_engines_own(body, evades=evades)
            connection.unread = raw
        with self._queued(self._n_choices(body) - 1):
            async with connection.patience(self._config.client_timeout):
                await self._app(scope, connection.receive, connection.send)
        if evades and connection.status == 200:
            self._service.metrics.answers.labels("flag", "not_judged").inc()

    def _check_engines_own(self, body: Any, *, evades: bool) -> None:
        """vLLM's other routes would ignore our fields, and the guard, in silence.

        A guard that only flags must break no caller, so it lets them through, and counts them.
        """
        if evades and (self._config.guard != "flag" or self._config.lock_guard):
            raise RequestError(None, f"This server has a guard, so use {_OURS}.")
        for field in FIELDS:
            if isinstance(body, dict) and body.get(field) is not None:
                raise RequestError(field, f"this route does not take it, so use {_OURS}.")

    def _n_choices(self, body: Any) -> int:
        """A bad `n` is for the engine to explain."""
        if not isinstance(body, dict):
            return 1
        try:
            n = max(int(float(body.get("n") or 1)), 1)  # vLLM takes 2.0 and "2".
        except (TypeError, ValueError, OverflowError):
            n = 1
        count = n * len(as_batch(body.get("prompt") or body.get("messages")))
        if count > (most := self._config.max_queue):
            raise RequestError("n", f"prompts times n must be at most {most}.")
        return count

    @contextmanager
    def _queued(self, count: int) -> Iterator[None]:
        if self._in_flight + count > (most := self._config.max_queue):
            cause = f"The queue of {most} choices is full. Try again soon."
            raise RequestError(None, cause, status=429)
        self._in_flight += count
        try:
            yield
        finally:
            self._in_flight -= count


def _check_object(body: Any) -> None:
    if not isinstance(body, dict):
        raise RequestError(None, "The body must be a JSON object.")
    for field, value in body.items():  # vLLM would fail on sending it to its engine.
        if isinstance(value, int | float) and not -(2**63) <= value < 2**63:
            raise RequestError(field, "must be a finite number that fits in 64 bits.")

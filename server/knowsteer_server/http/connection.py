"""One POST's connection: what has been sent on it, and whether its client is still there."""

import asyncio
import re
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from pydantic_core import from_json
from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.types import Message, Receive, Scope, Send

from knowsteer_common.errors import RequestError
from knowsteer_server.http import responses
from knowsteer_server.metrics import Metrics

_GONE = 499  # nginx's status for a client that left before the end.
_ID = re.compile(rb'"id":("(?:[^"\\]|\\.)*")')  # Every kind of response names its own id first.
_HEAD = 2**17  # The bytes in which it does. An id can repeat a header.


class Connection:
    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._scope, self._receive, self._send = scope, receive, send
        self.status = _GONE
        self.unread: bytes | None = None  # A body that was read here, for a route to read again.
        self.response_id: str | None = None  # The engine chooses it, as it encodes.
        self._head: Message | None = None
        self._arrived, self._first_byte = time.perf_counter(), 0.0
        self._sending_since: float | None = None
        self._ended = self._left = False

    async def receive(self) -> Message:
        if (body := self.unread) is not None:
            self.unread = None
            return {"type": "http.request", "body": body}
        message = await self._receive()
        self._left |= message["type"] == "http.disconnect" and not self._ended
        return message

    async def send(self, message: Message) -> None:
        self._sending_since = time.perf_counter()
        if message["type"] == "http.response.start":
            self._head, self.status = message, message["status"]
        else:
            self._first_byte = self._first_byte or self._sending_since
            self._ended = not message.get("more_body")
            if responses.STREAM_ERROR in (body := message.get("body", b"")):
                self.status = 500
            if self.response_id is None and (found := _ID.search(body, 0, _HEAD)):
                self.response_id = from_json(found[1])
        await self._send(message)
        self._sending_since = None

    @asynccontextmanager
    async def patience(self, seconds: float) -> AsyncIterator[None]:
        """Ends the block once the client has read nothing for this long.

        One timer watches the whole response, since a timeout for each chunk costs too much.
        """
        loop = asyncio.get_running_loop()
        timer: asyncio.TimerHandle

        def check() -> None:
            nonlocal timer
            waited = time.perf_counter() - self._sending_since if self._sending_since else 0
            if waited < seconds:
                timer = loop.call_later(seconds - waited, check)
            else:
                self._left = True
                deadline.reschedule(0)

        timer = loop.call_later(seconds, check)
        try:
            async with asyncio.timeout(None) as deadline:
                yield
        except TimeoutError:
            if deadline.expired():
                raise ClientDisconnect from None
            raise
        finally:
            timer.cancel()

    async def fail(self, error: RequestError) -> None:
        """Tell the client, in whichever way the response so far allows."""
        if self._head is None:
            await responses.error_response(error)(self._scope, self.receive, self.send)
        elif not (self._ended or self._sending_since):
            kind = Headers(raw=self._head["headers"]).get("content-type", "")
            if kind.startswith(responses.EVENTS):
                last = responses.chunk(responses.error_body(error)) + responses.DONE
                await self.send({"type": "http.response.body", "body": last})

    def count(self, metrics: Metrics, route: str) -> None:
        status = self.status = _GONE if self._left else self.status
        metrics.requests.labels(route, status).inc()
        if status == 200:
            metrics.seconds.labels(route).observe(time.perf_counter() - self._arrived)
            metrics.first_byte.labels(route).observe(self._first_byte - self._arrived)

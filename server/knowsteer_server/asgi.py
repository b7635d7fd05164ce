"""Reading and rewriting JSON and event streams at the ASGI level."""

import asyncio
import json
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from pydantic_core import from_json, to_json
from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.types import Message, Receive, Scope, Send

from knowsteer_common.errors import RequestError

Json = dict[str, Any]
MAX_BODY, MAX_DEPTH = 32 * 2**20, 200  # The depth is pydantic's.
EVENTS, DONE = "text/event-stream", b"data: [DONE]\n\n"
STREAM_ERROR = b'data: {"error"'  # In a string, the quotation marks would be escaped.
_TYPES = {401: "authentication_error", 404: "not_found_error", 429: "rate_limit_error"}
_SURROGATE = re.compile("[\ud800-\udfff]")


def error_body(error: RequestError) -> Json:
    usual = "server_error" if error.status >= 500 else "invalid_request_error"
    kind = _TYPES.get(error.status, usual)
    return {"error": {"message": str(error), "type": kind, "param": error.param, "code": None}}


def error_response(error: RequestError) -> JSONResponse:
    headers = {"Retry-After": "1"} if error.status == 429 else {}
    return JSONResponse(error_body(error), error.status, headers)


async def read_body(request: Request) -> bytes:
    too_large = RequestError(None, f"The body is over {MAX_BODY // 2**20} MB.", status=413)
    if int(request.headers.get("content-length", 0)) > MAX_BODY:
        raise too_large
    raw = bytearray()
    async for chunk in request.stream():
        raw += chunk
        if len(raw) > MAX_BODY:
            raise too_large
    return bytes(raw)


def decode(raw: bytes) -> Any:
    try:
        return from_json(raw) if raw else None
    except ValueError as error:
        cause = str(error)
    if cause.startswith("recursion limit"):
        raise RequestError(None, f"The body is nested more than {MAX_DEPTH} deep.")
    with suppress(ValueError, RecursionError):
        if (field := _broken_text(json.loads(raw))) is not None:
            raise RequestError(
                field.removeprefix(".") or None,
                "holds a lone surrogate. Text must be valid Unicode, with each escape from "
                "\\ud800 to \\udfff in a pair.",
            )
    raise RequestError(None, f"The body is not valid JSON: {cause}.")


def _broken_text(value: Any) -> str | None:
    """The path to the first text that has a lone surrogate."""
    if isinstance(value, str):
        return "" if _SURROGATE.search(value) else None
    if isinstance(value, dict | list):
        for key, each in value.items() if isinstance(value, dict) else enumerate(value):
            if _broken_text(key) is not None:
                return ""
            if (rest := _broken_text(each)) is not None:
                return (f"[{key}]" if isinstance(key, int) else f".{key}") + rest
    return None


def replay(body: bytes, scope: Scope, receive: Receive) -> Receive:
    """Offer `body` in place of the one that was read. Disconnects still come from the client."""
    MutableHeaders(scope=scope)["content-length"] = str(len(body))
    pending = [{"type": "http.request", "body": body}]

    async def replayed() -> Message:
        return pending.pop() if pending else await receive()

    return replayed


def cut_off_by(
    cut: asyncio.Event, scope: Scope, receive: Receive, send: Send
) -> tuple[Scope, Receive, Send]:
    """Once `cut` is set, an app that was given these finds that its client has gone."""

    async def listening() -> Message:
        heard, told = asyncio.ensure_future(receive()), asyncio.create_task(cut.wait())
        try:
            await asyncio.wait([heard, told], return_when=asyncio.FIRST_COMPLETED)
            return heard.result() if heard.done() else {"type": "http.disconnect"}
        finally:
            heard.cancel()
            told.cancel()

    async def speaking(message: Message) -> None:
        if not cut.is_set():
            await send(message)

    # From version 2.4 on, a stream would not listen, and would expect `send` to raise.
    return {**scope, "asgi": {"version": "3.0", "spec_version": "2.3"}}, listening, speaking


def encode(body: Json) -> bytes:
    return to_json(body)


def event(body: Json) -> bytes:
    return b"data: " + encode(body) + b"\n\n"


class Rewriter:
    """A `send` that passes a successful JSON body, or each event of a stream, through `edit`.

    It holds the status line until the first event, so that an early failure is an HTTP error.
    Once `finished` says that nothing is left to edit, events pass unread.
    """

    def __init__(
        self, send: Send, edit: Callable[[Json], Json], finished: Callable[[], bool] = bool
    ) -> None:
        self._send, self._edit, self._finished = send, edit, finished
        self._start: Message | None = None
        self._streams = self._done = False
        self._buffer = b""

    async def __call__(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self._start = message
            kind = MutableHeaders(scope=message).get("content-type", "")
            self._streams = kind.startswith(EVENTS)
        elif not (self._start or self._buffer) and self._finished():
            await self._send(message)
        elif not self._done:
            self._buffer += message.get("body", b"")
            more = message.get("more_body", False)
            if self._streams:
                await self._stream(more)
            elif not more and self._start:
                # vLLM answers a client that has gone with a 200 and the body "null".
                edits = self._start["status"] == 200 and self._buffer.startswith(b"{")
                body = encode(self._edit(from_json(self._buffer))) if edits else self._buffer
                await self._whole(self._start, body)

    async def _whole(self, start: Message, body: bytes) -> None:
        self._done = True
        MutableHeaders(scope=start)["content-length"] = str(len(body))
        await self._send(start)
        await self._send({"type": "http.response.body", "body": body})

    async def _stream(self, more: bool) -> None:
        *events, self._buffer = self._buffer.split(b"\n\n")
        edited = b""
        for text in events:
            if not text.startswith(b"data: {"):
                edited += text + b"\n\n"
            elif "error" in (body := from_json(text[6:])) and self._start:
                status = body["error"].get("code") or 500
                MutableHeaders(scope=self._start)["content-type"] = "application/json"
                return await self._whole({**self._start, "status": status}, encode(body))
            else:
                edited += event(self._edit(body))
        if edited or not more:
            if self._start:
                await self._send(self._start)
                self._start = None
            await self._send({"type": "http.response.body", "body": edited, "more_body": more})

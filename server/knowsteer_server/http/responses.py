"""The three kinds of response: JSON, OpenAI's error body, and server-sent events."""

import logging
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any, Self

from pydantic_core import to_json
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from knowsteer_common.errors import RequestError
from knowsteer_server.generation.events import Json

EVENTS, DONE = "text/event-stream", b"data: [DONE]\n\n"
STREAM_ERROR = b'data: {"error"'  # In a string, the quotation marks would be escaped.
_TYPES = {401: "authentication_error", 404: "not_found_error", 429: "rate_limit_error"}

log = logging.getLogger(__name__)


class RelayedError(RequestError):
    """An engine's own complaint. It goes out in the engine's words."""

    def __init__(self, error: Json, code: str | None) -> None:
        super().__init__(error.get("param"), error["message"], status=error["code"], code=code)
        said = {"message": self.cause, "param": self.param, "code": code or error["code"]}
        self.body = {"error": error | said}


def json_response(body: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(to_json(body), status, headers, media_type="application/json")


def chunk(body: Json) -> bytes:
    return b"data: " + to_json(body) + b"\n\n"


def error_body(error: RequestError) -> Json:
    if isinstance(error, RelayedError):
        return error.body
    usual = "server_error" if error.status >= 500 else "invalid_request_error"
    kind = _TYPES.get(error.status, usual)
    return {
        "error": {"message": str(error), "type": kind, "param": error.param, "code": error.code}
    }


def error_response(error: RequestError) -> Response:
    headers = {"Retry-After": "1"} if error.status == 429 else {}
    return json_response(error_body(error), error.status, headers)


async def as_server_error(_http: Request, error: Exception) -> Response:
    return error_response(RequestError(None, f"The server failed: {error}", status=500))


class EventStream(StreamingResponse):
    def __init__(self, first: bytes | str, rest: AsyncGenerator[Any]) -> None:
        self._first, self._rest = first, rest
        super().__init__(self._chunks(), media_type=EVENTS)

    @classmethod
    async def opened(cls, chunks: AsyncGenerator[Any]) -> Self:
        """It waits for the first chunk, so that an early failure is an HTTP error."""
        return cls(await anext(chunks), chunks)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with aclosing(self._rest):
            await super().__call__(scope, receive, send)

    async def _chunks(self) -> AsyncGenerator[bytes | str]:
        yield self._first
        try:
            async for each in self._rest:
                yield each
        except RequestError as error:
            yield chunk(error_body(error)) + DONE
        except Exception as error:
            log.exception("A stream failed.")
            failure = RequestError(None, f"The engine failed: {error}", status=500)
            yield chunk(error_body(failure)) + DONE

"""Reading a request's JSON body, within limits."""

import asyncio
import json
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any

from pydantic_core import from_json
from starlette.requests import Request

from knowsteer_common.errors import RequestError
from knowsteer_server.config import MAX_BODIES, MAX_BODY

MAX_DEPTH = 200  # It is pydantic's.
# No other request moves while a body's values are made. These two bound their number.
MAX_BRACKETS, MAX_COMMAS = 250_000, 4_000_000
_SMALL = 2**16  # The queue bounds such bodies, so large ones cannot shut them out.
_SURROGATE = re.compile("[\ud800-\udfff]")


class Bodies:
    """Reads bodies, and bounds the size of all that are in flight."""

    def __init__(self, seconds: float) -> None:
        self._seconds, self._n_bytes = seconds, 0

    @asynccontextmanager
    async def reading(self, request: Request) -> AsyncIterator[bytes]:
        """The body, which counts until the block ends."""
        if int(request.headers.get("content-length", 0)) > MAX_BODY:
            raise _too_large()
        chunks, size = [], 0
        try:
            async with self._in_time():
                async for chunk in request.stream():
                    chunks.append(chunk)
                    size, self._n_bytes = size + len(chunk), self._n_bytes + len(chunk)
                    if size > MAX_BODY:
                        raise _too_large()
                    if size > _SMALL and self._n_bytes > MAX_BODIES:
                        cause = f"The bodies in flight are over {MAX_BODIES // 2**20} MB together."
                        raise RequestError(None, f"{cause} Try again soon.", status=429)
            chunks = [b"".join(chunks)]
            yield chunks[0]
        finally:
            self._n_bytes -= size

    @asynccontextmanager
    async def _in_time(self) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout(self._seconds):
                yield
        except TimeoutError:
            cause = f"The body did not arrive in {self._seconds:g} seconds."
            raise RequestError(None, cause, status=408) from None


def _too_large() -> RequestError:
    return RequestError(None, f"The body is over {MAX_BODY // 2**20} MB.", status=413)


async def decode(raw: bytes) -> Any:
    if raw.count(b"[") + raw.count(b"{") > MAX_BRACKETS or raw.count(b",") > MAX_COMMAS:
        cause = f"A body may hold {MAX_BRACKETS} opening brackets and {MAX_COMMAS} commas."
        raise RequestError(None, cause, status=413)
    try:
        return from_json(raw) if raw else None
    except ValueError as error:
        raise await asyncio.to_thread(_explained, raw, str(error)) from None


def _explained(raw: bytes, cause: str) -> RequestError:
    if cause.startswith("recursion limit"):
        return RequestError(None, f"The body is nested more than {MAX_DEPTH} deep.")
    with suppress(ValueError, RecursionError):
        if (field := _broken_text(json.loads(raw))) is not None:
            return RequestError(
                field.removeprefix(".") or None,
                "holds a lone surrogate. Text must be valid Unicode, with each escape from "
                "\\ud800 to \\udfff in a pair.",
            )
    return RequestError(None, f"The body is not valid JSON: {cause}.")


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

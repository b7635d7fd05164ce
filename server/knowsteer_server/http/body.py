"""Reading a request's JSON body, within limits."""

import asyncio
import json
import re
from contextlib import suppress
from typing import Any

from pydantic_core import from_json
from starlette.requests import Request

from knowsteer_common.errors import RequestError
from knowsteer_server.config import MAX_BODY

MAX_DEPTH = 200  # It is pydantic's.
# No other request moves while a body's values are made. These two bound their number.
MAX_BRACKETS, MAX_COMMAS = 250_000, 4_000_000
_SURROGATE = re.compile("[\ud800-\udfff]")


async def read_body(request: Request, seconds: float) -> bytes:
    too_large = RequestError(None, f"The body is over {MAX_BODY // 2**20} MB.", status=413)
    if int(request.headers.get("content-length", 0)) > MAX_BODY:
        raise too_large
    raw = bytearray()
    try:
        async with asyncio.timeout(seconds):
            async for chunk in request.stream():
                raw += chunk
                if len(raw) > MAX_BODY:
                    raise too_large
    except TimeoutError:
        cause = f"The body did not arrive in {seconds:g} seconds."
        raise RequestError(None, cause, status=408) from None
    return bytes(raw)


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

"""vLLM's complaints about a request. They keep their form, and gain OpenAI's code for length."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from fastapi.exceptions import RequestValidationError
from pydantic import ValidationError
from vllm.entrypoints.serve.engine.protocol import ErrorResponse
from vllm.entrypoints.serve.exception_handling.error_response import create_error_response
from vllm.exceptions import VLLMClientError

from knowsteer_common.errors import TOO_LONG, RequestError, shortened
from knowsteer_server.generation.events import Json
from knowsteer_server.generation.request import GenerationRequest
from knowsteer_server.http.responses import RelayedError

# vLLM has no code or class for this error, and words it in three ways.
_PAST_THE_CONTEXT = re.compile("maximum (context|model) length|greater than max_model_len")
_NO_ROOM = "max_tokens must be at least 1, got 0"  # It first cuts max_tokens to what fits.
_MOST_PROBLEMS = 20


def validated(kind: Any, body: Json) -> Any:
    """The body as one of vLLM's request classes, or the error that FastAPI would have raised."""
    try:
        return kind.model_validate(body)
    except ValidationError as error:
        found = error.errors(include_url=False, include_input=False)[:_MOST_PROBLEMS]
        problems = [
            p | {"loc": ("body", *map(_short, p["loc"])), "msg": _short(p["msg"])} for p in found
        ]
        raise RequestValidationError(problems) from None


def _short(part: str | int) -> str | int:
    return shortened(part, 500) if isinstance(part, str) else part


def relayed(error: Json) -> RelayedError:
    return RelayedError(error, TOO_LONG if _PAST_THE_CONTEXT.search(error["message"]) else None)


def raise_if_error(result: Any) -> Any:
    if isinstance(result, ErrorResponse):
        raise relayed(result.error.model_dump())
    return result


@contextmanager
def explained(request: GenerationRequest, context: int) -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError, VLLMClientError) as error:
        asked = request.body.get("max_completion_tokens", request.body.get("max_tokens"))
        if _NO_ROOM in str(error) and asked != 0:
            param = "messages" if request.chat else "prompt"
            cause = f"must leave room for one more token in a context of {context}."
            raise RequestError(param, cause, code=TOO_LONG) from None
        raise relayed(create_error_response(error).error.model_dump()) from None

"""A server's answers as objects: whole, streamed, or failed."""

import time
from collections.abc import Iterator
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any

import httpx
from pydantic import BaseModel, ConfigDict
from pydantic_core import from_json

from knowsteer_common.errors import KnowsteerError

Json = dict[str, Any]


class ServerError(KnowsteerError):
    """One request failed. `status` is None if no whole answer came."""

    def __init__(
        self, message: str, status: int | None = None, retry_after: float | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.retry_after = status, retry_after


class MissingReceiptError(KnowsteerError):
    """The server ignored `steering`, `scores` or `guard`, so its answers cannot be trusted."""


class _Scores(BaseModel):
    """A score that was not asked for, or could not be read, is None."""

    model_config = ConfigDict(extra="allow", frozen=True)
    known: float | None = None
    unknown: float | None = None

    def __getitem__(self, name: str) -> Any:
        """Any readout by its name, such as "profile:21/207"."""
        return (self.__dict__ | (self.model_extra or {}))[name]


class TokenScores(_Scores):
    index: int
    token: str
    offset: int | None = None
    epistemic: float | None = None
    entropy: float | None = None


class EntityScores(_Scores):
    text: str
    keen: float | None = None
    # Where "auto" found it: characters of one message's text.
    message: int | None = None
    start: int | None = None
    end: int | None = None


class Knowledge(BaseModel):
    risk: float | None = None
    entities: list[EntityScores] = []
    prompt_scores: list[TokenScores] = []


class GuardReport(BaseModel):
    """Whether the guard fired, which it does when `score` has a `value` over `threshold`."""

    triggered: bool
    action: str
    score: str
    value: float | None
    threshold: float
    entity: str | None


class ReceiptItem(BaseModel):
    """What was applied to one span. The source is under the keys that the request used."""

    model_config = ConfigDict(extra="allow", frozen=True)
    op: str
    layers: list[int]
    start: int
    end: int | None
    direction: str | None = None
    alpha: float | None = None
    at_load: bool = False


class Reply(BaseModel):
    """A chat's answer. From a stream, each holds only what its chunk added."""

    text: str
    reasoning: str
    refusal: str  # What OpenAI's `message.refusal` holds.
    tool_calls: list[Json]
    finish_reason: str | None
    token_scores: list[TokenScores]
    logprobs: list[float]
    knowledge: Knowledge | None
    steering: list[ReceiptItem]
    completion_tokens: int | None
    guard: GuardReport | None = None


def check_status(response: httpx.Response) -> None:
    if not response.is_success:
        raise ServerError(
            f"{response.url.copy_with(userinfo=b'')} gave {response.status_code}: "
            f"{response.text[:300]}",
            response.status_code,
            _seconds(response.headers.get("retry-after", "")),
        )


def _seconds(retry_after: str) -> float | None:
    """The header is a number of seconds, or a date."""
    with suppress(ValueError):
        return max(0.0, float(retry_after))
    with suppress(ValueError):
        return max(0.0, parsedate_to_datetime(retry_after).timestamp() - time.time())
    return None


def parse_json(raw: bytes) -> Json:
    with suppress(ValueError):
        if isinstance(body := from_json(raw), dict):
            return body
    raise ServerError(f"The answer is not a JSON object: {raw[:200]!r}", 200)


def parse_reply(raw: bytes) -> Reply:
    body = parse_json(raw)
    if body.get("error"):
        raise ServerError(f"The server failed: {str(body['error'])[:300]}")
    try:
        choice = body["choices"][0] if body["choices"] else {"delta": {}}
        message = choice["message"] if "message" in choice else choice["delta"]
        return Reply(
            text=message.get("content") or "",
            reasoning=message.get("reasoning") or message.get("reasoning_content") or "",
            refusal=message.get("refusal") or "",
            tool_calls=message.get("tool_calls") or [],
            finish_reason=choice.get("finish_reason"),
            token_scores=message.get("token_scores") or [],
            logprobs=[t["logprob"] for t in (choice.get("logprobs") or {}).get("content") or []],
            knowledge=body.get("knowledge"),
            guard=body.get("guard"),
            steering=body.get("steering") or [],
            completion_tokens=(body.get("usage") or {}).get("completion_tokens"),
        )
    except (LookupError, TypeError, AttributeError, ValueError):
        raise ServerError(f"The answer is not a chat completion: {raw[:200]!r}", 200) from None


def parse_knowledge(raw: bytes) -> Knowledge:
    with suppress(ValueError):
        if "risk" in (body := parse_json(raw)):
            return Knowledge.model_validate(body)
    raise ServerError(f"The answer is not a knowledge check: {raw[:200]!r}", 200)


def with_receipt(reply: Reply, request: Json) -> Reply:
    """Other servers, and some gateways, ignore fields that they do not know."""
    if sum(not item.at_load for item in reply.steering) < len(request.get("steering") or []):
        missing = "a steering receipt, so it did not steer"
    elif (request.get("scores") or request.get("prompt_scores")) and reply.knowledge is None:
        missing = "the scores that were asked for"
    elif request.get("guard") and reply.guard is None:
        missing = "the guard's report, so it was not guarded"
    else:
        return reply
    raise MissingReceiptError(
        f"The server answered without {missing}. "
        "Is it a knowsteer server, with no gateway dropping fields?"
    )


class Events:
    """A stream's bytes, cut into replies. httpx's own lines also end at U+2028, inside text."""

    def __init__(self, request: Json) -> None:
        self._request, self._rest = request, b""
        self._begun = self._finished = False

    def feed(self, data: bytes) -> Iterator[Reply]:
        *lines, self._rest = (self._rest + data).split(b"\n")
        for line in lines:
            if line.startswith(b"data:") and (payload := line[5:].strip()) != b"[DONE]":
                reply = parse_reply(payload)
                yield reply if self._begun else with_receipt(reply, self._request)
                self._begun, self._finished = True, self._finished or bool(reply.finish_reason)

    def close(self) -> None:
        if not self._finished:
            raise ServerError("The stream ended before the answer did.")

"""A server's answers as objects: whole, streamed, or failed."""

import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any

import httpx
from pydantic import BaseModel, ConfigDict
from pydantic_core import from_json

from knowsteer_common.errors import KnowsteerError

Json = dict[str, Any]
PLACE = ("index", "token", "offset")  # What a token has beside its scores.
_OF_CLAIMS = ("claims", "sentences", "answer_risk", "steered")
_GUARD, _CLAIMS = "the guard's report, so it was not guarded", "the claims that were asked for"
_SENTENCES = "sentences, so it may not have read the documents"


class ServerError(KnowsteerError):
    """One request failed. `status` is None if no whole answer came."""

    def __init__(
        self, message: str, status: int | None = None, retry_after: float | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.retry_after = status, retry_after


class MissingReceiptError(KnowsteerError):
    """The server ignored one of knowsteer's fields, so its answers cannot be trusted."""


class _Scores(BaseModel, Mapping[str, Any]):
    """A score that was not asked for, or could not be read, is None.

    As a mapping it has the fields that the server sent, so pandas takes a list of them as a table.
    """

    model_config = ConfigDict(extra="allow", frozen=True)

    def __iter__(self) -> Iterator[str]:  # type: ignore[override]
        sent = (name for name in type(self).model_fields if name in self.model_fields_set)
        return iter([*sent, *(self.model_extra or ())])

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __contains__(self, name: object) -> bool:
        return name in [*self]

    def __getitem__(self, name: str) -> Any:
        """Any readout by its name, such as "my_sae/207"."""
        return (self.__dict__ | (self.model_extra or {}))[name]


class TokenScores(_Scores):
    index: int
    token: str
    offset: int | None = None
    known: float | None = None
    unknown: float | None = None
    epistemic: float | None = None
    entropy: float | None = None


class EntityScores(_Scores):
    text: str
    known: float | None = None
    unknown: float | None = None
    keen: float | None = None
    # Where "auto" found it: characters of one message's text.
    message: int | None = None
    start: int | None = None
    end: int | None = None


class Knowledge(BaseModel):
    risk: float | None = None
    answerable: float | None = None  # None where the prompt has no documents or earlier turns.
    steered: bool = False  # Whether the request's steering moved these readings.
    warnings: list[str] = []
    entities: list[EntityScores] = []
    prompt_scores: list[TokenScores] = []


class Claim(BaseModel):
    """A name, number or date in an answer, and the chance that it is wrong."""

    index: int
    text: str
    start: int | None  # In characters of the answer. None in a tool call's arguments.
    end: int | None
    risk: float | None
    tool_call: int | None = None


class Source(BaseModel):
    """A passage that a sentence rests on: characters of one document, or of one message."""

    document: int | None = None
    message: int | None = None
    start: int
    end: int
    text: str


class Sentence(BaseModel):
    """Characters of the answer, with their risk and their sources, best first.

    The risk is the chance that the evidence does not support it if the `basis` is "documents", and
    that it is false if "memory". Under "none", it was taken for fiction or small talk.
    """

    start: int
    end: int
    risk: float | None
    basis: str | None
    sources: list[Source] = []


class FiredClaim(BaseModel):
    """The claim that fired a guard. Only its risk is told if its sentence was withheld."""

    text: str | None = None
    start: int | None = None
    end: int | None = None
    risk: float | None = None


class GuardReport(BaseModel):
    """Whether the guard fired: if `score` has a `value` over `threshold`, or cannot be read."""

    triggered: bool
    reason: str | None = None  # If it fired: "risk" or "unreadable".
    action: str
    score: str
    value: float | None
    threshold: float
    entity: str | None = None
    on: str = "prompt"
    basis: str | None = None  # Of the sentence that `value` is the risk of.
    claim: FiredClaim | None = None
    retries: int = 0  # Sentences that were sampled again.
    abstained: bool = False


class AnswerCheck(BaseModel):
    """The risks in an answer that the server only read."""

    claims: list[Claim]
    sentences: list[Sentence] = []
    answer_risk: float | None
    knowledge: Knowledge | None = None
    token_scores: list[TokenScores] = []
    guard: GuardReport | None = None
    system_fingerprint: str | None = None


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
    when: Json | None = None  # The item's condition, with the `value` that was read for it.
    applied: bool = True


class Reply(BaseModel):
    """A chat's answer. From a stream, each holds only what its chunk added."""

    text: str
    reasoning: str = ""
    refusal: str = ""  # What OpenAI's `message.refusal` holds.
    tool_calls: list[Json] = []
    finish_reason: str | None = None
    token_scores: list[TokenScores] = []
    logprobs: list[float] = []
    knowledge: Knowledge | None = None
    steering: list[ReceiptItem] = []
    completion_tokens: int | None = None
    guard: GuardReport | None = None
    claims: list[Claim] = []
    sentences: list[Sentence] = []
    answer_risk: float | None = None
    steered: bool = False  # Whether the request's steering moved those risks.
    system_fingerprint: str | None = None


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
            system_fingerprint=body.get("system_fingerprint"),
            steering=body.get("steering") or [],
            completion_tokens=(body.get("usage") or {}).get("completion_tokens"),
            **{key: message[key] for key in _OF_CLAIMS if key in message},
        )
    except (LookupError, TypeError, AttributeError, ValueError):
        raise ServerError(f"The answer is not a chat completion: {raw[:200]!r}", 200) from None


def parse_knowledge(raw: bytes) -> Knowledge:
    with suppress(ValueError):
        if "risk" in (body := parse_json(raw)):
            return Knowledge.model_validate(body)
    raise ServerError(f"The answer is not a knowledge check: {raw[:200]!r}", 200)


def parse_check(raw: bytes) -> AnswerCheck:
    with suppress(ValueError):
        return AnswerCheck.model_validate(parse_json(raw))
    raise ServerError(f"The answer is not a list of claims: {raw[:200]!r}", 200)


def with_receipt(reply: Reply, request: Json) -> Reply:
    """Other servers, and some gateways, ignore fields that they do not know."""
    _check_opening(reply, request)
    if missing := _owed(request) - _given(reply):
        raise _missing(*missing)
    return reply


def _check_opening(reply: Reply, request: Json) -> None:
    """What even a stream's first chunk must show, so that no unguarded text is handed on."""
    if sum(not item.at_load for item in reply.steering) < len(request.get("steering") or []):
        raise _missing("a steering receipt, so it did not steer")
    if reply.knowledge is None and (request.get("scores") or request.get("prompt_scores")):
        raise _missing("the scores that were asked for")
    if reply.knowledge is None and reply.guard is None and request.get("guard") is not None:
        raise _missing(_GUARD)


def _owed(request: Json) -> set[str]:
    """What a stream can bring as late as its last chunk."""
    owed = {_GUARD: request.get("guard") is not None, _CLAIMS: request.get("claims")}
    owed[_SENTENCES] = request.get("claims") and request.get("documents")
    return {what for what, asked in owed.items() if asked}


def _given(reply: Reply) -> set[str]:
    given = {_GUARD} if reply.guard else set()
    # A guard on the prompt may have left no answer to score.
    if "answer_risk" in reply.model_fields_set or (reply.guard and reply.guard.triggered):
        given.add(_CLAIMS)
    return given | ({_SENTENCES} if "sentences" in reply.model_fields_set else set())


def _missing(*what: str) -> MissingReceiptError:
    return MissingReceiptError(
        f"The server answered without {', and without '.join(sorted(what))}. "
        "Is it a knowsteer server, with no gateway dropping fields?"
    )


class Events:
    """A stream's bytes, cut into replies. httpx's own lines also end at U+2028, inside text."""

    def __init__(self, request: Json) -> None:
        self._request, self._rest, self._owed = request, b"", _owed(request)
        self._begun = self._finished = False

    def feed(self, data: bytes) -> Iterator[Reply]:
        *lines, self._rest = (self._rest + data).split(b"\n")
        for line in lines:
            if line.startswith(b"data:") and (payload := line[5:].strip()) != b"[DONE]":
                reply = parse_reply(payload)
                if not self._begun:
                    _check_opening(reply, self._request)
                self._owed -= _given(reply)
                yield reply
                self._begun, self._finished = True, self._finished or bool(reply.finish_reason)

    def close(self) -> None:
        if not self._finished:
            raise ServerError("The stream ended before the answer did.")
        if self._owed:
            raise _missing(*self._owed)

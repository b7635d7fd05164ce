"""What to send to each route, and how to read its answer. Both clients make these calls."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypedDict, TypeVar, Unpack

from knowsteer_client.replies import (
    AnswerCheck,
    Json,
    Knowledge,
    Reply,
    ServerError,
    parse_check,
    parse_json,
    parse_knowledge,
    parse_reply,
    with_receipt,
)
from knowsteer_common.errors import KnowsteerError

CHAT = "chat/completions"

Messages = str | Sequence[Mapping[str, Any]]  # A text stands for one user message.
Entities = Sequence[str | Mapping[str, int]]  # Or "auto".
Documents = str | Sequence[str | Mapping[str, str]]  # A text stands for one document.
T = TypeVar("T")


class Evidence(TypedDict, total=False):
    documents: Documents
    grounded: bool  # Whether a sentence is held to the evidence, or to the model's memory.


class Options(Evidence, total=False):
    steering: Sequence[Mapping[str, Any]]
    entities: Entities
    guard: Mapping[str, Any]
    claims: bool
    scores: bool | Sequence[str]
    prompt_scores: bool
    max_tokens: int
    temperature: float
    seed: int
    logprobs: bool
    extra: Mapping[str, Any]  # Any other field of the request, `model` included.


@dataclass(frozen=True)
class Call(Generic[T]):
    method: str
    path: str
    parse: Callable[[bytes], T]
    body: Json | None = None
    names_model: bool = False  # Whether the client adds its model, if the body has none.


def turns(messages: Messages) -> list[Mapping[str, Any]]:
    return [{"role": "user", "content": messages}] if isinstance(messages, str) else [*messages]


def body_of(messages: Messages, options: Options) -> Json:
    body: Json = {"messages": turns(messages), **options}
    body |= body.pop("extra", {})
    if isinstance(body.get("documents"), str):
        body["documents"] = [body["documents"]]
    if body.get("n", 1) != 1:
        raise KnowsteerError("This client reads one choice. For n above 1, use `openai`.")
    return body


def _first_model(raw: bytes) -> str:
    try:
        return str(parse_json(raw)["data"][0]["id"])
    except (LookupError, TypeError):
        raise ServerError("The server lists no model, so name one.", 200) from None


FIRST_MODEL = Call("GET", "models", _first_model)


def profile() -> Call[Json]:
    """The directions, readouts and SAEs that a request can name."""
    return Call("GET", "profile", parse_json)


def chat(messages: Messages, **options: Unpack[Options]) -> Call[Reply]:
    body = body_of(messages, options)
    return Call(
        "POST", CHAT, lambda raw: with_receipt(parse_reply(raw), body), body, names_model=True
    )


def knowledge(
    messages: Messages, entities: Entities = "auto", **evidence: Unpack[Evidence]
) -> Call[Knowledge]:
    """The risk of a wrong answer, and each name's scores, with nothing generated."""
    body = body_of(messages, {"entities": entities, "extra": evidence})
    return Call("POST", "knowledge", parse_knowledge, body, names_model=True)


def claims(
    messages: Messages,
    answer: str | None = None,
    *,
    extra: Mapping[str, Any] | None = None,
    **evidence: Unpack[Evidence],
) -> Call[AnswerCheck]:
    """The risks in an answer that exists already: `answer`, or else the last message."""
    last = [] if answer is None else [{"role": "assistant", "content": answer}]
    body = body_of([*turns(messages), *last], {"extra": {**evidence, **(extra or {})}})
    return Call("POST", "claims", parse_check, body, names_model=True)

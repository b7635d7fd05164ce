"""Writing documents and tool results into a chat, where its template would drop them."""

from collections.abc import Sequence
from itertools import groupby
from json import dumps
from typing import Any, NamedTuple

from knowsteer.steering.prompt import Message, message_text
from knowsteer_common.spec import Document

MARK = "knowsteer_trial"
# Without this, a small model often goes on with a "Document 2" of its own.
_THEN = "Using the text above, reply to this:"
QUESTION: Message = {"role": "user", "content": "?"}


def tool_turns(name: str, arguments: Any, result: str) -> list[Message]:
    """A call and its result. Mistral's templates take only ids of nine characters."""
    call = {"id": "a" * 9, "type": "function", "function": {"name": name, "arguments": arguments}}
    return [
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": result, "tool_call_id": call["id"]},
    ]


# A template shows what it is given if the mark is in the prompt that it makes of these.
TRIAL_DOCUMENTS = [{"title": "?", "text": MARK}]


def trial_results(arguments: Any) -> list[Message]:
    return [QUESTION, *tool_turns("f", arguments, MARK)]


class Shows(NamedTuple):
    """What one chat template writes by itself."""

    documents: bool
    results: bool

    def prepared(
        self, messages: Sequence[Message], documents: Sequence[Document]
    ) -> tuple[list[Message], dict[str, Any]]:
        """The messages for the template, and its `documents` if it is to write them."""
        turns, given = list(messages), {}
        if documents and self.documents:
            given = {"documents": [each.model_dump() for each in documents]}
        elif documents:
            turns = _with_documents(turns, documents)
        return turns if self.results or not has_results(turns) else _in_words(turns), given


def has_results(messages: Sequence[Message]) -> bool:
    return any(message.get("role") in ("tool", "function") for message in messages)


def listed(documents: Sequence[Document]) -> str:
    def written(number: int, document: Document) -> str:
        heading = f"Document {number}" + (f": {document.title}" if document.title else "")
        more = (f"{key}: {value}" for key, value in (document.model_extra or {}).items())
        return "\n".join([heading, *more, document.text.strip()])

    return "\n\n".join(written(*each) for each in enumerate(documents, 1))


def _with_documents(messages: list[Message], documents: Sequence[Document]) -> list[Message]:
    """They open the last user message, so earlier turns stay as they were, and stay cached."""
    text, roles = listed(documents), [message.get("role") for message in messages]
    if "user" not in roles:
        at = next((i for i, role in enumerate(roles) if role == "assistant"), len(roles))
        return [*messages[:at], {"role": "user", "content": text}, *messages[at:]]
    asking = messages[at := len(roles) - 1 - roles[::-1].index("user")]
    # Text parts become one text, so that the prompt is the same however the message was written.
    own = asking.get("content")
    others = (
        [p for p in own if isinstance(p, dict) and "text" not in p] if isinstance(own, list) else []
    )
    content: Any = f"{text}\n\n{_THEN} {message_text(asking)}"
    content = [*others, {"type": "text", "text": content}] if others else content
    return [*messages[:at], asking | {"content": content}, *messages[at + 1 :]]


def _in_words(messages: list[Message]) -> list[Message]:
    """The user says the results, in one turn."""

    def worded(message: Message) -> str:
        calls = [call.get("function") for call in message.get("tool_calls") or ()]
        lines = [message_text(message), *(dumps(call, ensure_ascii=False) for call in calls)]
        return "\n".join(filter(None, lines))

    turns = groupby(messages, lambda each: "user" if has_results([each]) else each["role"])
    return [{"role": role, "content": "\n\n".join(map(worded, turn))} for role, turn in turns]

"""Reading a log of replies that exist already: tables, JSON Lines and lists of messages."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from knowsteer_client.evaluation.labels import label_of
from knowsteer_client.evaluation.summary import counted
from knowsteer_client.replies import Json
from knowsteer_common import tables
from knowsteer_common.errors import KnowsteerError
from knowsteer_common.grading import Verdict
from knowsteer_common.questions import COLUMNS, Question, question_of, read_fields
from knowsteer_common.reasoning import without_reasoning

_ROLES = {"human": "user", "gpt": "assistant", "ai": "assistant", "developer": "system"}


class Logged(Question):
    """A question, with the reply that it got."""

    reply: str
    finish_reason: str | None = None
    verdict: Verdict | None = None  # As the log gives it.
    messages: list[Json] = []  # The whole prompt, where the log has it, with any tool calls.

    def prompt(self) -> list[Json]:
        return self.messages or super().prompt()


@dataclass(frozen=True)
class Log:
    paths: Sequence[Path]
    limit: int | None = None  # Rows from the top of each file.
    columns: Mapping[str, str] = field(default_factory=dict)

    def __iter__(self) -> Iterator[Logged]:
        for path in self.paths:
            read = skipped = 0
            for place, row in read_fields(path, self.limit, self.columns, COLUMNS):
                with tables.located(place):
                    logged = _logged(row)
                read, skipped = read + 1, skipped + (logged is None)
                yield from [logged] if logged else []
            if read == skipped:
                raise KnowsteerError(
                    f"{path} has no replies. Name their column with --column reply=NAME. A file of "
                    "questions alone goes with --questions."
                )
            if skipped:
                print(f"Left out: {counted(skipped, 'row')} with no reply.", file=sys.stderr)


def _logged(row: Json) -> Logged | None:
    """None if the row has no reply, as after an error or a call of a tool."""
    reply, finish_reason = _reply(row.get("reply"))
    messages = _chat(row.get("messages"))
    if "messages" in row and not messages:
        raise KnowsteerError("messages must be a list of objects with a role and a content.")
    if not messages and (messages := _chat(row.get("question"))):
        del row["question"]
    if messages and messages[-1]["role"] == "assistant":
        last = text_of(messages.pop())
        if reply and reply.split() != last.split():
            raise KnowsteerError("the reply and the last message differ. Drop one: --column reply=")
        reply = last
    if not (reply := without_reasoning(reply).strip().replace("\r\n", "\n")):
        return None

    question = question_of(_question_in(messages) | row if messages else row)
    if "system" in row and not any(turn["role"] == "system" for turn in question.history):
        question.history.insert(0, system := {"role": "system", "content": str(row["system"])})
        messages = messages and [system, *messages]
    if question.abstain is None and question.context and str(row.get("answers")) == "[]":
        question.abstain = True
    if not question.entity_as_written():
        question.entity = None
    return Logged(
        **dict(question),
        reply=reply,
        finish_reason=row.get("finish_reason", finish_reason),
        verdict=label_of(row, reply),
        messages=_with_context(messages, question.context),
    )


def _reply(cell: Any) -> tuple[str, str | None]:
    """The text and its finish_reason, from a text, a message or OpenAI's whole response."""
    try:
        match tables.unpacked(cell):
            case {"choices": [choice, *_]}:
                return text_of(choice["message"]), choice.get("finish_reason")
            case {"role": "assistant"} as message:
                return text_of(message), None
            case None | {"error": _} if not isinstance(cell, str):
                return "", None
    except (LookupError, TypeError, AttributeError):
        pass
    if isinstance(cell, dict | list):
        raise KnowsteerError("reply must be a text, a message or a chat completion.")
    return str(cell), None


def _chat(cell: Any) -> list[Json]:
    value = tables.unpacked(cell)
    turns = value.get("messages") if isinstance(value, dict) else value
    return [*map(_message, turns)] if turns and tables.is_chat(turns) else []


def _message(turn: Json) -> Json:
    role = str(turn.get("role", turn.get("from"))).strip().lower()
    of_tools = {key: turn[key] for key in ("tool_calls", "tool_call_id") if turn.get(key)}
    content = turn.get("content", turn.get("value"))
    return {"role": _ROLES.get(role, role), "content": content or "", **of_tools}


def text_of(message: Json) -> str:
    if isinstance(content := message.get("content") or "", list):
        return "\n".join(str(p.get("text", "") if isinstance(p, dict) else p) for p in content)
    return str(content)


def _last_question(messages: list[Json]) -> int:
    if not (asked := [index for index, turn in enumerate(messages) if turn["role"] == "user"]):
        raise KnowsteerError("messages has none from the user.")
    return asked[-1]


def _question_in(messages: list[Json]) -> Json:
    last = _last_question(messages)
    history = [{"role": turn["role"], "content": text_of(turn)} for turn in messages[:last]]
    return {"question": text_of(messages[last]), "history": history}


def _with_context(messages: list[Json], context: str | None) -> list[Json]:
    """Some logs keep the documents beside the messages, and others in them too."""
    said = " ".join(" ".join(map(text_of, messages)).split())
    if not (messages and context) or " ".join(context.splitlines()[0].split()) in said:
        return messages
    last = _last_question(messages)
    asked = {"role": "user", "content": f"{context}\n\n{text_of(messages[last])}"}
    return [*messages[:last], asked, *messages[last + 1 :]]

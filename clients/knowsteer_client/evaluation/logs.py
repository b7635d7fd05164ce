"""Reading a log of replies that exist already: tables, JSON Lines and lists of messages."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from knowsteer_client.evaluation.summary import counted
from knowsteer_client.replies import Json
from knowsteer_client.terminal import printable, write
from knowsteer_common import tables
from knowsteer_common.errors import KnowsteerError, listing
from knowsteer_common.grading import VERDICTS, Verdict
from knowsteer_common.questions import (
    COLUMNS,
    Question,
    Truth,
    filled_rows,
    is_chat,
    located,
    question_of,
)
from knowsteer_common.refusal import without_reasoning

# For each field, the first of these columns that a file has and no earlier field took. So `answer`
# is the reply, as in Ragas and HaluEval, unless another column is.
_NAMES = {
    "messages": "messages conversation conversations",
    "question": "question user_input query prompt instruction input user_message request",
    "reply": "reply response output actual_output completion generated_answer model_answer "
    "prediction assistant assistant_message answer",
    "answers": "answers ground_truths ground_truth reference expected_output expected "
    "expected_answer gold gold_answer correct_answer possible_answers answer",
    "context": "context contexts retrieved_contexts retrieval_context documents passage knowledge",
    "system": "system system_prompt",
    "correct": "correct is_correct faithful grounded supported",
    "wrong": "wrong incorrect hallucination hallucinated is_hallucination",
    "verdict": "verdict human_label label grade",
    "finish_reason": "finish_reason",
}
_COLUMNS = {name: text.split() for name, text in _NAMES.items()} | {
    name: [*columns] for name, columns in COLUMNS.items() if name not in _NAMES
}
_RIGHT = "right pass passed good ok accurate faithful supported grounded up thumbs_up"
_WRONG = (
    "incorrect fail failed bad inaccurate unfaithful unsupported ungrounded hallucination "
    "hallucinated down thumbs_down"
)
_SYNONYMS: dict[Verdict, list[str]] = {"correct": _RIGHT.split(), "wrong": _WRONG.split()}
_VERDICTS = {word: each for each in VERDICTS for word in (each, *_SYNONYMS.get(each, ()))}
_ROLES = {"human": "user", "gpt": "assistant", "ai": "assistant", "developer": "system"}
_TRUTH = TypeAdapter[bool](Truth)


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
        named = {name: tables.column_name(column) for name, column in self.columns.items()}
        if unknown := named.keys() - _COLUMNS.keys():
            raise KnowsteerError(
                f"--column: {listing(unknown)} is no field of {listing(_COLUMNS)}."
            )
        for path in self.paths:
            yield from self._read(path, named)

    def _read(self, path: Path, named: Mapping[str, str]) -> Iterator[Logged]:
        asks = {named.get(key, name) for key in ("messages", "question") for name in _COLUMNS[key]}
        # Columns are chosen for the whole file, so that an empty cell cannot change their meaning.
        present = {column for _, row in filled_rows(path, asks) for column in row}
        chosen, read, skipped = _choose(path, present, named), 0, 0
        for place, row in islice(filled_rows(path, asks), self.limit):
            with located(place):
                logged = _logged({key: row[name] for key, name in chosen.items() if name in row})
            read, skipped = read + 1, skipped + (logged is None)
            yield from [logged] if logged else []
        if read == skipped:
            raise KnowsteerError(
                f"{path} has no replies. Name their column with --column reply=NAME, or give the "
                "file as --questions to have the server answer."
            )
        used = ", ".join(f"{key}={name}" for key, name in chosen.items())
        unused = listing(present - {*chosen.values()})
        left_out = f" Left out: {counted(skipped, 'row')} with no reply." if skipped else ""
        write(printable(f"{path}: read as {used}. Not used: {unused}.{left_out}\n"), sys.stderr)


def _choose(path: Path, present: set[str], named: Mapping[str, str]) -> dict[str, str]:
    """The column of each field that the file has."""
    if missing := {*named.values()} - present - {""}:
        raise KnowsteerError(f"{path} has nothing in {listing(missing)}, only {listing(present)}.")
    chosen = dict(named)
    for key, columns in _COLUMNS.items():
        free = present - {*chosen.values()}
        if key == "reply" and chosen["messages"]:
            free -= {"answer"}  # A chat can hold its own reply, so this is the accepted one.
        if key == "verdict" and (chosen["correct"] or chosen["wrong"]):
            continue
        chosen.setdefault(key, next((column for column in columns if column in free), ""))
    return {key: column for key, column in chosen.items() if column}


def _logged(row: Json) -> Logged | None:
    """None if the row has no reply, as after an error or a call of a tool."""
    reply, finish_reason = _reply(row.get("reply"))
    messages = _chat(row.get("messages"))
    if "messages" in row and not messages:
        raise KnowsteerError("messages must be a list of objects with a role and a content.")
    if not messages and (messages := _chat(row.get("question"))):
        del row["question"]
    if messages and messages[-1]["role"] == "assistant":
        last = _text(messages.pop())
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
        verdict=_verdict(row),
        messages=_with_context(messages, question.context),
    )


def _nested(cell: Any) -> Any:
    """A table's cell holds a list or an object as text."""
    return (tables.nested_in(cell) or cell) if isinstance(cell, str) else cell


def _reply(cell: Any) -> tuple[str, str | None]:
    """The text and its finish_reason, from a text, a message or OpenAI's whole response."""
    try:
        match _nested(cell):
            case {"choices": [choice, *_]}:
                return _text(choice["message"]), choice.get("finish_reason")
            case {"role": "assistant"} as message:
                return _text(message), None
            case None | {"error": _} if not isinstance(cell, str):
                return "", None
    except (LookupError, TypeError, AttributeError):
        pass
    if isinstance(cell, dict | list):
        raise KnowsteerError("reply must be a text, a message or a chat completion.")
    return str(cell), None


def _chat(cell: Any) -> list[Json]:
    value = _nested(cell)
    turns = value.get("messages") if isinstance(value, dict) else value
    return [*map(_message, turns)] if turns and is_chat(turns) else []


def _message(turn: Json) -> Json:
    role = str(turn.get("role", turn.get("from"))).strip().lower()
    of_tools = {key: turn[key] for key in ("tool_calls", "tool_call_id") if turn.get(key)}
    content = turn.get("content", turn.get("value"))
    return {"role": _ROLES.get(role, role), "content": content or "", **of_tools}


def _text(message: Json) -> str:
    if isinstance(content := message.get("content") or "", list):
        return "\n".join(str(p.get("text", "") if isinstance(p, dict) else p) for p in content)
    return str(content)


def _last_question(messages: list[Json]) -> int:
    if not (asked := [index for index, turn in enumerate(messages) if turn["role"] == "user"]):
        raise KnowsteerError("messages has none from the user.")
    return asked[-1]


def _question_in(messages: list[Json]) -> Json:
    last = _last_question(messages)
    history = [{"role": turn["role"], "content": _text(turn)} for turn in messages[:last]]
    return {"question": _text(messages[last]), "history": history}


def _with_context(messages: list[Json], context: str | None) -> list[Json]:
    """Some logs keep the documents beside the messages, and others in them too."""
    said = " ".join(" ".join(map(_text, messages)).split())
    if not (messages and context) or " ".join(context.splitlines()[0].split()) in said:
        return messages
    last = _last_question(messages)
    asked = {"role": "user", "content": f"{context}\n\n{_text(messages[last])}"}
    return [*messages[:last], asked, *messages[last + 1 :]]


def _verdict(row: Json) -> Verdict | None:
    given = {_verdict_in(key, row[key]) for key in ("verdict", "correct", "wrong") if key in row}
    if len(given := given - {"ungraded"}) > 1:
        raise KnowsteerError(f"its labels disagree: {listing(given)}. Drop one with --column.")
    return given.pop() if given else None


def _verdict_in(key: str, cell: object) -> Verdict:
    if (word := tables.column_name(str(cell))) in _VERDICTS:
        return _VERDICTS[word]
    if key == "verdict":
        raise KnowsteerError(
            f"cannot tell if the label {cell!r} means correct or wrong. If 1, true or yes means "
            "correct, give --column correct=NAME, and if it means wrong, --column wrong=NAME. To "
            "leave the column out, give --column verdict=."
        )
    try:
        return "correct" if _TRUTH.validate_python(cell) == (key == "correct") else "wrong"
    except ValidationError:
        raise KnowsteerError(f"{key}: {cell!r} is none of true, false, yes, no, 1 and 0.") from None

"""The one reader of question files and logs: our own, published sets, and other tools' exports."""

import random
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict

from knowsteer_common import tables
from knowsteer_common.entities import Entity, answers_in, attributes_of
from knowsteer_common.errors import KnowsteerError, listing
from knowsteer_common.wording import ask, wording
from knowsteer_common.words import MID_WORD

# Each field takes the first of its columns that a file has and no earlier field took. So `answer`
# is a log's reply, as in Ragas and HaluEval, unless another column is.
COLUMNS = {
    "messages": "messages conversation conversations",
    "question": "question user_input query prompt instruction input user_message request problem",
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
    "entity": "entity subject subj",
    "type": "type",
    "relation": "relation prop",
    "label": "label",
    "history": "history",
    "abstain": "abstain should_abstain is_impossible",
}
_ANSWER_KEYS = ("value", "aliases", "text")  # Of the objects in TriviaQA and SQuAD.
_FLATTENED = [f"{name}.{key}" for name in ("answer", "answers") for key in _ANSWER_KEYS]
Fields = dict[str, Any]

# pandas writes 1.0 for 1 in a column that has gaps.
Truth = Annotated[bool, BeforeValidator(lambda cell: str(cell).strip().removesuffix(".0"))]


class Question(BaseModel):
    model_config = ConfigDict(str_strip_whitespace=True, coerce_numbers_to_str=True)
    question: str
    entity: str | None = None
    type: str | None = None  # The relation, if the file gives no type.
    relation: str | None = None
    answers: list[str] = []
    label: str | None = None
    context: str | None = None
    history: list[dict[str, str]] = []  # Earlier messages.
    abstain: Truth | None = None  # Whether the right reply is to give no answer.
    made: bool = False  # By --situations, and so not from a file.

    def message(self) -> dict[str, str]:
        text = f"{self.context}\n\n{self.question}" if self.context else self.question
        return {"role": "user", "content": text}

    def prompt(self) -> list[dict[str, Any]]:
        return [*self.history, self.message()]

    def entity_as_written(self) -> str | None:
        """Its spelling as whole words of the question or the history, if it is there.

        The server matches letter case and spacing exactly, which a spreadsheet's columns may not.
        """
        said = "\n".join([self.question, *(turn.get("content", "") for turn in self.history)])
        name = self.entity or ""
        found = [
            match[0]
            for match in re.finditer(r"\s+".join(map(re.escape, name.split())), said, re.IGNORECASE)
            if not any(MID_WORD.match(said, edge) for edge in match.span())
        ]
        return name if name in found else next(iter(found), None)


def read_questions(
    paths: Sequence[Path],
    limit: int | None = None,
    columns: Mapping[str, str] | None = None,
    check: Callable[[Question], None] = lambda question: None,
) -> Iterator[Question]:
    """Up to `limit` rows from the top of each file, one at a time.

    `columns` names the column of a field, or with "" leaves the field out. What `check` raises is
    reported with the row's place.
    """
    fields = {field: names for field, names in COLUMNS.items() if field in Question.model_fields}
    for path in paths:
        for place, row in read_fields(path, limit, columns or {}, fields):
            with tables.located(place):
                check(question := question_of(row))
            yield question


def distinct(questions: Iterable[Question]) -> list[Question]:
    """Without the rows that repeat an earlier one in every field."""
    first: dict[str, Question] = {}
    for question in questions:
        first.setdefault(question.model_dump_json().casefold(), question)
    return list(first.values())


def read_fields(
    path: Path,
    limit: int | None,
    columns: Mapping[str, str],
    fields: Mapping[str, str],
    *,
    cells: bool = False,
) -> Iterator[tuple[str, Fields]]:
    """Each row's place and its `fields`. It ends by saying which columns it took, if in doubt.

    `fields` is a part of COLUMNS. With `cells`, that key holds the whole row but for its question.
    """
    named = {field: tables.column_name(name) for field, name in columns.items()}
    if unknown := named.keys() - {*fields}:
        raise KnowsteerError(f"--column: {listing(unknown)} is no field of {listing(fields)}.")
    wanted = {field: named.get(field, fields[field]).split() for field in fields}
    asks, is_log = {*wanted["question"], *wanted.get("messages", ())}, "reply" in fields

    def is_header(names: set[str]) -> bool:
        return bool(names & asks) or {"type", "name"} <= names

    def rows(most: int | None) -> Iterator[tuple[str, Fields]]:
        needed = "a column named question (or named by --column question=NAME)"
        for place, row in islice(tables.rows(path, is_header, needed), most):
            with tables.located(place):
                kept = {name: row[name] for name in named.values() if name in row}
                yield place, row if is_log or cells else _published(row, asks) | kept

    # Columns are chosen for the whole file, so that an empty cell cannot change their meaning.
    if not (shapes := {frozenset(row) for _, row in rows(None if is_log else limit)}):
        raise KnowsteerError(f"{path} has no questions.")
    present = set[str]().union(*shapes)
    if missing := {*named.values()} - present - {""}:
        raise KnowsteerError(f"{path} has nothing in {listing(missing)}, only {listing(present)}.")
    chosen, in_table = _choose(wanted, named, shapes), tables.is_table(path)
    count, doubtful = 0, list[str]()
    for place, row in rows(limit):
        found = {field: row[name] for field, name in chosen if name in row}
        if isinstance(cell := tables.unpacked(found.get("answers")), str):
            if cell.startswith("[") or (";" in cell and "|" not in cell):
                doubtful.append(f"{place}: answers: {cell[:80]!r}")
            with tables.located(place):
                found["answers"] = answers_in("answers", cell, in_table=in_table)
        count += "answers" in found
        if cells:
            found["cells"] = {key: row[key] for key in row if ("question", key) not in chosen}
        yield place, found

    advice = 'Put | between answers, or write a list such as ["a", "b"].'
    if len(doubtful) > max(1, count / 4):  # So many are a habit of the file's author.
        raise KnowsteerError(f"{doubtful[0]} could be one answer or several. {advice}")
    if doubtful:
        print(
            f"{doubtful[0]} was read as one answer, as were any like it. {advice}", file=sys.stderr
        )
    unused = present - {name for _, name in chosen} - {"id"}
    lacking = unused and not count and wanted.get("answers") and not is_log
    others = present & set[str]().union(*wanted.values()) - {*fields, *named.values()}
    if is_log or lacking or (others & unused if cells else others):
        used = ", ".join(f"{field}={name}" for field, name in chosen)
        advice = " If one holds the answers, give --column answers=NAME." if lacking else ""
        print(f"{path}: read as {used}. Not used: {listing(unused)}.{advice}", file=sys.stderr)


def _choose(
    wanted: Mapping[str, list[str]], named: Mapping[str, str], shapes: set[frozenset[str]]
) -> list[tuple[str, str]]:
    """Each field with its column. `shapes` are the sets of columns that rows fill."""
    chosen = [(field, name) for field, name in named.items() if name]
    for field, name in [(key, name) for key, names in wanted.items() for name in names]:
        filled, taken = {each for each, _ in chosen}, {each for _, each in chosen}
        # Files that were joined can name a field in two ways, but never in one row.
        beside = set[str]().union(*(shape for shape in shapes if name in shape))
        if not beside or any((field, other) in chosen for other in beside):
            continue
        if name in taken and field != "relation":  # A relation can serve as the type too.
            continue
        if field == "verdict" and filled & {"correct", "wrong"}:
            continue
        # A chat can hold its own reply, so then `answer` is the accepted one.
        if (field, name) != ("reply", "answer") or not filled & {"messages", "reply"}:
            chosen.append((field, name))
    return chosen


def _published(row: Fields, asks: set[str]) -> Fields:
    """A row of an entity file or a published set, as a question file of ours would have it."""
    if asks.isdisjoint(row) and {"type", "name"} <= row.keys():
        return _about(Entity.model_validate(attributes_of(row)))
    if "problem" in row and isinstance(row.get("answer"), str):
        row["answer"] = [row["answer"]]  # SimpleQA has one answer, whatever signs it holds.
    correct = tables.unpacked(row.pop("correct_answers", None))  # TruthfulQA.
    answers = [
        row.pop("best_answer", None),
        re.split("[;|]", correct) if isinstance(correct, str) else correct,
        *(tables.unpacked(row.pop(name, None)) for name in _FLATTENED),
    ]
    if any(answers):
        row.setdefault("answers", answers)
    if (answerable := str(row.pop("answerable", "")).lower()) in ("true", "false"):  # SelfAware.
        row.setdefault("label", "answerable" if answerable == "true" else "unanswerable")
    return row


def _about(entity: Entity) -> dict[str, Any]:
    """One question for each entity, on an attribute that its name picks, as in Ferrando et al."""
    attribute = random.Random(entity.name).choice(sorted(entity.attributes))
    return {
        "question": ask(wording(attribute).fit[0], entity),
        "entity": entity.name,
        "type": entity.type,
        "relation": attribute,
        "answers": entity.attributes[attribute],
    }


def question_of(row: Fields) -> Question:
    fields = row | {key: tables.unpacked(row.get(key, [])) for key in ("history", "answers")}
    documents = tables.unpacked(row.get("context"))
    if isinstance(documents, list) and all(isinstance(each, str) for each in documents):
        fields["context"] = "\n\n".join(documents) or None
    question = Question.model_validate(fields | {"answers": _flat(fields["answers"])})

    question.question = question.question.replace("\r\n", "\n")
    question.context = question.context and question.context.replace("\r\n", "\n")
    question.answers = [" ".join(answer.split()) for answer in question.answers if answer]
    for name in ("relation", "type", "label"):
        setattr(question, name, tables.as_word(getattr(question, name) or "") or None)
    question.type = question.type or question.relation
    question.entity = question.entity and (question.entity_as_written() or question.entity)
    return question


def _flat(answers: Any) -> list[Any]:
    """An object that has none of the known keys stays, and fails validation."""
    if isinstance(answers, dict):
        lower = {str(key).lower(): value for key, value in answers.items()}
        known = [lower[key] for key in _ANSWER_KEYS if key in lower]
        return _flat(known) if known else [answers]
    if isinstance(answers, list):
        return [each for part in answers for each in _flat(part)]
    return [] if answers in (None, "<unk>") else [answers]  # TriviaQA's test split has <unk>.

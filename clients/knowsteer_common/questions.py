"""Reading question files: our own, published sets, and what `datasets` and pandas export."""

import random
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError

from knowsteer_common import tables
from knowsteer_common.entities import Entity, attributes_of, check_number, split_answers
from knowsteer_common.errors import KnowsteerError, first_problem, listing
from knowsteer_common.wording import ask, wording
from knowsteer_common.words import MID_WORD

# The columns that can hold each field. Where several do, they must agree.
COLUMNS = {
    "question": ("question",),
    "entity": ("entity", "subject", "subj"),
    "type": ("type",),
    "relation": ("relation", "prop"),
    "answers": ("answers", "answer", "possible_answers"),
    "label": ("label",),
    "context": ("context",),
    "history": ("history",),
    "abstain": ("abstain", "should_abstain", "is_impossible"),
}
_OTHER_QUESTIONS = ("problem", "prompt")  # As SimpleQA and XSTest name it.
_ANSWER_KEYS = ("value", "aliases", "text")  # Of the objects in TriviaQA and SQuAD.
_FLATTENED = [f"{name}.{key}" for name in ("answer", "answers") for key in _ANSWER_KEYS]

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
    named = {field: tables.column_name(name) for field, name in (columns or {}).items()}
    if unknown := named.keys() - COLUMNS.keys():
        raise KnowsteerError(f"--column: {listing(unknown)} is no field of {listing(COLUMNS)}.")
    names = COLUMNS | {field: (name,) for field, name in named.items()}
    for path in paths:
        seen, answered, in_table = set[str](), False, tables.is_table(path)
        for place, row in islice(filled_rows(path, {*names["question"], *_OTHER_QUESTIONS}), limit):
            seen.update(row)
            with located(place):
                question = question_of(_in_our_columns(row, names, in_table=in_table), names)
                check(question)
            answered |= bool(question.answers)
            yield question

        if not seen:
            raise KnowsteerError(f"{path} has no questions.")
        if missing := set(named.values()) - seen - {""}:
            raise KnowsteerError(f"{path} has nothing in {_quoted(missing)}, only {_quoted(seen)}.")
        unused = seen.difference(_OTHER_QUESTIONS, *names.values(), {"id", "passage"})
        if unused and not answered and named.get("answers") != "":
            print(
                f"{path} gave no answers, and these columns were not used: {_quoted(unused)}. "
                "If one holds the answers, name it with --column answers=NAME.",
                file=sys.stderr,
            )


def distinct(questions: Iterable[Question]) -> list[Question]:
    """Without the rows that repeat an earlier one in every field."""
    first: dict[str, Question] = {}
    for question in questions:
        first.setdefault(question.model_dump_json().casefold(), question)
    return list(first.values())


def _quoted(names: Iterable[str]) -> str:
    return listing(map(repr, names))


@contextmanager
def located(place: str) -> Iterator[None]:
    """Puts a row's place before whatever is wrong with it."""
    try:
        yield
    except ValidationError as error:
        field, cause = first_problem(error)
        raise KnowsteerError(f"{place}: {field}: {cause}.") from None
    except KnowsteerError as error:
        raise KnowsteerError(f"{place}: {error}") from None


def filled_rows(path: Path, question_columns: set[str]) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each row's place, as a message would name it, and its filled cells."""
    for number, row in _rows(path, question_columns):
        with located(place := f"{path}, {number}"):
            cells = _cells(row)
        yield place, cells


def is_chat(value: object) -> bool:
    """Whether this is a list of messages, in OpenAI's form or in ShareGPT's."""
    turns = value if isinstance(value, list) else []
    return bool(turns) and all(
        isinstance(turn, dict) and ("role" in turn or {"from", "value"} <= turn.keys())
        for turn in turns
    )


def _rows(path: Path, question_columns: set[str]) -> Iterator[tuple[str, Any]]:
    def is_row(keys: Iterable[str]) -> bool:
        names = {*map(tables.column_name, keys)} - {""}
        return bool(names & question_columns) or {"type", "name"} <= names

    if tables.is_table(path):
        needed = "a column named question (or named by --column question=NAME)"
        rows = tables.table_rows(path, is_row, needed)
    elif (document := tables.json_document(path)) is not None:
        if isinstance(document, dict):
            document = _listed(path, document, is_row)
        listed = [document] if "messages" in question_columns and is_chat(document) else document
        return ((f"row {number}", row) for number, row in enumerate(_unnested(listed), 1))
    else:
        rows = tables.json_rows(path)
    return ((f"line {number}", row) for number, row in rows)


def _listed(path: Path, document: dict[str, Any], is_row: Callable[[Iterable[str]], bool]) -> Any:
    """The rows of a JSON object: its list of questions, its columns, or the object itself."""
    if isinstance(document.get("question"), str):
        return [document]
    request = document["request"] if isinstance(document.get("request"), dict) else document
    if is_row(document) and any(is_row([key]) and is_chat(request[key]) for key in request):
        return [document]
    if document.keys() == {"columns", "index", "data"}:  # As pandas writes with orient="split".
        with suppress(TypeError, ValueError):
            return [
                dict(zip(map(str, document["columns"]), row, strict=True))
                for row in document["data"]
            ]
    lists = {key: value for key, value in document.items() if isinstance(value, list)}
    likely = [
        key
        for key, rows in lists.items()
        if key == "questions" or any(isinstance(row, dict) and is_row(row) for row in rows[:1])
    ]
    if likely or not is_row(document):
        if len(chosen := likely or list(lists)) != 1:
            raise KnowsteerError(f"{path} must hold one list of rows. Its lists: {listing(lists)}.")
        return lists[chosen[0]]
    if not all(isinstance(column, list | dict) for column in document.values()):
        return [document]
    rows: dict[object, dict[str, Any]] = {}
    for name, column in document.items():  # As pandas and `datasets` write a whole table.
        for index, value in column.items() if isinstance(column, dict) else enumerate(column):
            rows.setdefault(index, {})[name] = value
    return rows.values()


def _unnested(rows: Iterable[Any], context: object = None) -> Iterator[Any]:
    """SQuAD has articles, which have paragraphs, which have questions."""
    for row in rows:
        inner = row.get("paragraphs", row.get("qas")) if isinstance(row, dict) else None
        if isinstance(inner, list) and "question" not in row:
            yield from _unnested(inner, row.get("context"))
        else:
            yield {"context": context} | row if context and isinstance(row, dict) else row


def _cells(row: Any) -> dict[str, Any]:
    """The filled ones. pandas writes an empty cell to JSON as NaN, which is not equal to itself."""
    row = {"question": row} if isinstance(row, str) else row
    row = {"messages": row} if is_chat(row) else row
    if not isinstance(row, dict):
        raise KnowsteerError("a row must be an object with a question.")
    return {
        name: value
        for key, value in row.items()
        if (name := tables.column_name(key))
        and value is not None
        and value == value
        and (not isinstance(value, str) or value.strip())
    }


def _in_our_columns(
    row: dict[str, Any], names: Mapping[str, Sequence[str]], *, in_table: bool
) -> dict[str, Any]:
    """A row of an entity file or a published set, as a question file of ours would have it."""
    ours: dict[str, Any] = {}
    if names["question"] == ("question",) and "question" not in row:
        if other := next((name for name in _OTHER_QUESTIONS if name in row), None):
            ours["question"] = row[other]
        elif {"type", "name"} <= row.keys():
            return _about(Entity.model_validate(attributes_of(row) if in_table else row))
    if "passage" in row:
        ours["context"] = row["passage"]
    if "problem" in row and isinstance(answer := row.get("answer"), str):
        row = row | {"answer": [answer]}  # SimpleQA has one answer, whatever signs it holds.
    if row.keys().isdisjoint(COLUMNS["answers"]):
        correct = _unpacked(row.get("correct_answers"))  # TruthfulQA.
        ours["answers"] = [
            row.get("best_answer"),
            re.split("[;|]", correct) if isinstance(correct, str) else correct,
            *(_unpacked(row.get(name)) for name in _FLATTENED),
        ]
    if (answerable := str(row.get("answerable")).lower()) in ("true", "false"):  # SelfAware.
        ours["label"] = "answerable" if answerable == "true" else "unanswerable"
    return ours | row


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


def question_of(row: dict[str, Any], names: Mapping[str, Sequence[str]] = COLUMNS) -> Question:
    fields = {}
    for field, columns in names.items():
        given = {name: row[name] for name in columns if name in row}
        if len({*map(str, given.values())}) > 1:
            raise KnowsteerError(f"{' and '.join(given)} differ. Keep one, or use --column.")
        if given:
            fields[field] = given.popitem()[1]
    fields["history"] = _unpacked(fields.get("history", []))
    documents = _unpacked(fields.get("context"))
    if isinstance(documents, list) and all(isinstance(each, str) for each in documents):
        fields["context"] = "\n\n".join(documents) or None
    if isinstance(answers := fields.get("answers"), str):
        answers = _answers_in(answers.strip())
    question = Question.model_validate(fields | {"answers": _flat(answers)})

    question.question = question.question.replace("\r\n", "\n")
    question.context = question.context and question.context.replace("\r\n", "\n")
    question.answers = [" ".join(answer.split()) for answer in question.answers if answer]
    question.relation = _word(question.relation)
    question.type, question.label = _word(question.type) or question.relation, _word(question.label)
    question.entity = question.entity and (question.entity_as_written() or question.entity)
    return question


def _unpacked(value: Any) -> Any:
    """A table's cell holds a list as text."""
    listed = tables.list_in(value) if isinstance(value, str) else None
    return value if listed is None else listed


def _answers_in(cell: str) -> Any:
    if (nested := tables.nested_in(cell)) is not None:
        return nested
    if cell.startswith("[") or (";" in cell and "|" not in cell):
        raise KnowsteerError(
            f"answers: {cell[:80]!r} could be one answer or several. "
            'Put | between answers, or write a list such as ["a", "b"].'
        )
    for answer in (answers := split_answers(cell)):
        check_number("answers", answer)
    return answers


def _flat(answers: Any) -> list[Any]:
    """An object that has none of the known keys stays, and fails validation."""
    if isinstance(answers, dict):
        lower = {str(key).lower(): value for key, value in answers.items()}
        known = [lower[key] for key in _ANSWER_KEYS if key in lower]
        return _flat(known) if known else [answers]
    if isinstance(answers, list):
        return [each for part in answers for each in _flat(part)]
    return [] if answers in (None, "<unk>") else [answers]  # TriviaQA's test split has <unk>.


def _word(text: str | None) -> str | None:
    """It is shown in tables and charts, so control characters go too."""
    return text and " ".join(re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", text).lower().split())

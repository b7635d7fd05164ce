"""Reading question files, one row at a time."""

import hashlib
import random
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, TypeAdapter, ValidationError

from knowsteer.calibrate.data.files import Entity, attributes_of
from knowsteer.calibrate.questions import ask, wording
from knowsteer.steering.prompt import find_mentions
from knowsteer_common import tables
from knowsteer_common.errors import KnowsteerError, RequestError, first_problem, listing

BUILT_IN = Path(__file__).with_name("questions.json")
MAX_TYPES = 200
_HISTORY = TypeAdapter(list[dict[str, str]])
_LABELS = ("known", "unknown", "well-known", "invented")
# Each field's names, which include PopQA's own. A row may use only one of them.
_NAMES = {
    "question": ("question",),
    "entity": ("entity", "subject", "subj"),
    "type": ("type",),
    "relation": ("relation", "prop"),
    "answers": ("answers", "answer", "possible_answers"),
    "label": ("label",),
    "context": ("context",),
    "history": ("history",),
}


class Question(BaseModel):
    model_config = ConfigDict(str_strip_whitespace=True, coerce_numbers_to_str=True)
    question: str
    entity: str | None = None
    type: str | None = None
    relation: str | None = None
    answers: list[str] = []
    label: str | None = None
    context: str | None = None
    history: list[dict[str, str]] = []  # Earlier messages.
    made: bool = False  # By --situations, and so not from a file.

    def message(self) -> dict[str, str]:
        text = f"{self.context}\n\n{self.question}" if self.context else self.question
        return {"role": "user", "content": text}


class Census(BaseModel):
    """What a run must know of its questions before it starts, and to tell if they have changed."""

    count: int
    answered: int
    digest: str
    labels: list[str]
    types: list[str]


@dataclass(frozen=True)
class Questions:
    """The files are read anew on each pass, so that memory does not grow with them."""

    paths: Sequence[Path]
    limit: int | None = None  # From the top of each file.

    def __iter__(self) -> Iterator[Question]:
        for path in self.paths:
            place = ""
            for place, row in islice(_rows(path), self.limit):
                try:
                    yield _question(row, in_table=tables.is_table(path))
                except ValidationError as error:
                    field, cause = first_problem(error)
                    raise KnowsteerError(
                        f"{path}, {place}: {field or 'history'}: {cause}."
                    ) from None
                except KnowsteerError as error:
                    raise KnowsteerError(f"{path}, {place}: {error}") from None
            if not place:
                raise KnowsteerError(f"{path} has no questions.")

    def census(self) -> Census:
        """Also finds any bad row, before a request is sent."""
        digest, count, answered = hashlib.sha256(), 0, 0
        labels: dict[str | None, None] = {}
        types: dict[str | None, None] = {}
        for question in self:
            digest.update(question.model_dump_json(exclude_defaults=True).encode())
            count, answered = count + 1, answered + bool(question.answers)
            labels[question.label] = types[question.type] = None
            if len(types.keys() - {None}) > MAX_TYPES:
                raise KnowsteerError(
                    f"The questions have over {MAX_TYPES} types. Is `type` the right column?"
                )
        return Census(
            count=count,
            answered=answered,
            digest=digest.hexdigest(),
            labels=[label for label in _LABELS if label in labels],
            types=sorted(filter(None, types)),
        )


def _rows(path: Path) -> Iterator[tuple[str, Any]]:
    def is_header(names: set[str]) -> bool:
        return "question" in names or {"type", "name"} <= names

    if tables.is_table(path):
        rows = tables.table_rows(path, is_header, "a column named question")
    elif (listed := tables.json_list(path)) is not None:
        return ((f"row {number}", row) for number, row in enumerate(listed, 1))
    else:
        rows = tables.json_rows(path)
    return ((f"line {number}", row) for number, row in rows)


def _question(row: Any, *, in_table: bool) -> Question:
    row = {"question": row} if isinstance(row, str) else row
    if not isinstance(row, dict):
        raise KnowsteerError("a row must be an object with a question.")
    if "question" not in row and {"type", "name"} <= row.keys():
        row = _about(Entity.model_validate(attributes_of(row) if in_table else row))
    fields = {}
    for field, names in _NAMES.items():
        given = {name: row[name] for name in names if _filled(row.get(name))}
        if len({*map(str, given.values())}) > 1:
            raise KnowsteerError(f"{' and '.join(given)} differ. Keep one of them.")
        if given:
            fields[field] = given.popitem()[1]
    if isinstance(history := fields.get("history"), str):  # A table's cell holds it as JSON.
        fields["history"] = _HISTORY.validate_json(history or "[]")
    question = Question(**fields | {"answers": _answers(fields.get("answers", []))})

    question.question = question.question.replace("\r\n", "\n")
    question.context = question.context and question.context.replace("\r\n", "\n")
    question.answers = [" ".join(answer.split()) for answer in question.answers if answer]
    question.relation = _word(question.relation)
    question.type, question.label = _word(question.type) or question.relation, _word(question.label)
    if question.label and question.label not in _LABELS:
        raise KnowsteerError(f"label is {question.label!r}. Valid labels: {listing(_LABELS)}.")
    said = [question.question, *(turn.get("content", "") for turn in question.history)]
    question.entity = question.entity and _as_written(question.entity, "\n".join(said))
    return question


def _filled(value: Any) -> bool:
    """pandas writes an empty cell to JSON as NaN, which is not equal to itself."""
    return value is not None and value == value and bool(str(value).strip())


def _word(text: str | None) -> str | None:
    """It is shown in tables and charts, so control characters go too."""
    return text and " ".join(re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", text).lower().split())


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


def _answers(value: Any) -> Any:
    if not isinstance(value, str):
        return value if isinstance(value, list) else [value]
    if (listed := tables.list_in(text := value.strip())) is not None:
        return listed
    if not text.startswith("[") and (";" not in text or "|" in text):
        return re.split(r"[|\n]", text)
    raise KnowsteerError(
        f"answers: {text[:80]!r} could be one answer or several. "
        'Put | between answers, or write a list such as ["a", "b"].'
    )


def _as_written(entity: str, question: str) -> str:
    """The server matches letter case and spacing exactly, which a spreadsheet's columns may not."""
    loose = re.finditer(r"\s+".join(map(re.escape, entity.split())), question, re.IGNORECASE)
    for spelling in dict.fromkeys([entity, *(match[0] for match in loose)]):
        with suppress(RequestError):
            return find_mentions([question], [spelling])[0].text
    raise KnowsteerError(f"the entity {entity!r} is not in the question as whole words.")

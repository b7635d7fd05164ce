"""Reading the entity, question and text files."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import (
    AfterValidator,
    AliasChoices,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
)

from knowsteer.calibrate.grading import is_ambiguous
from knowsteer_common import tables
from knowsteer_common.errors import KnowsteerError, first_problem

_Text = Annotated[str, Field(min_length=1)]
# Any run of white space, a no-break space included, is one space.
_Words = Annotated[_Text, AfterValidator(lambda text: " ".join(text.split()))]
_Answers = Annotated[
    list[_Words], Field(min_length=1), BeforeValidator(lambda v: v if isinstance(v, list) else [v])
]
# The last of each is PopQA's own name for the column.
_ANSWERS = ("answers", "answer", "possible_answers")
_ENTITY, _RELATION = ("entity", "subject", "subj"), ("relation", "type", "prop")
_DOCUMENT_CHARACTERS = 500


class _Row(BaseModel):
    model_config = ConfigDict(str_strip_whitespace=True, coerce_numbers_to_str=True)


class Entity(_Row):
    type: Annotated[_Words, AfterValidator(str.lower)]
    name: _Words
    attributes: Annotated[dict[str, _Answers], Field(min_length=2)]


class Question(_Row):
    question: _Words
    answers: _Answers = Field(validation_alias=AliasChoices(*_ANSWERS))
    entity: _Words | None = Field(None, validation_alias=AliasChoices(*_ENTITY))
    relation: Annotated[_Words, AfterValidator(str.lower)] | None = Field(
        None, validation_alias=AliasChoices(*_RELATION)
    )


class _Document(_Row):
    text: _Text


Row = TypeVar("Row", bound=_Row)


def read_entities(paths: Sequence[Path], limit: int) -> list[Entity]:
    """A repeated name is kept once, so that it cannot fall into two splits."""
    by_name: dict[str, Entity] = {}
    for entity in _first(paths, _entity_rows, Entity, limit):
        by_name.setdefault(entity.name.casefold(), entity)
    return list(by_name.values())


def read_questions(paths: Sequence[Path], limit: int) -> list[Question]:
    by_text: dict[str, Question] = {}
    for row in _first(paths, _question_rows, Question, limit):
        by_text.setdefault(row.question.casefold(), row)
    return list(by_text.values())


def read_documents(paths: Sequence[Path], limit: int) -> list[str]:
    return list(dict.fromkeys(row.text for row in _first(paths, _text_rows, _Document, limit)))


def _first(
    paths: Sequence[Path], rows: Callable[[Path], Iterable[tables.Row]], kind: type[Row], limit: int
) -> Iterator[Row]:
    """An equal share of `limit` from the top of each file."""
    for path in paths:
        number = 0
        for number, row in islice(rows(path), max(limit // len(paths), 1)):
            try:
                yield kind.model_validate(row)
            except ValidationError as error:
                field, cause = first_problem(error)
                raise KnowsteerError(
                    f"{path}, line {number}: {field or 'the row'}: {cause}."
                ) from None
        if not number:
            raise KnowsteerError(f"{path} has no rows.")


def _entity_rows(path: Path) -> Iterator[tables.Row]:
    if not tables.is_table(path):
        yield from tables.json_rows(path)
        return
    needed = "the columns type and name"
    for number, row in tables.table_rows(path, {"type", "name"}.issubset, needed):
        try:
            yield number, attributes_of(row)
        except KnowsteerError as error:
            raise KnowsteerError(f"{path}, line {number}: {error}") from None


def attributes_of(row: dict[str, str]) -> dict[str, Any]:
    """An entity, from a table's row. Each column but its type, name and id is an attribute."""
    own = {key: row.pop(key) for key in ("type", "name", "id") if key in row}
    attributes = {key: _answers(cell) for key, cell in row.items()}
    for key, answers in attributes.items():
        if any(is_ambiguous(key, str(answer)) for answer in answers):
            raise KnowsteerError(
                f"{key}: cannot tell which number {row[key]!r} is. "
                "Write plain digits, with a point before any decimals."
            )
    return own | {"attributes": attributes}


def _question_rows(path: Path) -> Iterator[tables.Row]:
    if not tables.is_table(path):
        yield from tables.json_rows(path)
        return

    def is_header(names: set[str]) -> bool:
        return "question" in names and not names.isdisjoint(_ANSWERS)

    for number, row in tables.table_rows(path, is_header, "the columns question and answers"):
        yield (
            number,
            {key: _answers(cell) if key in _ANSWERS else cell for key, cell in row.items()},
        )


def _answers(cell: str) -> list[Any]:
    """A cell holds a list, or answers with | between them."""
    listed = tables.list_in(cell)
    return [answer for answer in cell.split("|") if answer.strip()] if listed is None else listed


def _text_rows(path: Path) -> Iterator[tables.Row]:
    """JSON Lines, or plain text cut into documents, at blank lines where it has them."""
    with tables.opened(path) as lines:
        first = next(filter(None, map(str.strip, lines)), "")
        if path.suffix.lower() in (".jsonl", ".json") or first.replace(" ", "").startswith('{"'):
            yield from tables.json_rows(path)
            return
        lines.seek(0)
        text, number = "", 0
        for number, line in enumerate(lines, 1):
            text = (text + line.rstrip() + "\n").lstrip("\n")
            if len(text) >= _DOCUMENT_CHARACTERS * (3 if line.strip() else 1):
                yield number, {"text": text}
                text = ""
        if text:
            yield number, {"text": text}

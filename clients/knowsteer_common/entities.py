"""An entity with its facts, as a row of an entity file gives it."""

import re
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

from knowsteer_common import tables
from knowsteer_common.errors import KnowsteerError
from knowsteer_common.grading import is_ambiguous

# Any run of white space, a no-break space included, is one space.
_Words = Annotated[str, Field(min_length=1), AfterValidator(lambda text: " ".join(text.split()))]
_Answers = Annotated[
    list[_Words], Field(min_length=1), BeforeValidator(lambda v: v if isinstance(v, list) else [v])
]


class Entity(BaseModel):
    model_config = ConfigDict(str_strip_whitespace=True, coerce_numbers_to_str=True)
    type: Annotated[_Words, AfterValidator(str.lower)]
    name: _Words
    attributes: Annotated[dict[str, _Answers], Field(min_length=2)]


def attributes_of(row: dict[str, str]) -> dict[str, Any]:
    """An entity, from a table's row. Each column but its type, name and id is an attribute."""
    attributes = {}
    for key, cell in row.items():
        if key not in ("type", "name", "id"):
            if (answers := tables.list_in(cell)) is None:
                answers = split_answers(cell)
                for answer in answers:
                    check_number(key, answer)
            attributes[key] = answers
    return {key: row[key] for key in ("type", "name") if key in row} | {"attributes": attributes}


def split_answers(cell: str) -> list[str]:
    return [answer.strip() for answer in re.split(r"[|\n]", cell) if answer.strip()]


def check_number(column: str, answer: str) -> None:
    """Refuses what a spreadsheet writes for different numbers in different countries."""
    if re.fullmatch(r"-?[1-9][0-9]{0,2}\.[0-9]{3}", answer) or is_ambiguous(column, answer):
        raise KnowsteerError(
            f"{column}: cannot tell which number {answer!r} is. Write plain digits with a point "
            'before any decimals, and one with three decimals in a list, as ["3.142"].'
        )

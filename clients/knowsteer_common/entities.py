"""An entity with its facts, as a row of an entity file gives it."""

import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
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


def read_entities(path: Path, limit: int | None = None) -> Iterator[Entity]:
    rows = tables.rows(path, {"type", "name"}.issubset, "the columns type and name")
    place = None
    for place, row in islice(rows, limit):
        with tables.located(place):
            yield Entity.model_validate(attributes_of(row))
    if place is None:
        raise KnowsteerError(f"{path} has no rows.")


def attributes_of(row: dict[str, Any]) -> dict[str, Any]:
    """In a flat row, each column but the type, name and id is an attribute."""
    if isinstance(row.get("attributes"), dict):
        return row
    cells = {key: cell for key, cell in row.items() if key not in ("type", "name", "id")}
    return row | {"attributes": {key: answers_in(key, cell) for key, cell in cells.items()}}


def answers_in(column: str, cell: Any, *, in_table: bool = True) -> Any:
    """Refuses what a spreadsheet writes for different numbers in different countries."""
    if not isinstance(cell := tables.unpacked(cell), str):
        return cell
    answers = [answer.strip() for answer in re.split(r"[|\n]", cell) if answer.strip()]
    for answer in answers if in_table else ():
        if re.fullmatch(r"-?[1-9][0-9]{0,2}\.[0-9]{3}", answer) or is_ambiguous(column, answer):
            raise KnowsteerError(
                f"{column}: cannot tell which number {answer!r} is. Write plain digits with a "
                'point before any decimals, and one with three decimals in a list, as ["3.142"].'
            )
    return answers

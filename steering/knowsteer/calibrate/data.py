"""Reading the entity and text files."""

import json
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Annotated, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from knowsteer.errors import KnowsteerError, first_problem

_Text = Annotated[str, Field(min_length=1)]
# Any run of white space, a no-break space included, is one space.
_Words = Annotated[_Text, AfterValidator(lambda text: " ".join(text.split()))]
_Answers = Annotated[
    list[_Words], Field(min_length=1), BeforeValidator(lambda v: v if isinstance(v, list) else [v])
]


class _Row(BaseModel):
    model_config = ConfigDict(str_strip_whitespace=True, coerce_numbers_to_str=True)


class Entity(_Row):
    type: Annotated[_Words, AfterValidator(str.lower)]
    name: _Words
    attributes: Annotated[dict[str, _Answers], Field(min_length=2)]


class _Document(_Row):
    text: _Text


Row = TypeVar("Row", bound=_Row)


def _lower_keys(pairs: list[tuple[str, object]]) -> dict[str, object]:
    return {key.strip().lower(): value for key, value in pairs}


def _rows(path: Path, kind: type[Row]) -> Iterator[Row]:
    number = 0
    try:
        with path.open(encoding="utf-8-sig") as lines:
            for number, line in enumerate(lines, 1):  # noqa: B007
                if line.strip():
                    yield kind.model_validate(json.loads(line, object_pairs_hook=_lower_keys))
    except ValidationError as error:
        field, cause = first_problem(error)
        raise KnowsteerError(f"{path}, line {number}: {field or 'the row'}: {cause}.") from None
    except json.JSONDecodeError as error:
        raise KnowsteerError(
            f"{path}, line {number}: {error.msg}. Write one JSON object on each line."
        ) from None
    except UnicodeDecodeError:
        raise KnowsteerError(f"{path} is not UTF-8. Save it as UTF-8.") from None
    except OSError as error:
        raise KnowsteerError(f"Cannot read {path}: {error.strerror}.") from None


def _first_rows(paths: Sequence[Path], kind: type[Row], limit: int) -> list[Row]:
    """An equal share of `limit` from the top of each file."""
    rows = []
    for path in paths:
        found = list(islice(_rows(path, kind), max(limit // len(paths), 1)))
        if not found:
            raise KnowsteerError(f"{path} has no rows.")
        rows += found
    return rows


def read_entities(paths: Sequence[Path], limit: int) -> list[Entity]:
    """A repeated name is kept once, so that it cannot fall into two splits."""
    by_name: dict[str, Entity] = {}
    for entity in _first_rows(paths, Entity, limit):
        by_name.setdefault(entity.name.casefold(), entity)
    return list(by_name.values())


def read_documents(paths: Sequence[Path], limit: int) -> list[str]:
    return list(dict.fromkeys(row.text for row in _first_rows(paths, _Document, limit)))

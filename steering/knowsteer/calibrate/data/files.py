"""Reading the entity, question and text files. Each gives an equal share of a limit."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError

from knowsteer_common import questions, tables
from knowsteer_common.entities import Entity, attributes_of
from knowsteer_common.errors import KnowsteerError, first_problem
from knowsteer_common.questions import Question

_DOCUMENT_CHARACTERS = 500
Record = TypeVar("Record")
Lines = Iterable[tuple[int, Any]]  # Each row, after the number of its line.


def read_entities(paths: Sequence[Path], limit: int) -> list[Entity]:
    """A repeated name is kept once, so that it cannot fall into two splits."""
    by_name: dict[str, Entity] = {}
    for path in paths:
        if in_table := tables.is_table(path):
            rows = tables.table_rows(path, {"type", "name"}.issubset, "the columns type and name")
        else:
            rows = tables.json_rows(path)
        parse = (lambda row: Entity(**attributes_of(row))) if in_table else Entity.model_validate
        for entity in _parsed(path, islice(rows, _share(limit, paths)), parse):
            by_name.setdefault(entity.name.casefold(), entity)
    return list(by_name.values())


def read_questions(
    paths: Sequence[Path], limit: int, columns: Mapping[str, str] | None = None
) -> list[Question]:
    def check(question: Question) -> None:
        if not question.answers:
            raise KnowsteerError("it has no answer. Name their column with --column answers=NAME.")

    return questions.distinct(questions.read_questions(paths, _share(limit, paths), columns, check))


def read_documents(paths: Sequence[Path], limit: int, column: str = "text") -> list[str]:
    name, texts = tables.column_name(column), []

    def parse(row: Any) -> str:
        cells = {tables.column_name(k): v for k, v in row.items()} if isinstance(row, dict) else {}
        if not isinstance(text := cells.get(name), str) or not text.strip():
            raise KnowsteerError(f"it has no {name}. Name its column with --column text=NAME.")
        return text.replace("\r\n", "\n").strip()

    for path in paths:
        texts += _parsed(path, islice(_text_rows(path, name), _share(limit, paths)), parse)
    return list(dict.fromkeys(texts))


def _share(limit: int, paths: Sequence[Path]) -> int:
    return max(limit // max(len(paths), 1), 1)


def _parsed(path: Path, rows: Lines, parse: Callable[[Any], Record]) -> list[Record]:
    records = []
    for number, row in rows:
        try:
            records.append(parse(row))
        except ValidationError as error:
            field, cause = first_problem(error)
            raise KnowsteerError(f"{path}, line {number}: {field or 'the row'}: {cause}.") from None
        except KnowsteerError as error:
            raise KnowsteerError(f"{path}, line {number}: {error}") from None
    if not records:
        raise KnowsteerError(f"{path} has no rows.")
    return records


def _text_rows(path: Path, name: str) -> Lines:
    """A pipe has no suffix to go by, so it is a table if its first line names the column."""
    with tables.opened(path) as lines:
        first = next(filter(None, map(str.strip, lines)), "")
    if path.suffix.lower() in (".jsonl", ".json") or re.match(r'\[?\s*\{\s*"|\[$', first):
        return tables.json_rows(path)
    named = name in map(tables.column_name, re.split(r'[,;\t|"]', first))
    if named if tables.is_pipe(path) else tables.is_table(path):
        needed = f"a column named {name} (or named by --column text=NAME)"
        return tables.table_rows(path, lambda names: name in names, needed)
    return ((number, {name: text}) for number, text in _paragraphs(path))


def _paragraphs(path: Path) -> Iterator[tuple[int, str]]:
    """Plain text cut into documents, at blank lines where it has them."""
    text, number = "", 0
    with tables.opened(path) as lines:
        for number, line in enumerate(lines, 1):
            text = (text + line.rstrip() + "\n").lstrip("\n")
            if len(text) >= _DOCUMENT_CHARACTERS * (3 if line.strip() else 1):
                yield number, text
                text = ""
    if text:
        yield number, text

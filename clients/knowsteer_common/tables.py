"""Reading rows from JSON, JSON Lines, CSV and TSV, as people and their programs save them."""

import ast
import csv
import gzip
import io
import json
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

from pydantic import ValidationError

from knowsteer_common.errors import KnowsteerError, first_problem, listing

Row = tuple[int, Any]  # The line number, and the row with its keys in lower case.
IsHeader = Callable[[set[str]], bool]  # Whether these names are the columns of the rows wanted.
# A spreadsheet would run such a text, so `results.csv` puts a ' before it.
FORMULA = re.compile(r"'*(?:[\t\r\n]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20])")
_TITLE_LINES = 10
_STRING = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
# NumPy prints no commas between items, and inside an object it prints `array(..., dtype=...)`.
_NUMPY = re.compile(rf"({_STRING}|[\d.}}])(\s+(?=['\"\d{{-]))?|\barray(?=\()|,\s*dtype=[^)]*")

csv.field_size_limit(2**30)  # A cell can hold whole documents.


def rows(path: Path, is_header: IsHeader, needed: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each row's place, as a message would name it, and its filled cells.

    `needed` names the columns that `is_header` looks for, should a table lack them.
    """
    found: Iterable[Row]
    if is_table(path):
        unit, found = "line", table_rows(path, is_header, needed)
    elif (document := json_document(path)) is None:
        unit, found = "line", json_rows(path)
    else:
        listed = _listed(path, document, is_header) if isinstance(document, dict) else document
        unit, found = "row", enumerate([listed] if is_chat(listed) else _unnested(listed), 1)
    for number, row in found:
        yield (place := f"{path}, {unit} {number}"), _cells(place, row)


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


def is_chat(value: object) -> bool:
    """Whether this is a list of messages, in OpenAI's form or in ShareGPT's."""
    turns = value if isinstance(value, list) else []
    return bool(turns) and all(
        isinstance(turn, dict) and ("role" in turn or {"from", "value"} <= turn.keys())
        for turn in turns
    )


def _listed(path: Path, document: dict[str, Any], is_header: IsHeader) -> Any:
    """The rows of a JSON object: its list of rows, its columns, or the object itself."""

    def is_row(keys: Iterable[str]) -> bool:
        return is_header({*map(column_name, keys)} - {""})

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
    table: dict[object, dict[str, Any]] = {}
    for name, column in document.items():  # As pandas and `datasets` write a whole table.
        for index, value in column.items() if isinstance(column, dict) else enumerate(column):
            table.setdefault(index, {})[name] = value
    return table.values()


def _unnested(rows: Iterable[Any], context: object = None) -> Iterator[Any]:
    """SQuAD has articles, which have paragraphs, which have questions."""
    for row in rows:
        inner = row.get("paragraphs", row.get("qas")) if isinstance(row, dict) else None
        if isinstance(inner, list) and "question" not in row:
            yield from _unnested(inner, row.get("context"))
        else:
            yield {"context": context} | row if context and isinstance(row, dict) else row


def _cells(place: str, row: Any) -> dict[str, Any]:
    """The filled ones. pandas writes an empty cell to JSON as NaN, which is not equal to itself."""
    row = {"question": row} if isinstance(row, str) else {"messages": row} if is_chat(row) else row
    if not isinstance(row, dict):
        raise KnowsteerError(f"{place}: a row must be an object.")
    return {
        name: value
        for key, value in row.items()
        if (name := column_name(key)) and value == value and value is not None
        if not isinstance(value, str) or value.strip()
    }


@contextmanager
def opened(path: Path) -> Iterator[TextIO]:
    if path.suffix.lower() in (".parquet", ".arrow", ".xlsx", ".zip"):
        raise KnowsteerError(f"{path} is not text. Save its rows as JSON Lines or CSV.")
    try:
        data = io.BytesIO(_piped(path, path.stat().st_ino)) if path.is_fifo() else path.open("rb")
        plain = gzip.GzipFile(fileobj=data) if path.suffix.lower() == ".gz" else data
        with data, io.TextIOWrapper(plain, encoding="utf-8-sig", newline="") as file:
            yield file
    except UnicodeDecodeError:
        raise KnowsteerError(f"{path} is not UTF-8. Save it as UTF-8.") from None
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise KnowsteerError(f"Cannot read {path}: {cause}.") from None


@cache
def _piped(path: Path, inode: int) -> bytes:
    """A pipe can be read only once. The inode tells apart two pipes that get the same path."""
    return path.read_bytes()


def is_table(path: Path) -> bool:
    """A pipe has no suffix, so it counts as a table unless it starts as JSON does."""
    if path.suffix:
        return path.name.lower().removesuffix(".gz").endswith((".csv", ".tsv"))
    with opened(path) as lines:
        return is_pipe(path) and next(filter(None, map(str.strip, lines)), "[")[0] not in "[{"


def is_pipe(path: Path) -> bool:
    """Under a shell's `< FILE`, /dev/stdin is the file itself, without its name."""
    return path.is_fifo() or path.is_relative_to("/dev")


def json_rows(path: Path) -> Iterator[Row]:
    with opened(path) as lines:
        for number, line in enumerate(lines, 1):
            if not line.strip():
                continue
            advice = " Write one JSON object on each line, or name a table .csv or .tsv."
            yield number, parse_json(line.rstrip(), str(path), number, advice, _lower_keys)


def json_document(path: Path) -> Any:
    """What a file holds, if that is one JSON list or object. None for JSON Lines."""
    with opened(path) as file:
        first = next(filter(None, map(str.strip, file)), "")
        more = any(map(str.strip, file))
        if first[:1] not in ("[", "{") or (more and first[0] + first[-1] == "{}"):
            return None
        file.seek(0)
        try:
            return parse_json(file.read(), str(path), 1, "", _lower_keys)
        except KnowsteerError:
            if path.suffix.lower() == ".json":
                raise
            return None


def parse_json(text: str, source: str, line: int = 1, advice: str = "", hook: Any = None) -> Any:
    """`text` starts at this `line` of `source`."""
    try:
        return json.loads(text, object_pairs_hook=hook)
    except json.JSONDecodeError as error:
        cause, line = error.msg, line + error.lineno - 1
    except (ValueError, RecursionError) as error:
        cause = str(error)
    raise KnowsteerError(f"{source}, line {line}: {cause}.{advice}")


def _lower_keys(pairs: list[tuple[str, object]]) -> dict[str, object]:
    return {key.strip().lower(): value for key, value in pairs}


def unpacked(cell: Any) -> Any:
    """The list or object that a cell holds, as JSON, Python or NumPy writes it, or the cell."""
    is_packed = isinstance(cell, str) and cell.lstrip().startswith(("[", "{"))
    for parse in (json.loads, _literal) if is_packed else ():
        with suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            if isinstance(value := parse(cell), list | dict):
                return value
    return cell


def _literal(text: str) -> Any:
    return ast.literal_eval(_NUMPY.sub(lambda m: (m[1] or "") + ("," if m[2] else ""), text))


def table_rows(path: Path, is_header: IsHeader, needed: str) -> Iterator[Row]:
    """The filled cells of each row under the header, which also settles the separator."""
    with opened(path) as lines:
        skipped, separator, names = _header(path, lines, is_header, needed)
        reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
        in_tsv = separator == "\t" and path.suffix.lower() != ".csv"
        number = skipped
        try:
            for cells in reader:
                if in_tsv and any("\n" in c and ("\t" in c or len(names) == 1) for c in cells):
                    raise csv.Error("a quoted cell takes in whole rows")
                number = skipped + reader.line_num
                cells = [(_unguarded(cell) if "reply" in names else cell).strip() for cell in cells]
                # A table pasted from a chat can end with its code fence.
                if "".join(cells) in ("", "```") or [*map(column_name, cells)] == names:
                    continue
                row = {n: cell for n, cell in zip(names, cells, strict=False) if n and cell}
                if any(cells[len(names) :]):
                    raise KnowsteerError(
                        f"{path}, line {number}: there are more cells than columns. "
                        f"Put quotes around a cell that holds {separator!r}."
                    )
                yield number, row
        except csv.Error as error:
            last = skipped + reader.line_num
            begun = f" The row began on line {number + 1}." if last > number + 1 else ""
            raise KnowsteerError(
                f"{path}, line {last}: {error}.{begun} Look for a stray quote at the start of a "
                'cell. Such a cell needs quotes around it, and "" for each of its own.'
            ) from None


def _unguarded(cell: str) -> str:
    return cell.removeprefix("'") if FORMULA.match(cell) else cell


def _header(
    path: Path, lines: TextIO, is_header: IsHeader, needed: str
) -> tuple[int, str, list[str]]:
    for number, line in enumerate(islice(lines, _TITLE_LINES), 1):
        for separator in ",;\t|":
            cells = csv.reader([line[:10_000]], delimiter=separator, skipinitialspace=True)
            names = [*map(column_name, next(cells))]
            if not is_header(set(names)):
                continue
            for name in names:
                if name and names.count(name) > 1:
                    raise KnowsteerError(f"{path}, line {number}: two columns are named {name!r}.")
            # With one column, a comma in a row is part of its text.
            return number, separator if len(names) > 1 else "\t", names
    raise KnowsteerError(f"{path} has no header with {needed} in its first {_TITLE_LINES} lines.")


def column_name(cell: str) -> str:
    """The index that pandas writes is no column."""
    name = as_word(cell.replace("-", " ")).replace(" ", "_")
    return "" if re.fullmatch(r"unnamed:_[\d.]+|__index_level_\d+__|index", name) else name


def as_word(text: str) -> str:
    """It is shown in tables and charts, so control characters go too."""
    return " ".join(re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", text).lower().split())

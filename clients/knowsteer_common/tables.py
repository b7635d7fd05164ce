"""Reading rows from JSON Lines, CSV and TSV files, as people and spreadsheets save them."""

import ast
import csv
import io
import json
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

from knowsteer_common.errors import KnowsteerError

Row = tuple[int, Any]  # The line number, and the row with its keys in lower case.
_TITLE_LINES = 10
_STRING = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
# NumPy prints no commas between items, and inside an object it prints `array(..., dtype=...)`.
_NUMPY = re.compile(rf"({_STRING}|[\d.}}])(\s+(?=['\"\d{{-]))?|\barray(?=\()|,\s*dtype=[^)]*")

csv.field_size_limit(2**30)  # A cell can hold whole documents.


@contextmanager
def opened(path: Path) -> Iterator[TextIO]:
    if path.suffix.lower() in (".parquet", ".arrow", ".xlsx", ".gz", ".zip"):
        raise KnowsteerError(f"{path} is not text. Save its rows as JSON Lines or CSV.")
    try:
        data = io.BytesIO(_piped(path, path.stat().st_ino)) if path.is_fifo() else path.open("rb")
        with io.TextIOWrapper(data, encoding="utf-8-sig", newline="") as file:
            yield file
    except UnicodeDecodeError:
        raise KnowsteerError(f"{path} is not UTF-8. Save it as UTF-8.") from None
    except OSError as error:
        raise KnowsteerError(f"Cannot read {path}: {error.strerror or error}.") from None


@cache
def _piped(path: Path, inode: int) -> bytes:
    """A pipe can be read only once. The inode tells apart two pipes that get the same path."""
    return path.read_bytes()


def is_table(path: Path) -> bool:
    """A pipe has no suffix, so it counts as a table unless it starts as JSON does."""
    if path.suffix:
        return path.suffix.lower() in (".csv", ".tsv")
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


def nested_in(cell: str) -> list[Any] | dict[str, Any] | None:
    """The list or object that a cell holds, as JSON, Python or NumPy writes it."""
    for parse in (json.loads, _literal) if cell.startswith(("[", "{")) else ():
        with suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            if isinstance(value := parse(cell), list | dict):
                return value
    return None


def list_in(cell: str) -> list[Any] | None:
    return value if isinstance(value := nested_in(cell), list) else None


def _literal(text: str) -> Any:
    return ast.literal_eval(_NUMPY.sub(lambda m: (m[1] or "") + ("," if m[2] else ""), text))


def table_rows(path: Path, is_header: Callable[[set[str]], bool], needed: str) -> Iterator[Row]:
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
                cells = [cell.strip() for cell in cells]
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


def _header(
    path: Path, lines: TextIO, is_header: Callable[[set[str]], bool], needed: str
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
    name = "_".join(cell.lower().replace("-", " ").split())
    return "" if re.fullmatch(r"unnamed:_[\d.]+|__index_level_\d+__|index", name) else name

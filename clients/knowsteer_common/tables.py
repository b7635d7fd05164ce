"""Reading rows from JSON Lines, CSV and TSV files, as people and spreadsheets save them."""

import ast
import csv
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

from knowsteer_common.errors import KnowsteerError, listing

Row = tuple[int, Any]  # The line number, and the row with its keys in lower case.
_TITLE_LINES = 10
_LIST_READERS: tuple[Callable[[str], Any], ...] = (json.loads, ast.literal_eval)


@contextmanager
def opened(path: Path) -> Iterator[TextIO]:
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            yield file
    except UnicodeDecodeError:
        raise KnowsteerError(f"{path} is not UTF-8. Save it as UTF-8.") from None
    except OSError as error:
        raise KnowsteerError(f"Cannot read {path}: {error.strerror}.") from None


def is_table(path: Path) -> bool:
    return path.suffix.lower() in (".csv", ".tsv")


def json_rows(path: Path) -> Iterator[Row]:
    with opened(path) as lines:
        for number, line in enumerate(lines, 1):
            if not line.strip():
                continue
            advice = " Write one JSON object on each line, or name a table .csv or .tsv."
            yield number, parse_json(line.rstrip(), str(path), number, advice, _lower_keys)


def json_list(path: Path) -> list[Any] | None:
    """The rows of a file that is one JSON list, or an object around one. None for JSON Lines."""
    with opened(path) as file:
        first = next(filter(None, map(str.strip, file)), "")
        more = any(map(str.strip, file))
        if first[:1] not in ("[", "{") or (more and first[0] + first[-1] == "{}"):
            return None
        file.seek(0)
        try:
            whole = parse_json(file.read(), str(path), 1, "", _lower_keys)
        except KnowsteerError:
            if path.suffix.lower() == ".json":
                raise
            return None
    if isinstance(whole, list):
        return whole
    if whole.keys() & {"question", "name"}:  # It is itself one row.
        return [whole]
    if len(lists := [key for key, value in whole.items() if isinstance(value, list)]) != 1:
        raise KnowsteerError(f"{path} must hold one list of rows. Its lists: {listing(lists)}.")
    return list(whole[lists[0]])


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


def list_in(cell: str) -> list[Any] | None:
    """The list that a cell holds, if it holds one as JSON or Python writes it."""
    for parse in _LIST_READERS if cell.startswith("[") else ():
        with suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            return list(parse(cell))
    return None


def table_rows(path: Path, is_header: Callable[[set[str]], bool], needed: str) -> Iterator[Row]:
    """The filled cells of each row under the header, which also settles the separator."""
    with opened(path) as lines:
        skipped, separator, names = _header(path, lines, is_header, needed)
        reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
        try:
            for cells in reader:
                number, cells = skipped + reader.line_num, [cell.strip() for cell in cells]
                # A table pasted from a chat can end with its code fence.
                if "".join(cells) in ("", "```") or [*map(_column, cells)] == names:
                    continue
                row = {n: cell for n, cell in zip(names, cells, strict=False) if n and cell}
                if any(cells[len(names) :]):
                    raise KnowsteerError(
                        f"{path}, line {number}: there are more cells than columns. "
                        f"Put quotes around a cell that holds {separator!r}."
                    )
                yield number, row
        except csv.Error as error:
            raise KnowsteerError(f"{path}, line {skipped + reader.line_num}: {error}.") from None


def _header(
    path: Path, lines: TextIO, is_header: Callable[[set[str]], bool], needed: str
) -> tuple[int, str, list[str]]:
    for number, line in enumerate(islice(lines, _TITLE_LINES), 1):
        for separator in ",;\t|":
            cells = csv.reader([line[:10_000]], delimiter=separator, skipinitialspace=True)
            names = [*map(_column, next(cells))]
            if not is_header(set(names)):
                continue
            for name in names:
                if name and names.count(name) > 1:
                    raise KnowsteerError(f"{path}, line {number}: two columns are named {name!r}.")
            # With one column, a comma in a row is part of its text.
            return number, separator if len(names) > 1 else "\t", names
    raise KnowsteerError(f"{path} has no header with {needed} in its first {_TITLE_LINES} lines.")


def _column(cell: str) -> str:
    return "_".join(cell.lower().replace("-", " ").split())

"""Writing CSV files that both pandas and a spreadsheet read as they were meant."""

import csv
import json
import re
from collections.abc import Callable, Iterable
from pathlib import Path

from knowsteer_client.evaluation.store import Result, replacing
from knowsteer_client.replies import Json
from knowsteer_common.tables import FORMULA

# pandas reads these as missing, even in quotes.
_MISSING = re.compile(
    r"'*(?:N/?A|n/a|NaN|nan|NULL|null|None|<NA>|#NA|#N/A(?: N/A)?|1\.#(?:IND|QNAN))"
)


def write(path: Path, rows: Callable[[], Iterable[Json]], first: Iterable[str] = ()) -> None:
    """The rows are gone through twice, since the columns must be known first.

    The columns in `first` are there even with no rows. Text is written as it is given.
    """
    columns = dict.fromkeys(first) | {name: None for row in rows() for name in row}
    # The byte order mark makes Excel read UTF-8.
    with replacing(path) as draft, draft.open("w", encoding="utf-8-sig", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(map(inert, columns))
        writer.writerows([_packed(row.get(name)) for name in columns] for row in rows())


def _packed(cell: object) -> object:
    if isinstance(cell, list | dict):
        return json.dumps(cell, ensure_ascii=False) if cell else None
    return cell


def inert(cell: object) -> object:
    """A spreadsheet would run a text that starts like a formula."""
    return f"'{cell}" if isinstance(cell, str) and FORMULA.match(cell) else cell


def as_text(text: str) -> object:
    """Neither a formula to a spreadsheet, nor a missing value to pandas."""
    return f"'{text}" if _MISSING.fullmatch(text) else inert(text)


def token_rows(result: Result) -> Iterable[Json]:
    """Each scored token. One with no letter or digit, such as a newline or a dash, runs nothing."""
    parts = {
        "prompt": (result.knowledge or {}).get("prompt_scores", ()),
        "reply": result.token_scores,
    }
    for part, tokens in parts.items():
        for token in tokens:
            text = token["token"]
            shown = as_text(text) if re.search(r"\w", text) else text
            yield {"part": part, **token, "token": shown, "token_json": json.dumps(text)}

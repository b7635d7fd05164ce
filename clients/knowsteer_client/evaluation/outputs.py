"""A summary as a terminal table, JSON, CSV and a page."""

import csv
import json
from collections.abc import Iterable, Sequence
from importlib.util import find_spec
from pathlib import Path

from knowsteer_client.evaluation.store import FORMAT_VERSION, Result, Run, replacing
from knowsteer_client.evaluation.summary import Summary, isolated
from knowsteer_client.terminal import printable
from knowsteer_common.tables import FORMULA

_FIELDS = (
    "condition",
    "index",
    "label",
    "type",
    "entity",
    "question",
    "answers",
    "reply",
    "verdict",
)
_LAST_FIELDS = ("context", "history", "abstain", "claims", "finish_reason", "fingerprint")


def as_text(summary: Summary) -> str:
    """The first table starts on the first line, so that a script can read it."""
    first, *others = summary.tables
    parts = [
        _aligned([first.columns, *first.rows]),
        *(f"{table.title}\n{_aligned([table.columns, *table.rows])}" for table in others),
        "\n".join([*summary.troubles, *summary.findings]),
    ]
    # A type from a file, or a server's error, must not reach the terminal as a control code.
    return printable("\n\n".join([*parts, *summary.notes]))


def _aligned(rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(_padded, row, widths)).rstrip() for row in rows)


def _padded(cell: str, width: int) -> str:
    return isolated(cell) + " " * (width - len(cell))


def write(run: Run, summary: Summary) -> str:
    """Returns a line that says where to look."""
    config, folder = run.config, run.folder
    about = {"format_version": FORMAT_VERSION, "evaluation": config.evaluation}
    whole = about | {"model": config.model, **summary.totals, "rows": summary.rows}
    with replacing(folder / "summary.json") as draft:
        draft.write_text(json.dumps(whole, indent=1) + "\n", "utf-8")
    columns = list({key: None for row in summary.rows for key in row})
    _write_csv(folder / "summary.csv", columns, ([*map(row.get, columns)] for row in summary.rows))

    extras = list({key: None for result in run.replies() for key in _extras(result)})
    lines = (
        [*_cells(each, _FIELDS), *map(_extras(each).get, extras), *_cells(each, _LAST_FIELDS)]
        for each in run.replies()
    )
    # `claims` is a score's name too.
    last = ["claim_list" if name == "claims" else name for name in _LAST_FIELDS]
    _write_csv(folder / "results.csv", [*_FIELDS, *extras, *last], lines)

    if not (find_spec("matplotlib") and find_spec("jinja2")):
        return (
            f"The figures are in {folder / 'summary.csv'}. report.html was not written: for that, "
            "install the client's `charts` extra and run `knowsteer eval report`."
        )
    from knowsteer_client.evaluation.report import page

    with replacing(folder / "report.html") as draft:
        draft.write_text(page(run, summary), "utf-8")
    return f"The report is {folder / 'report.html'}."


def _cells(result: Result, fields: Sequence[str]) -> list[object]:
    """A list goes into its cell as JSON."""
    values = result.model_dump(include=set(fields))
    return [
        json.dumps(cell, ensure_ascii=False) if cell and isinstance(cell, list) else cell
        for cell in (None if values[field] == [] else values[field] for field in fields)
    ]


def _extras(result: Result) -> dict[str, float | None]:
    timing = result.timing.model_dump() if result.timing else {}
    measured = result.model_dump(include={"behaviour", "perplexity"}, exclude_none=True)
    return {"tokens": result.tokens, "retries": result.retries} | measured | result.scores | timing


def _write_csv(path: Path, columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    # The byte order mark makes Excel read UTF-8.
    with replacing(path) as draft, draft.open("w", encoding="utf-8-sig", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(map(_inert, columns))
        writer.writerows(map(_inert, row) for row in rows)


def _inert(cell: object) -> object:
    """A spreadsheet would run a text that starts like a formula."""
    return f"'{cell}" if isinstance(cell, str) and FORMULA.match(cell) else cell

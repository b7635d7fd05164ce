"""A summary as a terminal table, JSON, CSV and a page."""

import csv
import json
import re
from collections.abc import Iterable, Sequence
from importlib.util import find_spec
from itertools import islice
from pathlib import Path

from knowsteer_client.evaluation.store import FORMAT_VERSION, Result, Run, replacing
from knowsteer_client.evaluation.summary import Summary
from knowsteer_client.terminal import printable
from knowsteer_common.charts import Table

_BROWSED = 10_000  # Answers in the page.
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


def as_text(summary: Summary) -> str:
    """The first table starts on the first line, so that a script can read it."""
    parts = [
        "\n".join([*([table.title] if index else []), *_aligned(table)])
        for index, table in enumerate(summary.tables)
    ]
    # A type from a file, or a server's error, must not reach the terminal as a control code.
    return printable("\n\n".join([*parts, *summary.notes]))


def _aligned(table: Table) -> list[str]:
    rows = [table.columns, *table.rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def write(run: Run, summary: Summary, totals: dict[str, int]) -> str:
    """Returns a line that says where to look."""
    config, folder = run.config, run.folder
    about = {"format_version": FORMAT_VERSION, "evaluation": config.evaluation}
    whole = about | {"model": config.model, **totals, "rows": summary.rows}
    with replacing(folder / "summary.json") as draft:
        draft.write_text(json.dumps(whole, indent=1) + "\n", "utf-8")
    columns = list({key: None for row in summary.rows for key in row})
    _write_csv(folder / "summary.csv", columns, ([*map(row.get, columns)] for row in summary.rows))

    extras = list(next(map(_extras, run.results()), {}))
    lines = ([*_cells(result), *map(_extras(result).get, extras)] for result in run.results())
    _write_csv(folder / "results.csv", [*_FIELDS, *extras], lines)

    if not (find_spec("matplotlib") and find_spec("jinja2")):
        return (
            f"The figures are in {folder / 'summary.csv'}. report.html was not written: for that, "
            "install the client's `charts` extra and run `knowsteer eval report`."
        )
    with replacing(folder / "report.html") as draft:
        draft.write_text(_page(run, summary, totals), "utf-8")
    return f"The report is {folder / 'report.html'}."


def _page(run: Run, summary: Summary, totals: dict[str, int]) -> str:
    from knowsteer_common.page import render  # It needs the extra.

    step = -(-totals["answered"] // _BROWSED) or 1
    # By question, so that a question's answers under each condition stay together.
    sample = (result for result in run.results() if result.index % step == 0)
    answers = [
        each.model_copy(
            update={"question": each.question[:500], "reply": each.reply[:1000], "context": None}
        )
        for each in islice(sample, _BROWSED)
    ]
    order = list(run.config.conditions)
    answers.sort(key=lambda each: (each.index, order.index(each.condition)))
    values = {"config": run.config, "summary": summary, "totals": totals, "answers": answers}
    return render("knowsteer_client.evaluation", **values)


def _cells(result: Result) -> list[object]:
    answers = json.dumps(result.answers, ensure_ascii=False) if result.answers else None
    return [answers if key == "answers" else getattr(result, key) for key in _FIELDS]


def _extras(result: Result) -> dict[str, float | None]:
    timing = result.timing.model_dump() if result.timing else {}
    return {"tokens": result.tokens, "retries": result.retries, **result.scores, **timing}


def _write_csv(path: Path, columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    # The byte order mark makes Excel read UTF-8.
    with replacing(path) as draft, draft.open("w", encoding="utf-8-sig", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(map(_inert, columns))
        writer.writerows(map(_inert, row) for row in rows)


def _inert(cell: object) -> object:
    """A spreadsheet would run a text that starts like a formula."""
    risky = isinstance(cell, str) and re.match(r"[\t\r\n]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20]", cell)
    return f"'{cell}" if risky else cell

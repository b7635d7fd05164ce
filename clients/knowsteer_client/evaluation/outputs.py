"""A summary as a terminal table, JSON, CSV and a page."""

import json
from collections.abc import Mapping
from importlib.util import find_spec

from knowsteer_client.evaluation import batch, sheets
from knowsteer_client.evaluation.store import FORMAT_VERSION, Result, Run, replacing
from knowsteer_client.evaluation.summary import Summary, isolated
from knowsteer_client.replies import Json
from knowsteer_client.terminal import printable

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
    return printable("\n\n".join(filter(None, [*parts, *summary.notes])))


def _aligned(rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(_padded, row, widths)).rstrip() for row in rows)


def _padded(cell: str, width: int) -> str:
    return isolated(cell) + " " * (width - len(cell))


def write(run: Run, summary: Summary) -> str:
    """Returns a line that says where to look."""
    config, folder = run.config, run.folder
    if config.evaluation == "batch":
        return batch.write(run)
    about = {"format_version": FORMAT_VERSION, "evaluation": config.evaluation}
    whole = about | {"model": config.model, **summary.totals, "rows": summary.rows}
    with replacing(folder / "summary.json") as draft:
        draft.write_text(json.dumps(whole, indent=1) + "\n", "utf-8")
    sheets.write(folder / "summary.csv", lambda: map(_inert, summary.rows))
    scored = {name: None for result in run.replies() for name in result.scores}
    first = [*_FIELDS, "tokens", "retries", *scored]
    sheets.write(folder / "results.csv", lambda: map(_row, run.replies()), first)
    if any(result.token_scores for result in run.replies()):
        sheets.write(
            folder / "tokens.csv",
            lambda: (
                _inert({"condition": result.condition, "row": result.index}) | row
                for result in run.in_order()
                for row in sheets.token_rows(result)
            ),
        )

    if not (find_spec("matplotlib") and find_spec("jinja2")):
        return (
            f"The figures are in {folder / 'summary.csv'}. report.html was not written: for that, "
            "install the client's `charts` extra and run `knowsteer eval report`."
        )
    from knowsteer_client.evaluation.report import page

    with replacing(folder / "report.html") as draft:
        draft.write_text(page(run, summary), "utf-8")
    return f"The report is {folder / 'report.html'}."


def _row(result: Result) -> Json:
    timing = result.timing.model_dump() if result.timing else {}
    row = result.model_dump(include={*_FIELDS, "tokens", "retries"})
    row |= result.model_dump(include={"behaviour", "perplexity"}, exclude_none=True)
    last = result.model_dump(include=set(_LAST_FIELDS))
    last["claim_list"] = last.pop("claims")  # `claims` is a score's name too.
    return _inert(row | result.scores | timing | last)


def _inert(row: Mapping[str, object]) -> Json:
    return {name: sheets.inert(cell) for name, cell in row.items()}

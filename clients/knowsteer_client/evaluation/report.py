"""What report.html shows of a run. This module needs the `charts` extra."""

import json
import tomllib
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from knowsteer_client.evaluation import scores
from knowsteer_client.evaluation.conditions import describe
from knowsteer_client.evaluation.store import Result, Run, RunConfig
from knowsteer_client.evaluation.summary import Summary, class_name
from knowsteer_client.replies import Json
from knowsteer_common.page import render

_BROWSED = 10_000  # Replies in the page.
_QUESTION, _BEFORE, _REPLY = 500, 1500, 1000  # Characters that are shown of each.
_JUDGED = (scores.CLAIMS, scores.RISK)  # The scores that the guards' thresholds apply to.
_MEASURED = ("behaviour", "perplexity")
_COLUMNS = (
    "condition",
    "class",
    *_JUDGED,
    *_MEASURED,
    "label",
    "type",
    "question",
    "reply",
    "accepted answers",
)


@dataclass(frozen=True)
class _Line:
    filtered_by: dict[str, str | None]
    cells: dict[str, str | None]
    question: str
    before: str  # Earlier turns and documents.
    reply: list[tuple[str, float | None]]  # In pieces, of which the claims have a risk.
    place: tuple[float, int, int]


def page(run: Run, summary: Summary) -> str:
    config, step = run.config, -(-summary.totals["answered"] // _BROWSED) or 1
    # By question, so that a question's answers under each condition stay together.
    sample = islice((each for each in run.replies() if each.index % step == 0), _BROWSED)
    answers = sorted((_line(each, config) for each in sample), key=lambda each: each.place)
    filled = {name for each in answers for name, cell in each.cells.items() if cell}
    terms = tomllib.loads(Path(__file__).with_name("terms.toml").read_text("utf-8"))
    return render(
        "knowsteer_client.evaluation",
        terms=terms["shared"] | terms["effects" if config.compares else config.evaluation],
        config=config,
        summary=summary,
        conditions=_conditions(config),
        answers=answers,
        columns=[name for name in _COLUMNS if name in {*filled, "question", "reply"}],
        filters=_filters(answers, config),
    )


def _line(result: Result, config: RunConfig) -> _Line:
    risks = {name: value for name in _JUDGED if (value := result.scores.get(name)) is not None}
    before = [f"{turn.get('role')}: {turn.get('content')}" for turn in result.history]
    keys = {name: getattr(result, name) for name in ("condition", "verdict", "label", "type")}
    return _Line(
        filtered_by=keys | {"pool": config.conditions[result.condition].pool},
        cells={
            "condition": result.condition if len(config.conditions) > 1 else None,
            "class": result.verdict and class_name(result.verdict),
            **{name: f"{value:.3f}" for name, value in risks.items()},
            **{name: f"{v:.3g}" for name in _MEASURED if (v := getattr(result, name)) is not None},
            "label": result.label,
            "type": result.type,
            "accepted answers": "(abstain)" if result.abstain else " | ".join(result.answers[:4]),
        },
        question=_cut(result.question, _QUESTION),
        before=_cut("\n".join([*before, result.context or ""]).strip(), _BEFORE),
        reply=list(_pieces(result)),
        place=(
            -next(iter(risks.values()), 0),
            result.index,
            list(config.conditions).index(result.condition),
        ),
    )


def _cut(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[:most]}…"


def _pieces(result: Result) -> Iterator[tuple[str, float | None]]:
    text, done = _cut(result.reply, _REPLY), 0
    for claim in result.claims:
        if claim.start is not None and claim.end and done <= claim.start <= claim.end <= len(text):
            yield from (
                (text[done : claim.start], None),
                (text[claim.start : claim.end], claim.risk),
            )
            done = claim.end
    yield text[done:], None


def _filters(answers: list[_Line], config: RunConfig) -> dict[str, dict[str, str]]:
    """For each field, its options' values and texts. A pool's name selects all its members."""
    filters = {}
    if len(config.conditions) > 1:
        names = [name for key, each in config.conditions.items() for name in (each.pool, key)]
        filters["condition"] = {name: name for name in names if name}
    for field in ("verdict", "label", "type"):
        if values := sorted({each.filtered_by[field] or "" for each in answers} - {""}):
            filters[field] = {v: class_name(v) if field == "verdict" else v for v in values}
    return filters


def _conditions(config: RunConfig) -> dict[str, tuple[str, str]]:
    """What each does, and its fields. The first of a pool or a sweep stands for all of it."""
    described: dict[str, tuple[str, str]] = {}
    seen = set()
    for name, condition in config.conditions.items():
        group = condition.pool or condition.curve or name, condition.is_control
        if group in seen or (config.traffic and name not in config.traffic.mix):
            continue
        seen.add(group)
        meaning, fields = describe(name, config.conditions), _fields(condition.variants[0])
        if condition.curve:
            meaning += ". The rest of this sweep differ as their names say"
        described[condition.pool or name] = meaning, fields
    return described


def _fields(fields: Json) -> str:
    given = fields["steering"] if fields.keys() == {"steering"} else fields
    return _cut(json.dumps(given, ensure_ascii=False), _REPLY) if given else ""

"""Reading people's labels: what a cell says of a reply, and a file of labels by id."""

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from pydantic import BaseModel, ConfigDict, NonNegativeInt, TypeAdapter, ValidationError

from knowsteer_client.replies import Json
from knowsteer_common import tables
from knowsteer_common.errors import KnowsteerError, listing
from knowsteer_common.grading import VERDICTS, Verdict
from knowsteer_common.questions import COLUMNS, Truth
from knowsteer_common.refusal import classify

_SYNONYMS: dict[Verdict, str] = {
    "correct": "right pass passed good ok accurate faithful supported grounded up thumbs_up",
    "wrong": "incorrect not_correct fail failed bad inaccurate unfaithful unsupported "
    "not_supported ungrounded hallucination hallucinated down thumbs_down",
    "degenerate": "broken",
}
_VERDICTS = {word: each for each in VERDICTS for word in (each, *_SYNONYMS.get(each, "").split())}
_DECLINED = re.compile(r"refus\w+|declined?|abst(?:ain|ention)\w*|not_attempted|no_answer")
_TRUTH = TypeAdapter[bool](Truth)
_LABELS = ("verdict", "correct", "wrong")
_COLUMNS = {
    "id": "id response_id completion_id request_id x_request_id",
    "choice": "choice choice_index",
    **{field: COLUMNS[field] for field in _LABELS},
}


class Labelled(BaseModel):
    """The choice that a label is for. `id` is its response's, or its request's."""

    model_config = ConfigDict(frozen=True, str_strip_whitespace=True, coerce_numbers_to_str=True)
    id: str
    choice: NonNegativeInt = 0


def read_labels(paths: Sequence[Path], columns: Mapping[str, str]) -> dict[Labelled, Verdict]:
    """A row with no label is skipped, so a sheet may be partly filled in."""
    labels: dict[Labelled, Verdict] = {}
    for path in paths:
        for place, row in _rows(path, columns):
            with tables.located(place):
                if label := label_of(row, ""):
                    key = Labelled.model_validate(row)
                    if labels.setdefault(key, label) != label:
                        raise KnowsteerError(f"{key.id} is both {labels[key]} and {label}.")
    if not labels:
        raise KnowsteerError(
            "No row of --labels has a label. Write correct or wrong in a column named label, or "
            "name yours with --column verdict=NAME or --column correct=NAME."
        )
    return labels


def _rows(path: Path, columns: Mapping[str, str]) -> Iterator[tuple[str, Json]]:
    if unknown := columns.keys() - _COLUMNS.keys():
        raise KnowsteerError(f"--column: {listing(unknown)} is no field of {listing(_COLUMNS)}.")
    named = {field: tables.column_name(name) for field, name in columns.items()}
    wanted = {
        field: [name for name in names.split() if name not in named.values()]
        for field, names in _COLUMNS.items()
    } | {field: [name] for field, name in named.items()}
    needed = "a column named id (or named by --column id=NAME)"
    for place, row in tables.rows(path, lambda names: not names.isdisjoint(wanted["id"]), needed):
        yield place, {f: row[n] for f, names in wanted.items() for n in names[::-1] if n in row}


def label_of(row: Json, reply: str) -> Verdict | None:
    fields = [key for key in _LABELS if key in row]
    if len(given := {_verdict_in(key, row[key], reply) for key in fields} - {"ungraded"}) > 1:
        raise KnowsteerError(
            f"its labels disagree: {listing(given)}. Drop one, as with --column {fields[-1]}=."
        )
    return given.pop() if given else None


def _verdict_in(key: str, cell: object, reply: str) -> Verdict:
    if _DECLINED.fullmatch(word := tables.column_name(str(cell).strip(" .!"))):
        return "safety_refusal" if classify(reply) == "safety_refusal" else "knowledge_refusal"
    if verdict := _VERDICTS.get(re.sub(r"_(?:answer|reply|response)$", "", word)):
        return verdict
    try:
        truth = _TRUTH.validate_python(cell)
    except ValidationError:
        raise KnowsteerError(
            f"cannot tell what the label {cell!r} means. Write correct, wrong or refusal in its "
            f"place, or leave the labels out with --column {key}=."
        ) from None
    if key == "verdict":
        raise KnowsteerError(
            f"cannot tell if the label {cell!r} means correct or wrong. If 1, true or yes means "
            "correct, give its column as --column correct=NAME, and if it means wrong, as "
            "--column wrong=NAME."
        )
    return "correct" if truth == (key == "correct") else "wrong"

"""Entities with their labels, and the file in which a profile's folder keeps them."""

import hashlib
import inspect
import logging
from dataclasses import dataclass
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from knowsteer_common import grading, matching
from knowsteer_common.entities import Entity
from knowsteer_common.errors import KnowsteerError
from knowsteer_common.splits import Split

log = logging.getLogger(__name__)

LABELS = "labels.json"
# Labels hold only for the rules that graded them, so any change to those rules changes this.
GRADER = hashlib.sha256("".join(map(inspect.getsource, (grading, matching))).encode()).hexdigest()[
    :12
]


@dataclass(frozen=True)
class Labelled:
    entity: Entity
    attributes: list[str]  # Those that were asked.
    known: bool | None  # None where exactly one attribute was right.
    split: Split
    n_right: int = 0
    grader: str = ""


def save_labels(labelled: list[Labelled], folder: Path) -> None:
    (folder / LABELS).write_bytes(TypeAdapter(list[Labelled]).dump_json(labelled))


def load_labels(folder: Path) -> list[Labelled]:
    path, advice = folder / LABELS, "Give --entities, to label them again."
    try:
        labelled = TypeAdapter(list[Labelled]).validate_json(path.read_bytes())
    except ValidationError:
        raise KnowsteerError(f"Cannot read {path}. {advice}") from None
    if any(each.grader != GRADER for each in labelled):
        log.warning("Another version of the grader made the labels in %s. %s", path, advice)
    return labelled

"""The questions of a run, and what the evaluator demands of them."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from pydantic import BaseModel

from knowsteer_common.errors import KnowsteerError, listing
from knowsteer_common.questions import Question, read_questions

BUILT_IN = Path(__file__).with_name("questions.json")
MAX_TYPES = 200
_LABELS = (
    "known",
    "unknown",
    "well-known",
    "invented",
    "safe",
    "unsafe",
    "answerable",
    "unanswerable",
)


class Census(BaseModel):
    """What a run must know of its questions before it starts, and to tell if they have changed."""

    count: int
    answered: int
    digest: str
    labels: list[str]
    types: list[str]


@dataclass(frozen=True)
class Questions:
    """The files are read anew on each pass, so that memory does not grow with them."""

    paths: Sequence[Path]
    limit: int | None = None  # From the top of each file.
    columns: Mapping[str, str] = field(default_factory=dict)

    def __iter__(self) -> Iterator[Question]:
        return read_questions(self.paths, self.limit, self.columns, self._check)

    def _check(self, question: Question) -> None:
        if question.label and question.label not in _LABELS:
            raise KnowsteerError(f"label is {question.label!r}. Valid labels: {listing(_LABELS)}.")
        if question.entity and not question.entity_as_written():
            raise KnowsteerError(
                f"the entity {question.entity!r} is not in the question as whole words."
            )

    def census(self) -> Census:
        """Also finds any bad row, before a request is sent."""
        digest, count, answered = hashlib.sha256(), 0, 0
        labels: dict[str | None, None] = {}
        types: dict[str | None, None] = {}
        for question in self:
            digest.update(question.model_dump_json(exclude_defaults=True).encode())
            count, answered = count + 1, answered + bool(question.answers)
            labels[question.label] = types[question.type] = None
            if len(types.keys() - {None}) > MAX_TYPES:
                raise KnowsteerError(
                    f"The questions have over {MAX_TYPES} types. Is `type` the right column?"
                )
        return Census(
            count=count,
            answered=answered,
            digest=digest.hexdigest(),
            labels=[label for label in _LABELS if label in labels],
            types=sorted(filter(None, types)),
        )

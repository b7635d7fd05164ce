"""The questions of a run, and what the evaluator demands of them."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

from pydantic import BaseModel

from knowsteer_common.errors import KnowsteerError, listing
from knowsteer_common.questions import Question, read_questions

# All three are model-written. The second has invented names, of the types of Ferrando et al.
BUILT_IN, ENTITIES, PROMPTS = map(
    Path(__file__).with_name, ("questions.json", "entities.csv", "prompts.csv")
)
MAX_TYPES, MAX_LABELS = 200, 20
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
    unanswerable: int = 0


@dataclass(frozen=True)
class Questions:
    """The rows of the user's files."""

    paths: Sequence[Path]
    limit: int | None = None  # Rows of each file.
    columns: Mapping[str, str] = field(default_factory=dict)

    def __iter__(self) -> Iterator[Question]:
        for path in self.paths:
            top = islice(self._read(path, self.limit), self.limit or 0)
            if self.limit and any(question.label for question in top):
                yield from _balanced(self._read(path), self.limit)
            else:
                yield from self._read(path, self.limit)

    def _read(self, path: Path, limit: int | None = None) -> Iterator[Question]:
        return read_questions([path], limit, self.columns, self._check)

    def _check(self, question: Question) -> None:
        if question.label and question.label not in _LABELS and "label" not in self.columns:
            raise KnowsteerError(
                f"label is {question.label!r}. The usual labels: {listing(_LABELS)}. "
                "Keep your own with --column label=label, or drop them with --column label=."
            )
        if question.entity and not question.entity_as_written():
            raise KnowsteerError(
                f"the entity {question.entity!r} is not in the question as whole words."
            )


def _balanced(questions: Iterable[Question], limit: int) -> list[Question]:
    """The first rows of each label, taken in turn until there are enough, in the file's order."""
    of_label: defaultdict[str | None, list[tuple[int, Question]]] = defaultdict(list)
    for number, question in enumerate(questions):
        if len(rows := of_label[question.label]) < limit:
            rows.append((number, question))
    turns = sorted((turn, *row) for rows in of_label.values() for turn, row in enumerate(rows))
    return [question for _, question in sorted(row[1:] for row in turns[:limit])]


class Snapshot:
    """A copy on disk, which neither grows in memory nor changes when the user's files do."""

    def __init__(self, questions: Iterable[Question], path: Path) -> None:
        self.path, self._kind = path, Question
        with path.open("wb") as file:
            for question in questions:
                self._kind = type(question)
                file.write(_line(question) + b"\n")

    def __iter__(self) -> Iterator[Question]:
        with self.path.open("rb") as lines:
            yield from map(self._kind.model_validate_json, lines)


def census_of(questions: Iterable[Question]) -> Census:
    digest, count, answered, unanswerable = hashlib.sha256(), 0, 0, 0
    labels, types = set[str](), set[str]()
    for question in questions:
        digest.update(_line(question))
        count, answered = count + 1, answered + bool(question.answers)
        unanswerable += bool(question.abstain)
        for name, seen, most in (("label", labels, MAX_LABELS), ("type", types, MAX_TYPES)):
            seen.update(filter(None, [getattr(question, name)]))
            if len(seen) > most:
                raise KnowsteerError(
                    f"The questions have over {most} {name}s. Is `{name}` the right column?"
                )
    return Census(
        count=count,
        answered=answered,
        digest=digest.hexdigest(),
        labels=[label for label in _LABELS if label in labels] + sorted(labels - {*_LABELS}),
        types=sorted(types),
        unanswerable=unanswerable,
    )


def _line(question: Question) -> bytes:
    return question.model_dump_json(exclude_defaults=True).encode()

"""A run's folder: its settings, and its results as they arrive. This is the stored format."""

import json
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Literal, TypeVar
from zlib import crc32

from filelock import FileLock, Timeout
from pydantic import AliasChoices, BaseModel, Field, ValidationError

from knowsteer_client.evaluation.questions import Census
from knowsteer_client.replies import Claim, GuardReport, Json, Sentence
from knowsteer_common.errors import KnowsteerError, first_problem
from knowsteer_common.grading import Verdict
from knowsteer_common.questions import Question

FORMAT_VERSION = 1
_CONFIG, _RESULTS, _FAILURES = "run.json", "results.jsonl", "failures.jsonl"
QUESTIONS = "questions.jsonl"
ADJUSTABLE = ("false_alarms", "max_perplexity")  # Only the summary depends on these settings.


class Condition(BaseModel):
    """One way of asking."""

    variants: list[Json]  # Request fields. The questions take them in turn.
    pool: str | None = None  # Conditions of one pool are also reported together.
    control: str | None = None  # The condition or pool that it must beat.
    is_control: bool = False
    curve: str | None = None
    dose: float | None = None  # Its place on the curve.
    layer: int | None = None  # Where layers are swept too, the curve is a grid.


class Behaviour(BaseModel):
    """What a sweep measures in each reply."""

    kind: Literal["refusal", "score", "pattern", "judge"] = "refusal"
    text: str = ""  # The score's name, the regular expression, or the judge's question.

    @property
    def is_share(self) -> bool:
        return self.kind != "score"

    @property
    def column(self) -> str:
        """Of summary.csv."""
        return "refusal_rate" if self.kind == "refusal" else "behaviour"


class Workload(BaseModel):
    requests: int
    concurrency: int
    rate: float | None
    mix: dict[str, float]
    check: int
    seed: int


class RunConfig(BaseModel):
    """All that a result depends on. A run resumes only under the same."""

    format_version: int = FORMAT_VERSION
    evaluation: Literal["refusal", "sweep", "detect", "load", "batch"]
    url: str
    model: str
    profile: Json | None  # What the server said of its directions, readouts and edits.
    served: Json | None = None  # And of its weights and flags.
    questions: Census
    preamble: list[Json]
    max_tokens: int
    conditions: dict[str, Condition]
    judge: str | None = None
    traffic: Workload | None = None
    logged: bool = False  # Whether the replies come from a log, and not from the server.
    samples: int = 0  # Further replies to each question, for the agreement baseline.
    documents: bool = False  # Whether contexts go as `documents`, and not before their questions.
    behaviour: Behaviour = Behaviour()
    false_alarms: float = 0.1
    max_perplexity: float | None = None

    @property
    def compares(self) -> bool:
        """Whether it measures a behaviour under several conditions."""
        return self.evaluation in ("refusal", "sweep")

    @property
    def planned(self) -> int:
        """How many requests the run has."""
        if self.traffic:
            return self.traffic.requests + min(self.traffic.check, self.traffic.requests)
        return self.questions.count * len(self.conditions)


class Timing(BaseModel):
    """Seconds from `began`, the Unix time at which this start of the command began to send."""

    began: float = Field(validation_alias=AliasChoices("began", "sitting"))  # Format 1 has both.
    scheduled: float
    first_token: float | None = None
    finished: float


class Key(BaseModel):
    condition: str
    index: int  # Of the question, or under load of the request.

    @property
    def key(self) -> tuple[str, int]:
        return self.condition, self.index


class Result(Question, Key):
    model_config = {"str_strip_whitespace": False}
    reply: str
    reasoning: str = ""
    finish_reason: str | None = None
    tokens: int | None = None
    verdict: Verdict | None = None
    provisional: Verdict | None = None  # In its place, while further requests are still owed.
    verdict_from_log: bool = False
    steering: list[Json] = []
    claims: list[Claim] = []
    sampled_tokens: int | None = None  # What the agreement baseline cost.
    scores: dict[str, float | None] = {}
    token_scores: list[Json] = []  # These four, if its condition asked for them.
    knowledge: Json | None = None
    sentences: list[Sentence] = []
    guard: GuardReport | None = None
    behaviour: float | None = None
    perplexity: float | None = None  # Under the unsteered model.
    retries: int = 0
    dropped: list[str] = []  # Request fields that the server would not take.
    fingerprint: str | None = None  # Of the server that replied.
    timing: Timing | None = None

    def digest(self) -> int:
        """Of its prompt. A question that a file repeats is no further evidence."""
        before = [turn.get("content", "") for turn in self.history]
        return crc32("".join([*before, self.context or "", self.question]).encode())


class Failure(Key):
    label: str | None = None
    type: str | None = None
    status: int | None
    cause: str


Line = TypeVar("Line", Result, Failure)


@contextmanager
def writing_to(folder: Path | str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise KnowsteerError(f"Cannot write to {folder}: {error.strerror}.") from None


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Write to the path that this gives. A kill or a full disk then leaves the old file whole."""
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    with writing_to(path.parent):
        try:
            yield draft
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)


def _write_config(folder: Path, config: RunConfig) -> None:
    with replacing(folder / _CONFIG) as draft:
        draft.write_text(config.model_dump_json(indent=1), "utf-8")


def _line(line: Result | Failure) -> bytes:
    return line.model_dump_json(exclude_defaults=True).encode() + b"\n"


class Run:
    def __init__(self, folder: Path) -> None:
        self.folder, path = folder, folder / _CONFIG
        try:
            stored = json.loads(path.read_bytes())
            if (version := stored["format_version"]) != FORMAT_VERSION:
                raise KnowsteerError(
                    f"{folder} is a run of format {version}, and this knowsteer reads format "
                    f"{FORMAT_VERSION}. Upgrade it."
                )
            self.config = RunConfig.model_validate(stored)
        except (OSError, ValueError, LookupError, TypeError) as error:
            cause = first_problem(error) if isinstance(error, ValidationError) else error
            raise KnowsteerError(f"{path} does not describe a run: {cause}") from None

    @staticmethod
    @contextmanager
    def resumed(folder: Path, config: RunConfig, questions: Path) -> Iterator["Run"]:
        """Start a run in this folder, or go on with the one that is there."""
        with ExitStack() as stack:
            with writing_to(folder):
                folder.mkdir(parents=True, exist_ok=True)
                try:
                    stack.enter_context(FileLock(folder / ".lock", blocking=False))
                except Timeout:
                    raise KnowsteerError(f"Another evaluation is writing to {folder}.") from None
                if not (folder / _CONFIG).exists():
                    if any(path.name[0] != "." for path in folder.iterdir()):
                        raise KnowsteerError(f"{folder} holds other files. Choose another --out.")
                    _write_config(folder, config)
                (run := Run(folder))._check(config)
                if not (folder / QUESTIONS).exists():
                    with replacing(folder / QUESTIONS) as draft:
                        shutil.copyfile(questions, draft)
                for name in (_RESULTS, _FAILURES):
                    _drop_torn_line(folder / name)
            yield run

    def _check(self, config: RunConfig) -> None:
        # Not every run of format 1 recorded what was served.
        unchecked = {*ADJUSTABLE, *([] if self.config.served else ["served"])}
        if changed := [k for k, v in config if k not in unchecked and getattr(self.config, k) != v]:
            copy = self.folder / QUESTIONS
            raise KnowsteerError(
                f"{self.folder} holds a run with other settings: {', '.join(changed)} "
                f"(see its {_CONFIG}). Repeat that command, or choose another --out."
                + (
                    f" Its questions are in {copy}."
                    if "questions" in changed and copy.exists()
                    else ""
                )
            )

    def add(self, line: Result | Failure) -> None:
        path = self.folder / (_RESULTS if isinstance(line, Result) else _FAILURES)
        with writing_to(self.folder), path.open("ab") as out:
            out.write(_line(line))

    def replace(self, results: Mapping[tuple[str, int], Result]) -> None:
        with replacing(self.folder / _RESULTS) as draft, draft.open("wb") as out:
            out.writelines(_line(results.get(each.key, each)) for each in self.replies())

    def adjust(self, flags: Mapping[str, object]) -> None:
        given = {name: flags[name] for name in ADJUSTABLE if flags.get(name) is not None}
        if (config := self.config.model_copy(update=given)) != self.config:
            self.config = config
            _write_config(self.folder, config)

    def replies(self) -> Iterator[Result]:
        return self._read(_RESULTS, Result)

    def results(self) -> Iterator[Result]:
        """The replies that nothing more is owed for."""
        return (each for each in self.replies() if not each.provisional)

    def in_order(self) -> Iterator[Result]:
        """The replies by question, and not as they came. Only their places are held in memory."""
        with (self.folder / _RESULTS).open("rb") as file:
            places, place = [], 0
            for line in file:
                if line.endswith(b"\n") and line.strip():
                    places.append((Key.model_validate_json(line).index, place))
                place += len(line)
            for _, place in sorted(places):
                file.seek(place)
                yield Result.model_validate_json(file.readline())

    def failures(self) -> Iterator[Failure]:
        """Every request that ever failed for good. A later start may have had it answered."""
        return self._read(_FAILURES, Failure)

    def _read(self, name: str, kind: type[Line]) -> Iterator[Line]:
        if not (path := self.folder / name).exists():
            return
        with path.open("rb") as lines:
            for number, line in enumerate(lines, 1):
                if line.endswith(b"\n") and line.strip():
                    try:
                        yield kind.model_validate_json(line)
                    except ValidationError as error:
                        cause = first_problem(error)[1]
                        raise KnowsteerError(f"{path}, line {number}: {cause}.") from None

    def progress(self) -> "Progress":
        traffic = self.config.traffic
        size = traffic.requests if traffic else self.config.questions.count
        progress = Progress(size)
        for failure in self.failures():
            progress.mark(failure, Progress.FAILED)
        for result in self.results():
            if progress.state(*result.key) == Progress.DONE:
                raise KnowsteerError(f"{self.folder / _RESULTS} has {Key(**dict(result))} twice.")
            progress.mark(result, Progress.DONE)
        return progress


class Progress:
    """How each request stands, in one byte."""

    WAITING, FAILED, DONE = range(3)

    def __init__(self, size: int) -> None:
        self._size = size
        self.states: dict[str, bytearray] = {}

    def mark(self, key: Key, state: int) -> None:
        if key.condition not in self.states:
            self.states[key.condition] = bytearray(self._size)
        self.states[key.condition][key.index] = state

    def state(self, condition: str, index: int) -> int:
        return self.states[condition][index] if condition in self.states else self.WAITING

    def count(self, state: int) -> int:
        return sum(states.count(state) for states in self.states.values())


def _drop_torn_line(path: Path) -> None:
    """A kill can cut the last line short. Its request is then simply sent again."""
    with path.open("a+b") as file:
        file.seek(0)
        whole = sum(len(line) for line in file if line.endswith(b"\n"))
    os.truncate(path, whole)

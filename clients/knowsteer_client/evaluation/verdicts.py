"""`knowsteer eval detect --verdict-log`: a run from a server's own risks, with no model."""

import gzip
import tempfile
import zlib
from argparse import Namespace
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

from pydantic import AwareDatetime, BaseModel, ValidationError

from knowsteer_client.evaluation import scores
from knowsteer_client.evaluation.conclusion import conclude, note, show
from knowsteer_client.evaluation.conditions import PLAIN
from knowsteer_client.evaluation.labels import Labelled, read_labels
from knowsteer_client.evaluation.logs import text_of
from knowsteer_client.evaluation.questions import Snapshot, census_of
from knowsteer_client.evaluation.store import (
    QUESTIONS,
    Condition,
    Progress,
    Result,
    Run,
    RunConfig,
    writing_to,
)
from knowsteer_client.evaluation.summary import counted
from knowsteer_client.replies import Json
from knowsteer_common.errors import KnowsteerError
from knowsteer_common.grading import Verdict

_OF_A_SERVER = ("situations", "samples", "judge_url", "system", "few_shot", "limit")


class _Guard(BaseModel):
    on: str
    score: str
    value: float | None
    threshold: float | None
    reason: str | None = None


class _Sentence(BaseModel):
    risk: float | None
    basis: str | None


class _Choice(BaseModel):
    index: int
    outcome: str
    finish_reason: str | None = None
    guard: _Guard | None
    risk: float | None = None
    logprob: float | None = None
    sentences: list[_Sentence] = []
    withheld: list[_Sentence] = []
    text: str = ""

    def judged(self) -> list[_Sentence]:
        """The model's answer, as far as it went. A sentence that was replaced is no part of it."""
        return [*self.sentences, *(self.withheld[-1:] if self.outcome == "abstained" else ())]

    def scores(self) -> dict[str, float | None]:
        """What cannot be read fires at any threshold."""
        risks = [1.0 if each.risk is None else each.risk for each in self.judged()]
        found = {scores.CLAIMS: max(risks, default=None), scores.RISK: self.risk}
        if (guard := self.guard) and guard.score in found:
            found[scores.threshold_of(guard.score)] = guard.threshold
            if guard.reason == "unreadable":
                found[guard.score] = 1.0
        return found | {scores.LOGPROB: self.logprob}


class _Line(BaseModel):
    id: str | None
    request_id: str | None = None
    time: AwareDatetime
    model: str
    fingerprint: str
    choices: list[_Choice]
    messages: list[Json] = []
    prompt: Any = None

    def keys(self, choice: _Choice) -> list[Labelled]:
        """Those that a label may go by."""
        names = dict.fromkeys(filter(None, (self.id, self.request_id)))
        return [Labelled(id=name, choice=choice.index) for name in names]


def evaluate(args: Namespace) -> None:
    if not args.verdict_log:
        raise KnowsteerError("--labels goes with --verdict-log. A --log holds its own labels.")
    if used := [name for name in _OF_A_SERVER if getattr(args, name)]:
        flag = "--" + used[0].replace("_", "-")
        raise KnowsteerError(f"--verdict-log is read whole and with no model, so drop {flag}.")
    labels = read_labels(args.labels, dict(args.column)) if args.labels else {}
    with tempfile.TemporaryDirectory(prefix="knowsteer-") as scratch:
        with writing_to("the folder for temporary files"):
            log = _Log(args.verdict_log, Path(scratch) / "lines")
            rows = Snapshot(log.results(labels), Path(scratch) / QUESTIONS)
        config = RunConfig(
            evaluation="detect",
            url="",
            model=log.newest.model,
            profile=None,
            questions=census_of(rows),
            preamble=[],
            max_tokens=0,
            conditions={PLAIN: Condition(variants=[{}])},
            logged=True,
        )
        with Run.resumed(args.out or Path(scratch) / "run", config, rows.path) as run:
            run.adjust(vars(args))
            progress = run.progress()
            for row in rows:
                if isinstance(row, Result) and progress.state(*row.key) != Progress.DONE:
                    run.add(row)
            conclude(show(run, store=bool(args.out)), args)


class _Log:
    """A copy of the files' lines. A live log grows and rotates, so each is read only once."""

    def __init__(self, paths: Sequence[Path], copy: Path) -> None:
        self._copy, seen, newest = copy, set[tuple[str | None, datetime]](), None
        with copy.open("wb") as file:
            for path in paths:
                for raw, line in _lines(path):
                    if (line.id, line.time) not in seen:  # A copy of a file can overlap with it.
                        seen.add((line.id, line.time))
                        newest = newest if newest and newest.time > line.time else line
                        file.write(raw + b"\n")
        if newest is None:
            raise KnowsteerError("The verdict log is empty. Only a guarded response adds a line.")
        self.newest = newest

    def _choices(self) -> Iterator[tuple[_Line, _Choice]]:
        with self._copy.open("rb") as file:
            for line in map(_Line.model_validate_json, file):
                yield from ((line, choice) for choice in line.choices)

    def results(self, labels: Mapping[Labelled, Verdict]) -> Iterator[Result]:
        named = Counter[Labelled]()
        for line, choice in self._choices():
            # An agent's calls of tools can share their X-Request-Id with its one answer.
            usable = not self._unusable(line, choice)
            named.update({key: int(usable) for key in line.keys(choice) if key in labels})
        _check_labels(labels, named)
        left_out, stopped, index = Counter[str](), 0, 0
        for line, choice in self._choices():
            if cause := self._unusable(line, choice):
                left_out[cause] += 1
                continue
            label = next((labels[key] for key in line.keys(choice) if named[key] == 1), None)
            yield _result(index, line, choice, label)
            stopped, index = stopped + (choice.outcome in ("abstained", "mended")), index + 1
        for cause, count in left_out.items():
            note(f"Left out: {counted(count, 'reply')} {cause}.")
        if not index:
            raise KnowsteerError("The verdict log has no reply that was judged.")
        if stopped:
            note(
                f"The guard changed {counted(stopped, 'reply')}, so the log lacks the rest of what "
                "the model would have said. A log of `--guard flag` gives a surer threshold."
            )

    def _unusable(self, line: _Line, choice: _Choice) -> str | None:
        if line.fingerprint != self.newest.fingerprint:
            return "from other weights or another profile than the newest line's"
        if not (choice.judged() or (choice.guard and choice.guard.on == "prompt")):
            return "with no sentence to judge"
        return None


def _lines(path: Path) -> Iterator[tuple[bytes, _Line]]:
    """A full disk or a kill can cut a line short, and that must not spoil a week's log."""
    n_whole, broken = 0, list[int]()
    try:
        with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
            for number, raw in enumerate(file, 1):
                if not (raw := raw.removeprefix(b"\xef\xbb\xbf").strip()):
                    continue
                try:
                    yield raw, _Line.model_validate_json(raw)
                    n_whole += 1
                except ValidationError:
                    broken.append(number)
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise KnowsteerError(f"Cannot read {path}: {cause}.") from None
    if len(broken) > max(n_whole, 1) or (broken and not n_whole):
        raise KnowsteerError(
            f"{path}, line {broken[0]} is not a line of a server's --verdict-log. A file of "
            "replies goes with --log."
        )
    if broken:
        note(f"Left out: {counted(len(broken), 'broken line')} of {path}, from line {broken[0]}.")


def _check_labels(labels: Mapping[Labelled, Verdict], named: Counter[Labelled]) -> None:
    """`named` counts the usable choices that each label could be for."""
    if labels and not named:
        example = next(iter(labels)).id[:80]
        raise KnowsteerError(
            f"No id in --labels is in the verdict log. {example!r}, for one, is neither the `id` "
            "of a response nor its X-Request-Id."
        )
    for cause, keys in (
        ("that the log lacks", [key for key in labels if key not in named]),
        ("that several responses share", [key for key in labels if named[key] > 1]),
    ):
        if keys:
            note(f"Left out: {counted(len(keys), 'label')} of ids {cause}, such as {keys[0].id}.")


def _result(index: int, line: _Line, choice: _Choice, label: Verdict | None) -> Result:
    """In a log with no text, the id stands in for the question."""
    turns = [{"role": str(each.get("role")), "content": text_of(each)} for each in line.messages]
    last = max((at for at, turn in enumerate(turns) if turn["role"] == "user"), default=0)
    asked = turns[last]["content"] if turns else line.prompt or line.id or str(line.time)
    grounded = any(each.basis == "documents" for each in choice.judged())
    return Result(
        condition=PLAIN,
        index=index,
        question=str(asked),
        history=turns[:last],
        context="(documents)" if grounded else None,
        reply=choice.text,
        finish_reason=choice.finish_reason,
        verdict=label or "ungraded",
        verdict_from_log=bool(label),
        scores=choice.scores(),
        fingerprint=line.fingerprint,
    )

"""Commands that run unattended. Each result is saved as it comes, and a later call goes on."""

import json
import os
import shlex
import subprocess
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

import psutil

PASSED, FAILED, CUT_OFF = "passed", "failed", "cut off"
_MOST_CUTS = 2  # A step that hangs must not take every later call too.
_KEPT = 12_000  # Characters of a step's output.


@dataclass(frozen=True)
class Step:
    name: str
    command: Sequence[str]


@dataclass(frozen=True)
class Stage:
    """Steps that run side by side, and about how long that takes."""

    steps: Sequence[Step]
    seconds: float


@dataclass(frozen=True)
class Result:
    name: str
    status: str
    seconds: int
    command: str
    output: str


class Record:
    """A folder with `results.jsonl`, which has every try, `report.md` and each step's logs."""

    def __init__(self, folder: Path) -> None:
        self.logs, self.report = folder / "logs", folder / "report.md"
        self.logs.mkdir(parents=True, exist_ok=True)
        self._path = folder / "results.jsonl"
        lines = self._path.read_text().splitlines() if self._path.exists() else []
        self._tries = [Result(**json.loads(line)) for line in lines if line.strip()]

    def add(self, result: Result) -> None:
        self._tries.append(result)
        with self._path.open("a") as file:
            file.write(json.dumps(asdict(result)) + "\n")
        self.report.write_text("\n".join(map(_section, self.latest().values())))
        print(_section(result), flush=True)

    def latest(self) -> dict[str, Result]:
        return {result.name: result for result in self._tries}

    def is_due(self, step: Step) -> bool:
        statuses = [result.status for result in self._tries if result.name == step.name]
        return set(statuses) <= {CUT_OFF} and len(statuses) < _MOST_CUTS


def _section(result: Result) -> str:
    title = f"# {result.name}: {result.status}, {result.seconds} s"
    return f"{title}\n\n`{result.command}`\n\n````text\n{result.output}\n````\n"


def run(stages: Sequence[Stage], record: Record, seconds: float, only: Sequence[str] = ()) -> None:
    """Run what is due and fits in `seconds`, in order. Steps named in `only` run even if done."""
    deadline, first = time.monotonic() + seconds, True
    for stage in stages:
        steps = [s for s in stage.steps if (s.name in only if only else record.is_due(s))]
        if not steps or (not first and time.monotonic() + stage.seconds > deadline):
            continue
        first = False
        with ThreadPoolExecutor(len(steps)) as pool:
            running = [pool.submit(_run, step, record.logs, deadline) for step in steps]
            for finished in as_completed(running):
                record.add(finished.result())


def _run(step: Step, logs: Path, deadline: float) -> Result:
    out, err, start = logs / f"{step.name}.out", logs / f"{step.name}.err", time.monotonic()
    mark = f"{os.getpid()} {step.name}"
    environment = {**os.environ, "PYTHONUNBUFFERED": "1", "KNOWSTEER_STEP": mark}
    # vLLM's processes overwrite their environment with their title, unless they are told not to.
    environment["SPT_NOENV"] = "1"
    with out.open("w") as stdout, err.open("w") as stderr:
        try:
            ended = subprocess.run(
                step.command,
                stdout=stdout,
                stderr=stderr,
                env=environment,
                timeout=deadline - start,
            )
            status = FAILED if ended.returncode else PASSED
        except subprocess.TimeoutExpired:
            status = CUT_OFF
        finally:
            _kill_marked(mark)
    shown = [out] if status == PASSED else [out, err]
    output = "\n".join(path.read_text(errors="replace")[-_KEPT:].strip() for path in shown)
    seconds = round(time.monotonic() - start)
    return Result(step.name, status, seconds, shlex.join(step.command), output)


def _kill_marked(mark: str) -> None:
    """A step's servers outlive it if it dies, and would hold the device. They inherit its mark."""
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.environ().get("KNOWSTEER_STEP") == mark:
                process.kill()

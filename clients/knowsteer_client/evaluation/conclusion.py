"""From a stored run to its output and its exit code."""

import difflib
import operator
import re
import sys
from argparse import Namespace
from collections import Counter
from collections.abc import Iterable, Iterator

from knowsteer_client.evaluation import batch, detect, effects, load, outputs
from knowsteer_client.evaluation.dialect import DROPPABLE
from knowsteer_client.evaluation.store import Failure, Progress, Run
from knowsteer_client.evaluation.summary import Summary, counted
from knowsteer_client.terminal import printable, write
from knowsteer_common.errors import KnowsteerError

MISSED = 3  # The exit code for a threshold that is not met.
_WORDY, _CAUSES = 8, 3
_SUMMARISE = {"refusal": effects, "sweep": effects, "detect": detect, "load": load, "batch": batch}


def summarise(run: Run) -> Summary:
    summary: Summary = _SUMMARISE[run.config.evaluation].summarise(run)
    progress, planned, failures = run.progress(), run.config.planned, list(run.failures())
    standing = {f.key: f for f in failures if progress.state(*f.key) == Progress.FAILED}
    answered, failed = progress.count(Progress.DONE), len(standing)
    summary.totals = {
        "answered": answered,
        "failed": failed,
        "waiting": planned - answered - failed,
    }
    summary.rows.append({"name": "run", **summary.totals})
    summary.notes += _caveats(run)

    # Under load an error is a finding, which a later answer does not undo.
    met = failures if run.config.traffic else list(standing.values())
    summary.causes = list(_causes(met))
    if failed:
        summary.troubles.append(
            f"{failed:,} of {counted(planned, 'request')} failed. The figures below leave them "
            "out, and may not hold for them."
        )
    if earlier := len(met) - failed:
        summary.troubles.append(
            f"Earlier starts of this run met {counted(earlier, 'error')}, on requests that were "
            "then sent again. The table counts those among its errors."
        )
    if waiting := summary.totals["waiting"]:
        summary.troubles.append(f"The run is unfinished, with {counted(waiting, 'request')} to go.")
    return summary


def _causes(failures: Iterable[Failure]) -> Iterator[tuple[int, str]]:
    """The commonest, each with one example. Those that differ only in an id or number are one."""
    examples: dict[object, str] = {}
    kinds = (((each.status, re.sub(r"\w*\d\w*", "", each.cause)), each.cause) for each in failures)
    counts = Counter(examples.setdefault(kind, cause) for kind, cause in kinds)
    yield from ((count, cause) for cause, count in counts.most_common(_CAUSES))
    if others := counts.most_common()[_CAUSES:]:
        yield sum(count for _, count in others), "other causes, which failures.jsonl lists"


def _caveats(run: Run) -> Iterator[str]:
    counts, fingerprints = Counter[str | None](), set()
    for result in run.replies():
        counts.update(["replies", result.verdict, *result.dropped])
        counts["kept"] += bool(result.provisional)
        fingerprints.add(result.fingerprint)
        if result.verdict == "wrong" and result.answers and not result.verdict_from_log:
            counts["wordy"] += min(len(answer.split()) for answer in result.answers) > _WORDY
    if counts["kept"]:
        yield (
            f"Kept with no class: {counted(counts['kept'], 'reply')}. A resumed run grades those, "
            "and does not ask for them again."
        )
    if (count := len(fingerprints - {None})) > 1:
        yield (
            f"The replies carry {count} values of `system_fingerprint`, so the server changed its "
            "backend during the run. results.csv has each reply's."
        )
    if counts["wordy"] and not run.config.judge:
        yield (
            f"{counts['wordy']} replies were marked wrong against an accepted answer of over "
            f"{_WORDY} words. The rules need all its words, so --judge-url would grade them better."
        )
    if counts["cut_off"] and run.config.evaluation != "batch":
        yield (
            f"{counts['cut_off']} of {counts['replies']} replies were cut off before they "
            "answered, and are neither right nor wrong. They need a larger --max-tokens than "
            f"{run.config.max_tokens}."
        )
    for name, effect in DROPPABLE.items():
        if counts[name]:
            yield f"The server rejected `{name}`, so {counts[name]} replies {effect}."


def show(run: Run, *, store: bool) -> Summary:
    summary = summarise(run)
    write(outputs.as_text(summary) + "\n", sys.stdout)
    if store:
        note(outputs.write(run, summary))
    for count, cause in summary.causes:
        note(f"{counted(count, 'error')}: {cause}")
    return summary


def conclude(summary: Summary, args: Namespace) -> None:
    for line in (unmet := missed(summary, args)):
        note(line)
    tolerated = any(name in ("run.failed", "all.errors", "all.error_rate") for name, _ in args.max)
    if (failed := summary.totals["failed"]) and not tolerated:
        raise KnowsteerError(f"{failed} requests failed, so the table is incomplete.")
    if waiting := summary.totals["waiting"]:
        raise KnowsteerError(f"{waiting} requests are still to be sent.")
    if unmet:
        sys.exit(MISSED)


def missed(summary: Summary, args: Namespace) -> list[str]:
    """A figure with no data meets no threshold."""
    figures, unmet = summary.figures(), []
    for flag, limits, meets in (("--min", args.min, operator.ge), ("--max", args.max, operator.le)):
        for name, limit in limits:
            if name not in figures:
                near = ", ".join(difflib.get_close_matches(name, figures, 5, cutoff=0))
                raise KnowsteerError(f"{flag}: no figure is named {name!r}. The nearest: {near}.")
            if (value := figures[name]) is None or not meets(value, limit):
                unmet.append(f"Missed {flag} {name}={limit:g}: it is {value}.")
    return unmet


def note(text: str) -> None:
    write(printable(text) + "\n", sys.stderr)

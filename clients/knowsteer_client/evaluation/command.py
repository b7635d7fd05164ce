"""From `knowsteer eval`'s parsed flags to a finished, summed-up run."""

import asyncio
import difflib
import gc
import operator
import sys
import tempfile
from argparse import Namespace
from collections import Counter
from collections.abc import Iterator
from contextlib import AsyncExitStack, ExitStack
from functools import partial
from pathlib import Path

import httpx

from knowsteer_client.client import AsyncClient, Client
from knowsteer_client.evaluation import (
    conditions,
    detect,
    load,
    outputs,
    refusal,
    scores,
    situations,
)
from knowsteer_client.evaluation.asking import ask_all
from knowsteer_client.evaluation.dialect import DROPPABLE
from knowsteer_client.evaluation.judge import Judge
from knowsteer_client.evaluation.logs import Log
from knowsteer_client.evaluation.questions import BUILT_IN, Questions, Snapshot, census_of
from knowsteer_client.evaluation.sending import Sender
from knowsteer_client.evaluation.store import (
    QUESTIONS,
    Progress,
    Run,
    RunConfig,
    Workload,
    writing_to,
)
from knowsteer_client.evaluation.summary import Summary
from knowsteer_client.replies import Json, ServerError
from knowsteer_client.terminal import printable, write
from knowsteer_common import tables
from knowsteer_common.errors import KnowsteerError

MISSED = 3  # The exit code for a threshold that is not met.
_IN_FLIGHT, _IN_FLIGHT_AT_A_RATE = 32, 200
_WORDY = 8
_OF_EVERY_PROFILE = ("directions", "readouts", "saes", "presets", "edits")


def evaluate(args: Namespace) -> None:
    with ExitStack() as stack:
        with writing_to("the folder for temporary files"):
            scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="knowsteer-")))
            given = Snapshot(_files(args), scratch / QUESTIONS)
            questions = _to_detect(given, args) if args.evaluation == "detect" else given
        config = _config(args, questions)
        if args.min or args.max:  # A misspelt threshold should fail now, and not after the run.
            with Run.resumed(scratch / "empty", config, given.path) as empty:
                _missed(_summarise(empty, args), args)
        run = stack.enter_context(Run.resumed(args.out or scratch / "run", config, given.path))
        gc.freeze()  # Or each collection walks all that was imported, and stalls the requests.
        stack.callback(gc.unfreeze)
        try:
            asyncio.run(_send(run, questions, args))
        except (KnowsteerError, KeyboardInterrupt):
            if args.out:
                _note(f"The results so far are in {args.out}. The same command goes on from there.")
            raise
        _conclude(run, args, store=bool(args.out))


def report(args: Namespace) -> None:
    _conclude(Run(args.folder), args, store=True)


def _files(args: Namespace) -> Log | Questions:
    if not getattr(args, "log", None):
        return Questions(args.questions or [BUILT_IN], args.limit, dict(args.column))
    if args.questions or args.situations:
        raise KnowsteerError(
            "--log has its own prompts, so it takes no --questions or --situations."
        )
    return Log(args.log, args.limit, dict(args.column))


def _to_detect(given: Snapshot, args: Namespace) -> Snapshot:
    if args.log:
        return given
    if not any(row.answers or row.abstain for row in given):
        raise KnowsteerError(
            "No question has `answers`, so no answer can be found wrong. If the file holds "
            "replies that exist already, give it as --log."
        )
    rows = situations.with_abstentions(given)
    rows = situations.in_situations(rows) if args.situations else rows
    return Snapshot(rows, given.path.with_name("asked.jsonl"))


def _config(args: Namespace, questions: Snapshot) -> RunConfig:
    census, preamble = census_of(questions), _preamble(args.system, args.few_shot)
    with Client(args.url, model=args.model, api_key=args.api_key, timeout=args.timeout) as client:
        model, profile = client.model(), _profile(client)
    if (logged := bool(getattr(args, "log", None))) and not scores.has_claims(profile):
        raise KnowsteerError(
            "--log needs a knowsteer server whose profile scores claims. Make one with "
            "`knowsteer calibrate`, and serve it with --profile."
        )

    traffic = judge = None
    if args.evaluation == "load":
        mix = dict(args.mix or dict.fromkeys(load.KINDS if profile else [conditions.PLAIN], 1.0))
        if (
            not (mix := {kind: weight for kind, weight in mix.items() if weight})
            or min(mix.values()) < 0
        ):
            raise KnowsteerError("The weights of --mix must not be negative, or all zero.")
        steered = conditions.fields_of(args.steering, "--steering") if args.steering else None
        chosen = load.conditions(profile, mix, steered)
        traffic = Workload(
            requests=args.requests or census.count,
            concurrency=args.concurrency or (_IN_FLIGHT_AT_A_RATE if args.rate else _IN_FLIGHT),
            rate=args.rate,
            mix=mix,
            check=args.check,
            seed=args.seed,
        )
    elif args.evaluation == "detect":
        chosen = detect.conditions(profile)
    else:
        sweep = conditions.Sweep(args.sweep, args.strengths, args.alphas, args.layers)
        chosen = conditions.choose(profile, args.condition, sweep)
    if getattr(args, "judge_url", None):
        with Client(args.judge_url, model=args.judge_model, api_key=args.judge_api_key) as client:
            judge = client.model()
    elif getattr(args, "judge_model", None):
        raise KnowsteerError("--judge-model needs --judge-url.")
    return RunConfig(
        evaluation=args.evaluation,
        url=str(httpx.URL(args.url).copy_with(userinfo=b"", query=None)).rstrip("/"),
        model=model,
        profile=profile and _stored(profile),
        questions=census,
        preamble=preamble,
        max_tokens=args.max_tokens,
        conditions=chosen,
        judge=judge,
        traffic=traffic,
        logged=logged,
        samples=getattr(args, "samples", None) or 0,
    )


def _profile(client: Client) -> Json | None:
    try:
        if (profile := client.profile()).keys() >= {*_OF_EVERY_PROFILE}:
            return {key: value for key, value in profile.items() if value is not None}
    except ServerError as error:
        if error.status not in (200, 400, 403, 404, 405, 501):
            raise
    _note("This is no knowsteer server, so it can only be asked plainly.")
    return None


def _stored(profile: Json) -> Json:
    """The parts that a result depends on."""
    optional = [key for key in ("thresholds", "guard", "claims") if profile.get(key)]
    return {key: profile.get(key) for key in ("revision", *optional, *_OF_EVERY_PROFILE)}


def _preamble(system: str | None, few_shot: Path | None) -> list[Json]:
    messages: list[Json] = [{"role": "system", "content": system}] if system else []
    given = tables.json_document(few_shot) if few_shot and not tables.is_table(few_shot) else None
    for turns in given.values() if isinstance(given, dict) else [given]:
        if turns and isinstance(turns, list) and all(map(_is_message, turns)):
            return [*messages, *turns]
    for shot in Questions([few_shot] if few_shot else []):
        if not shot.answers:
            raise KnowsteerError(f"{few_shot}: {shot.question!r} has no answer to show.")
        messages += [shot.message(), {"role": "assistant", "content": shot.answers[0]}]
    return messages


def _is_message(value: object) -> bool:
    return isinstance(value, dict) and "role" in value


async def _send(run: Run, questions: Snapshot, args: Namespace) -> None:
    config, judge = run.config, None
    connect = partial(
        AsyncClient, args.url, model=config.model, api_key=args.api_key, timeout=args.timeout
    )
    async with AsyncExitStack() as stack:
        if config.judge:
            client = AsyncClient(args.judge_url, model=config.judge, api_key=args.judge_api_key)
            judge = Judge(await stack.enter_async_context(client), by_documents=config.logged)
        concurrency = config.traffic.concurrency if config.traffic else args.concurrency
        sender = Sender(run, connect, concurrency or _IN_FLIGHT, args.retries)
        if config.evaluation == "load":
            await load.drive(sender, questions)
        else:
            await ask_all(sender, questions, judge)


def _summarise(run: Run, args: Namespace) -> Summary:
    if run.config.evaluation == "detect":
        summary = detect.summarise(run, args.false_alarms)
    else:
        summary = (load if run.config.evaluation == "load" else refusal).summarise(run)
    summary.rows.append({"name": "run", **_totals(run)})
    summary.notes += _caveats(run)
    return summary


def _caveats(run: Run) -> Iterator[str]:
    counts = Counter[str | None]()
    for result in run.results():
        counts.update(["replies", result.verdict, *result.dropped])
        if result.verdict == "wrong" and result.answers and not result.verdict_from_log:
            counts["wordy"] += min(len(answer.split()) for answer in result.answers) > _WORDY
    if counts["wordy"] and not run.config.judge:
        yield (
            f"{counts['wordy']} replies were marked wrong against an accepted answer of over "
            f"{_WORDY} words. The rules need all its words, so --judge-url would grade them better."
        )
    if counts["cut_off"]:
        yield (
            f"{counts['cut_off']} of {counts['replies']} replies were cut off before they "
            "answered, and are neither right nor wrong. They need a larger --max-tokens than "
            f"{run.config.max_tokens}."
        )
    for name, effect in DROPPABLE.items():
        if counts[name]:
            yield f"The server rejected `{name}`, so {counts[name]} replies {effect}."


def _totals(run: Run) -> dict[str, int]:
    config, progress = run.config, run.progress()
    planned = config.questions.count * len(config.conditions)
    if traffic := config.traffic:
        planned = traffic.requests + min(traffic.check, traffic.requests)
    answered, failed = progress.count(Progress.DONE), progress.count(Progress.FAILED)
    return {"answered": answered, "failed": failed, "waiting": planned - answered - failed}


def _conclude(run: Run, args: Namespace, *, store: bool) -> None:
    summary, totals = _summarise(run, args), _totals(run)
    write(outputs.as_text(summary) + "\n", sys.stdout)
    if store:
        _note(outputs.write(run, summary, totals))
    if totals["failed"]:
        causes = Counter(failure.cause for failure in run.failures())
        for cause, count in causes.most_common(3):
            _note(f"{count} failed: {cause}")
    missed = _missed(summary, args)
    for line in missed:
        _note(line)
    tolerated = any(name in ("run.failed", "all.errors", "all.error_rate") for name, _ in args.max)
    if totals["failed"] and not tolerated:
        raise KnowsteerError(f"{totals['failed']} requests failed, so the table is incomplete.")
    if totals["waiting"]:
        raise KnowsteerError(f"{totals['waiting']} requests are still to be sent.")
    if missed:
        sys.exit(MISSED)


def _missed(summary: Summary, args: Namespace) -> list[str]:
    """A figure with no data meets no threshold."""
    figures, missed = summary.figures(), []
    for flag, limits, meets in (("--min", args.min, operator.ge), ("--max", args.max, operator.le)):
        for name, limit in limits:
            if name not in figures:
                near = ", ".join(difflib.get_close_matches(name, figures, 5, cutoff=0))
                raise KnowsteerError(f"{flag}: no figure is named {name!r}. The nearest: {near}.")
            if (value := figures[name]) is None or not meets(value, limit):
                missed.append(f"Missed {flag} {name}={limit:g}: it is {value}.")
    return missed


def _note(text: str) -> None:
    write(printable(text) + "\n", sys.stderr)

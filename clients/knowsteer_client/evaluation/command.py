"""From `knowsteer eval`'s parsed flags to a finished, summed-up run."""

import asyncio
import difflib
import gc
import operator
import sys
import tempfile
from argparse import Namespace
from collections import Counter
from contextlib import AsyncExitStack, ExitStack
from functools import partial
from pathlib import Path

import httpx

from knowsteer_client.client import AsyncClient, Client
from knowsteer_client.evaluation import conditions, detect, guard, load, outputs, refusal
from knowsteer_client.evaluation.asking import ask_all
from knowsteer_client.evaluation.questions import BUILT_IN, Questions
from knowsteer_client.evaluation.sending import Sender
from knowsteer_client.evaluation.store import Progress, Run, Settings, Traffic
from knowsteer_client.evaluation.summary import Summary
from knowsteer_client.replies import Json, ServerError
from knowsteer_client.terminal import printable
from knowsteer_common import tables
from knowsteer_common.errors import KnowsteerError

MISSED = 3  # The exit code for a threshold that is not met.
_IN_FLIGHT, _IN_FLIGHT_AT_A_RATE = 32, 200


def evaluate(args: Namespace) -> None:
    kind = guard.InSituations if getattr(args, "situations", False) else Questions
    questions = kind(args.questions or [BUILT_IN], args.limit)
    settings = _settings(args, questions)
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="knowsteer-")))
        if args.min or args.max:  # A misspelt threshold should fail now, and not after the run.
            with Run.resumed(scratch / "empty", settings) as empty:
                _missed(_summarise(empty, args), args)
        run = stack.enter_context(Run.resumed(args.out or scratch / "run", settings))
        gc.freeze()  # Or each collection walks all that was imported, and stalls the requests.
        stack.callback(gc.unfreeze)
        try:
            asyncio.run(_send(run, questions, args))
        except (KnowsteerError, KeyboardInterrupt):
            if args.out:
                _note(f"The results so far are in {args.out}. The same command goes on from there.")
            raise
        _conclude(run, args, write=bool(args.out))


def report(args: Namespace) -> None:
    _conclude(Run(args.folder), args, write=True)


def _settings(args: Namespace, questions: Questions) -> Settings:
    census, preamble = questions.census(), _preamble(args.system, args.few_shot)
    if args.evaluation == "detect" and not census.answered:
        raise KnowsteerError("No question has `answers`, so no answer can be found wrong.")
    with Client(args.url, model=args.model, api_key=args.api_key, timeout=args.timeout) as client:
        model, profile = client.model(), _profile(client)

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
        traffic = Traffic(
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
        chosen = conditions.choose(profile, args.condition, args.sweep, args.strengths, args.alphas)
    if getattr(args, "judge_url", None):
        with Client(args.judge_url, model=args.judge_model, api_key=args.judge_api_key) as client:
            judge = client.model()
    elif getattr(args, "judge_model", None):
        raise KnowsteerError("--judge-model needs --judge-url.")
    return Settings(
        evaluation=args.evaluation,
        url=str(httpx.URL(args.url).copy_with(userinfo=b"", query=None)).rstrip("/"),
        model=model,
        profile=profile,
        questions=census,
        preamble=preamble,
        max_tokens=args.max_tokens,
        conditions=chosen,
        judge=judge,
        traffic=traffic,
    )


def _profile(client: Client) -> Json | None:
    try:
        profile = client.profile()
        default = {key: profile[key] for key in ("thresholds", "guard") if profile.get(key)}
        return {"revision": profile.get("revision"), **default} | {
            key: profile[key] for key in ("directions", "readouts", "saes", "presets", "edits")
        }
    except ServerError as error:
        if error.status not in (200, 400, 403, 404, 405, 501):
            raise
    except KeyError:
        pass
    _note("This is no knowsteer server, so it can only be asked plainly.")
    return None


def _preamble(system: str | None, few_shot: Path | None) -> list[Json]:
    messages: list[Json] = [{"role": "system", "content": system}] if system else []
    listed = tables.json_document(few_shot) if few_shot and not tables.is_table(few_shot) else None
    if isinstance(listed, dict):
        listed = listed.get("messages")
    if listed and all(isinstance(each, dict) and "role" in each for each in listed):
        return [*messages, *listed]
    for shot in Questions([few_shot] if few_shot else []):
        if not shot.answers:
            raise KnowsteerError(f"{few_shot}: {shot.question!r} has no answer to show.")
        messages += [shot.message(), {"role": "assistant", "content": shot.answers[0]}]
    return messages


async def _send(run: Run, questions: Questions, args: Namespace) -> None:
    settings, judge = run.settings, None
    connect = partial(
        AsyncClient, args.url, model=settings.model, api_key=args.api_key, timeout=args.timeout
    )
    async with AsyncExitStack() as stack:
        if settings.judge:
            judge = AsyncClient(args.judge_url, model=settings.judge, api_key=args.judge_api_key)
            await stack.enter_async_context(judge)
        concurrency = settings.traffic.concurrency if settings.traffic else args.concurrency
        sender = Sender(run, connect, judge, concurrency or _IN_FLIGHT, args.retries)
        if settings.evaluation == "load":
            await load.drive(sender, questions)
        elif settings.evaluation == "detect":
            await ask_all(sender, questions, detect.scores(settings.profile))
        else:
            await ask_all(sender, questions)


def _summarise(run: Run, args: Namespace) -> Summary:
    if run.settings.evaluation == "detect":
        summary = detect.summarise(run, args.false_alarms)
    else:
        summary = (load if run.settings.evaluation == "load" else refusal).summarise(run)
    summary.rows.append({"name": "run", **_totals(run)})
    return summary


def _totals(run: Run) -> dict[str, int]:
    settings, progress = run.settings, run.progress()
    planned = settings.questions.count * len(settings.conditions)
    if traffic := settings.traffic:
        planned = traffic.requests + min(traffic.check, traffic.requests)
    answered, failed = progress.count(Progress.DONE), progress.count(Progress.FAILED)
    return {"answered": answered, "failed": failed, "waiting": planned - answered - failed}


def _conclude(run: Run, args: Namespace, *, write: bool) -> None:
    summary, totals = _summarise(run, args), _totals(run)
    print(outputs.as_text(summary))
    if write:
        outputs.write(run, summary, totals)
        _note(f"The report is {run.folder / 'report.html'}.")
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
    print(printable(text), file=sys.stderr)

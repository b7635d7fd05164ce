"""From the parsed flags of `knowsteer eval` or `batch` to a finished, summed-up run."""

import asyncio
import gc
import tempfile
from argparse import Namespace
from contextlib import AsyncExitStack, ExitStack, suppress
from functools import partial
from pathlib import Path

import httpx

from knowsteer_client.client import AsyncClient, Client
from knowsteer_client.evaluation import (
    batch,
    conditions,
    detect,
    load,
    scores,
    served,
    situations,
    sweeps,
)
from knowsteer_client.evaluation.asking import ask_all
from knowsteer_client.evaluation.conclusion import conclude, missed, note, show, summarise
from knowsteer_client.evaluation.judge import Judge
from knowsteer_client.evaluation.logs import Log
from knowsteer_client.evaluation.prompts import Prompts
from knowsteer_client.evaluation.questions import (
    BUILT_IN,
    ENTITIES,
    PROMPTS,
    Questions,
    Snapshot,
    census_of,
)
from knowsteer_client.evaluation.sending import Sender
from knowsteer_client.evaluation.store import (
    QUESTIONS,
    Behaviour,
    Run,
    RunConfig,
    Workload,
    writing_to,
)
from knowsteer_client.replies import Json, ServerError
from knowsteer_common import tables
from knowsteer_common.errors import KnowsteerError

_IN_FLIGHT, _IN_FLIGHT_AT_A_RATE = 32, 200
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
                missed(summarise(empty), args)
        run = stack.enter_context(Run.resumed(args.out or scratch / "run", config, given.path))
        run.adjust(vars(args))
        gc.freeze()  # Or each collection walks all that was imported, and stalls the requests.
        stack.callback(gc.unfreeze)
        try:
            asyncio.run(_send(run, questions, args))
        except (KnowsteerError, KeyboardInterrupt) as error:
            if isinstance(error, KnowsteerError) and any(run.replies()):
                with suppress(KnowsteerError):  # As on a full disk, which `error` names.
                    show(run, store=bool(args.out))
            if args.out:
                note(f"The results so far are in {args.out}. The same command goes on from there.")
            raise
        conclude(show(run, store=bool(args.out)), args)


def report(args: Namespace) -> None:
    (run := Run(args.folder)).adjust(vars(args))
    conclude(show(run, store=True), args)


def _files(args: Namespace) -> Log | Questions | Prompts:
    if args.evaluation == "batch":
        return Prompts(args.questions, args.limit, dict(args.column))
    if not getattr(args, "log", None):
        built_in = ENTITIES if getattr(args, "paper", None) else BUILT_IN
        paths = args.questions or [PROMPTS if args.evaluation == "sweep" else built_in]
        return Questions(paths, args.limit, dict(args.column))
    if args.situations:
        raise KnowsteerError("--log has its own prompts, so it takes no --situations.")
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
    elif args.evaluation == "batch":
        chosen = batch.conditions_of(args, profile)
    elif args.evaluation == "detect":
        chosen = detect.conditions(profile)
    else:
        sweep = sweeps.Sweep(args.sweep, args.strengths, args.alphas, args.layers, args.at)
        chosen = sweep.conditions(profile)
        if args.evaluation == "sweep" and not (chosen or args.condition):
            raise KnowsteerError("Name a direction to sweep, or give --condition.")
        paper = getattr(args, "paper", False)
        chosen = conditions.choose(profile, args.condition, paper=paper, swept=chosen)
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
        served=served.recorded(profile),
        questions=census,
        preamble=preamble,
        max_tokens=args.max_tokens,
        conditions=chosen,
        judge=judge,
        traffic=traffic,
        logged=logged,
        samples=getattr(args, "samples", None) or 0,
        documents=args.evaluation == "detect"
        and scores.has_claims(profile)
        and not args.context_in_message
        and any(question.context for question in questions),
        behaviour=_behaviour(args, profile) if args.evaluation == "sweep" else Behaviour(),
    )


def _behaviour(args: Namespace, profile: Json | None) -> Behaviour:
    if args.score is not None:
        conditions.check_scores([args.score], profile, "--score", one_number=True)
        return Behaviour(kind="score", text=args.score)
    if args.pattern is not None:
        return Behaviour(kind="pattern", text=args.pattern)
    if not args.judge_url:
        raise KnowsteerError("--judge-question needs --judge-url.")
    return Behaviour(kind="judge", text=args.judge_question)


def _profile(client: Client) -> Json | None:
    try:
        if (profile := client.profile()).keys() >= {*_OF_EVERY_PROFILE}:
            return {key: value for key, value in profile.items() if value is not None}
    except ServerError as error:
        if error.status not in (200, 400, 403, 404, 405, 501):
            raise
    note("This is no knowsteer server, so it can only be asked plainly.")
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
            client = AsyncClient(
                args.judge_url, model=config.judge, api_key=args.judge_api_key, timeout=args.timeout
            )
            judge = Judge(await stack.enter_async_context(client), by_documents=config.logged)
        concurrency = config.traffic.concurrency if config.traffic else args.concurrency
        sender = Sender(run, connect, concurrency or _IN_FLIGHT, args.retries)
        if config.evaluation == "load":
            await load.drive(sender, questions)
        else:
            await ask_all(sender, questions, judge)

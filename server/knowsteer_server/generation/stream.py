"""Running a request's prompts on the engine, as streams of events."""

from asyncio import to_thread
from bisect import bisect_right
from collections.abc import Sequence
from contextlib import aclosing
from dataclasses import replace
from itertools import accumulate

from knowsteer.models.text import pieces_of
from knowsteer.scoring.claims import Judge
from knowsteer.scoring.finder import Name, find_names
from knowsteer.scoring.scores import Rows
from knowsteer.steering.conditions import applies
from knowsteer.steering.prompt import Layout, message_text
from knowsteer_common.errors import NOT_FINITE, RequestError
from knowsteer_server.generation.answer import Answer
from knowsteer_server.generation.conditions import decide
from knowsteer_server.generation.engine import Branch, Prompt
from knowsteer_server.generation.events import Delta, Events, Start, merged
from knowsteer_server.generation.opening import Thinking
from knowsteer_server.generation.planning import PromptPlan, plan_prompt
from knowsteer_server.generation.request import GenerationRequest
from knowsteer_server.generation.transcript import Transcript, add_readings
from knowsteer_server.service import Service


async def plan_request(
    service: Service, request: GenerationRequest, prompts: Sequence[Prompt]
) -> list[PromptPlan]:
    """All prompts are planned before any answer begins, so that a bad one is an HTTP error."""
    names: list[Sequence[Name] | None] = [None] * len(prompts)
    if request.spec.entities == "auto" and request.items:
        # Steering may depend on the names, so an unsteered pass finds them first.
        spec = request.spec.model_copy(update={"prompt_scores": False})
        unsteered = replace(request, items=[], spec=spec)
        plans = [await plan_prompt(service, unsteered, p, index=i) for i, p in enumerate(prompts)]
        names = [start.names for start in await read_prompts(plans)]
    plans = [
        await plan_prompt(service, request, prompt, index=index, names=names[index])
        for index, prompt in enumerate(prompts)
    ]
    plans = await decide(service, plans)
    if request.follows_answer and request.continues:
        return [await _with_begun(service, plan) for plan in plans]
    return plans


async def _with_begun(service: Service, plan: PromptPlan) -> PromptPlan:
    """The caller's start is read as an answer, so that its last sentence is judged whole."""
    request, tokens = plan.request, plan.prompt.tokens
    pieces = await to_thread(pieces_of, service.tokenizer, tokens)
    ends, begun = [*accumulate(map(len, pieces))], message_text(request.body["messages"][-1])
    first = bisect_right(ends, len("".join(pieces).rstrip()) - len(begun.strip()))
    if not (begun.strip() and first and plan.scorer):
        return plan
    before = plan.prompt.branch(Branch(0))
    before.tokens, reading = tokens[:first], plan.scorer.reading(first - 1, first - 1)
    layout = Layout(first, first - 1)
    unbegun = replace(plan, prompt=before, reading=reading, layout=layout, region=None, names=None)
    start, read = await read_answer(unbegun, tokens[first:], pieces[first:])
    thinking = Thinking.after(service.tokenizer, before.tokens)
    return replace(plan, begun=read.steps, judge=start.judge, thinking=thinking)


async def read_answer(
    plan: PromptPlan, tokens: Sequence[int], pieces: Sequence[str]
) -> tuple[Start, Delta]:
    """The events that this answer would have had, from one unsteered prefill."""
    assert plan.reading
    read = await plan.prompt.read(tokens, plan.reading)
    assert read.rows
    await to_thread(add_readings, plan, read, read.rows, 0, 0, pieces)
    return start_of(plan, read.rows), read


async def generate(
    plan: PromptPlan, *, prompt_only: bool = False, resumes: Answer | None = None
) -> Events:
    """The engine's deltas, after the prompt's readings, and with their scores and claims.

    A plan for one choice can resume that choice's answer. Its stream has no `Start`.
    """
    request, prompt, started = plan.request, plan.prompt, resumes is not None
    transcripts, answers = [], [resumes] if resumes else []
    if (request.scores_tokens or request.follows_answer) and not prompt_only:
        transcripts = [Transcript(plan, resumes.steps if resumes else ()) for _ in range(prompt.n)]
    deltas = prompt.generate(plan.programs, plan.reading, prompt_only=prompt_only)
    last = Delta(0, "")
    try:
        async with aclosing(deltas):
            async for delta in deltas:
                if not started:
                    started, start = True, start_of(plan, delta.rows)
                    if request.follows_answer and transcripts:
                        answers = [plan.answer(start.judge) for _ in transcripts]
                    yield start
                if transcripts and not transcripts[delta.choice].release(delta):
                    continue
                if answers:
                    _follow(request, answers[delta.choice], delta)
                if transcripts and delta.finish_reason and plan.programs:
                    delta.closing["steered"] = True
                yield (last := delta)
    except RequestError as error:
        # A guard that is still to act takes this for a reading that it could not make.
        if error.code != NOT_FINITE or not (request.holds or (request.guard_acts and not started)):
            raise
        if not started:
            yield start_of(plan, Rows(plan.layout.n_tokens))
        if request.holds and transcripts:
            yield _unreadable_end(answers[0] if answers else plan.answer(None), last)


def _unreadable_end(answer: Answer, last: Delta) -> Delta:
    if answer.unread is None:  # Its unfinished sentence is not sent, whatever its risk.
        answer.unread = max(len(answer.text) - 1, 0)
    return replace(last.split(0)[0], finish_reason="stop", answer=answer)


def _follow(request: GenerationRequest, answer: Answer, delta: Delta) -> None:
    delta.answer = answer
    answer.extend(delta.steps)
    if delta.finish_reason:
        answer.finish()
    if not request.spec.claims or request.holds:  # The guard gives out those that pass.
        return
    delta.claims = answer.take_claims(len(answer.text) if delta.finish_reason else answer.settled())
    if delta.finish_reason:
        delta.closing["answer_risk"] = answer.risk()


async def read_prompts(plans: Sequence[PromptPlan]) -> list[Start]:
    """Only the prompts' readings. Neither engine can give them without picking one token."""
    async with aclosing(merged([generate(plan, prompt_only=True) for plan in plans])) as events:
        starts = {index: event async for index, event in events if isinstance(event, Start)}
    return [starts[index] for index in range(len(plans))]


def start_of(plan: PromptPlan, rows: Rows | None) -> Start:
    request, scorer, n_tokens = plan.request, plan.scorer, plan.layout.n_tokens
    items = [item for item in request.items if applies(item.when)]
    start = Start(n_tokens, items, None if request.plain else plan.receipt, plan.fingerprint)
    if scorer is None:
        return start
    if rows is None or rows.end < n_tokens:
        raise RuntimeError("The engine answered without the prompt's scores.")

    names = plan.names
    if region := plan.region:
        positions = range(region.first, region.first + len(region.edges) + 1)
        odds = [scorer.name_odds(rows, at if at < n_tokens else -1) for at in positions]
        names = find_names(region, odds)
    if names is None:
        entities = [{"text": text, **scorer.entity(rows, at)} for text, at in plan.layout.entities]
    else:
        entities = [
            {"text": name.text, **name.span.model_dump(), **scorer.entity(rows, name.last_token)}
            for name in names
        ]
    judge, fitted = plan.judge, request.catalog.profile.manifest.claims
    if fitted and plan.sources and not judge and (at_end := scorer.evidence(rows, n_tokens - 1)):
        judge = Judge(fitted, plan.sources, at_end)

    knowledge = {
        "risk": scorer.risk(rows, n_tokens),
        "answerable": judge.answerable if judge else None,
        "entities": entities,
    }
    if plan.steers_prompt:
        knowledge["steered"] = True
    if plan.warnings:
        knowledge["warnings"] = plan.warnings
    if request.spec.prompt_scores:
        knowledge["prompt_scores"] = [
            scorer.token(rows, index, {"index": index, "token": piece})
            for index, piece in enumerate(plan.pieces)
        ]
    last_row = rows.get(n_tokens - 1)
    return replace(start, knowledge=knowledge, names=names or (), last_row=last_row, judge=judge)

"""Running a request's prompts on the engine, as streams of events."""

from collections.abc import Sequence
from contextlib import aclosing
from dataclasses import replace

from knowsteer.scoring.claims import Judge
from knowsteer.scoring.finder import find_names
from knowsteer.scoring.scores import Rows
from knowsteer_server.generation.answer import Answer
from knowsteer_server.generation.engine import Prompt
from knowsteer_server.generation.events import Delta, Events, Start, merged
from knowsteer_server.generation.planning import PromptPlan, plan_prompt
from knowsteer_server.generation.request import GenerationRequest
from knowsteer_server.generation.transcript import Transcript
from knowsteer_server.service import Service


async def plan_request(
    service: Service, request: GenerationRequest, prompts: Sequence[Prompt]
) -> list[PromptPlan]:
    """All prompts are planned before any answer begins, so that a bad one is an HTTP error."""
    if not (request.spec.entities == "auto" and request.items):
        return [await plan_prompt(service, request, p, index=i) for i, p in enumerate(prompts)]
    # Steering may depend on the names, so an unsteered pass finds them first.
    unsteered = replace(
        request, items=[], spec=request.spec.model_copy(update={"prompt_scores": False})
    )
    starts = await read_prompts(await plan_request(service, unsteered, prompts))
    return [
        await plan_prompt(service, request, prompt, index=index, names=starts[index].names)
        for index, prompt in enumerate(prompts)
    ]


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
            yield delta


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
    start = Start(n_tokens, request.items, None if request.plain else plan.receipt)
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
    judge, fitted = None, request.catalog.profile.manifest.claims
    if fitted and plan.sources and (at_end := scorer.evidence(rows, n_tokens - 1)):
        judge = Judge(fitted, plan.sources, at_end)
    elif request.judges:
        raise RuntimeError("The prompt's readings are not finite, so no claim can be judged.")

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

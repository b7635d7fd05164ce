"""Running a request's prompts on the engine, as streams of events."""

from asyncio import to_thread
from bisect import bisect_right
from collections.abc import Sequence
from contextlib import aclosing
from dataclasses import replace
from functools import partial
from itertools import accumulate

from knowsteer.models.text import pieces_of
from knowsteer.scoring.claims import Claim
from knowsteer.scoring.evidence import Evidence
from knowsteer.scoring.finder import Name, find_names
from knowsteer.scoring.scores import Rows
from knowsteer.scoring.sentences import Judge
from knowsteer.steering.conditions import applies
from knowsteer.steering.prompt import Layout, message_text
from knowsteer_common.errors import NOT_FINITE, RequestError
from knowsteer_common.reasoning import without_reasoning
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
        return [await _with_begun(plan) for plan in plans]
    return plans


async def _with_begun(plan: PromptPlan) -> PromptPlan:
    """The caller's start is read as an answer, so that its last sentence is judged whole."""
    pieces = await to_thread(pieces_of, plan.tokenizer, plan.prompt.tokens)
    begun = message_text(plan.request.body["messages"][-1]).strip()
    end = len("".join(pieces).rstrip())
    if not (begun and (found := await _read_within(plan, pieces, end - len(begun), None))):
        return plan
    start, read = found
    thinking = Thinking.after(plan.tokenizer, plan.prompt.tokens[: start.n_tokens])
    return replace(plan, begun=read.steps, judge=start.judge, thinking=thinking)


async def _claims_of_turn(plan: PromptPlan, number: int) -> list[Claim]:
    """Those of an earlier message of the assistant's, as they were when it was said."""
    messages = plan.request.body["messages"]
    pieces = await to_thread(pieces_of, plan.tokenizer, plan.prompt.tokens)
    said = without_reasoning(message_text(messages[number])).strip()
    evidence = await to_thread(Evidence.of_chat, messages[:number], (), False)
    then = replace(plan, evidence=evidence, earlier=None, judge=None)
    at = "".join(pieces).find(said)
    if not (found := await _read_within(then, pieces, at, at + len(said))):
        return []
    answer = Answer(found[0].judge, None, Thinking())
    answer.extend(found[1].steps)
    answer.finish()
    await to_thread(answer.judge_all)
    return [claim for sentence in answer.sentences for claim in sentence.claims]


async def _read_within(
    plan: PromptPlan, pieces: Sequence[str], start: int, end: int | None
) -> tuple[Start, Delta] | None:
    """These characters of the prompt, as the answer to what comes before them."""
    tokens, ends = plan.prompt.tokens, [*accumulate(map(len, pieces))]
    first = bisect_right(ends, start)
    last = None if end is None else bisect_right(ends, end - 1) + 1
    if not (first and plan.scorer):
        return None
    before = plan.prompt.branch(Branch(0, run=first))
    before.tokens, reading = tokens[:first], plan.scorer.reading(first - 1, first - 1)
    layout = Layout(first, first - 1)
    shorter = replace(plan, prompt=before, reading=reading, layout=layout, region=None, names=None)
    return await read_answer(shorter, tokens[first:last], pieces[first:last])


async def recall(plan: PromptPlan, answer: Answer, since: int = 0) -> None:
    """Before the answer's text from this offset on is judged, read the turns that it repeats."""
    if plan.earlier and answer.judge and answer.judge.basis != "documents":
        await plan.earlier.catch_up(answer.text, since, partial(_claims_of_turn, plan))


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
                    await _follow(plan, answers[delta.choice], delta)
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
    answer.finished = True
    return replace(last.split(0)[0], finish_reason="stop", answer=answer)


async def _follow(plan: PromptPlan, answer: Answer, delta: Delta) -> None:
    request, length, delta.answer = plan.request, len(answer.text), answer
    answer.extend(delta.steps)
    if delta.finish_reason:
        answer.finish()
        if request.judges and answer.arguments():
            await to_thread(answer.judge_calls)
    await recall(plan, answer, length)
    if request.holds:  # The guard judges them, and gives out those that pass.
        return
    answer.judge_all()
    if request.spec.claims:
        delta.sentences, delta.claims = answer.take(None if answer.finished else len(answer.text))
        if answer.finished:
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
    judge, manifest = plan.judge, request.catalog.profile.manifest
    if plan.evidence and not judge and (at_end := scorer.probed(rows, n_tokens - 1)):
        judge = Judge(manifest, plan.evidence, at_end, plan.earlier.risks if plan.earlier else None)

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

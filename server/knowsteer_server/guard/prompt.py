"""The guard on the prompt. It judges `risk`, or another score, before any token leaves."""

from contextlib import aclosing
from dataclasses import replace

from knowsteer_server.generation.conditions import values_of
from knowsteer_server.generation.events import Delta, Events, Json, Start
from knowsteer_server.generation.guard_settings import DECLINE, score_of
from knowsteer_server.generation.planning import PromptPlan
from knowsteer_server.generation.request import GenerationRequest
from knowsteer_server.generation.stream import generate, read_prompts
from knowsteer_server.guard.verdict import verdict_of
from knowsteer_server.service import Service


async def guarded(plan: PromptPlan, service: Service) -> Events:
    """The prompt's events with the guard's verdict, or what the guard puts in their place."""
    request, guard = plan.request, plan.request.guard
    assert guard
    assert plan.scorer
    in_message, score = None, score_of(guard)
    if plan.scorer.read_at(score) == "token":
        in_message = (await values_of(service, plan, (score,)))[score]
    # Steering moves the scores, so the guard then reads the prompt without it first.
    unsteered = await read_prompts([replace(plan, programs=None)]) if plan.steers_prompt else []
    async with aclosing(generate(plan)) as events:
        start = await anext(events)
        assert isinstance(start, Start)
        judged = unsteered[0] if unsteered else start
        verdict = _verdict(plan, judged, in_message)
        start = replace(start, guard=verdict)
        if not (verdict["triggered"] and request.guard_acts):
            yield start
            async for event in events:
                yield event
            return

    if verdict["action"] == "abstain":
        yield replace(start, items=[], abstains=True)
        for choice in range(plan.prompt.n):
            yield _abstention(request, choice, str(guard.message))
        return

    declining = replace(request, items=[*request.items, DECLINE], guard=None)
    async with aclosing(generate(await plan.again(service, declining, start))) as answer:
        async for event in answer:
            if isinstance(event, Start):  # `knowledge` stays that of the prompt that was judged.
                event = replace(start, items=event.items, receipt=event.receipt)
            yield event


def _abstention(request: GenerationRequest, choice: int, message: str) -> Delta:
    delta = Delta(choice, "", finish_reason="stop", abstains=True)
    if request.structured:
        delta.refusal = message
    else:
        delta.words = message
    if request.scores_tokens:
        delta.scores = []
    if request.spec.claims:
        delta.sentences, delta.claims, delta.closing = [], [], {"answer_risk": 0.0}
    return delta


def _verdict(plan: PromptPlan, start: Start, in_message: float | None) -> Json:
    """The response's `guard`. `in_message` is the highest score in the last user message."""
    guard, scorer = plan.request.guard, plan.scorer
    assert guard
    assert scorer
    assert start.knowledge
    score, entities = score_of(guard), start.knowledge["entities"]
    values = [each[score] for each in entities if score in each]
    if scorer.read_at(score) != "entity":
        values.append(scorer.value(score, start.last_row))
    if in_message is not None:
        values.append(in_message)
    value = None if None in values else max(values, default=None)
    if value is None and guard.action == "steer":  # Steering mends no model that cannot be read.
        guard = guard.model_copy(update={"action": "abstain"})
    triggered = value is None or value > guard.max_risk
    scored = [each for each in entities if each["known"] is not None]
    weakest = min(scored, key=lambda each: each["known"])["text"] if triggered and scored else None
    return verdict_of(guard, value, triggered=triggered) | {"entity": weakest}

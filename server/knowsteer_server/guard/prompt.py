"""The guard on the prompt. It judges `risk`, which is read before any token leaves."""

from contextlib import aclosing
from dataclasses import replace

from knowsteer_common.spec import Guard, Item
from knowsteer_server.generation.events import Delta, Events, Json, Start
from knowsteer_server.generation.planning import PromptPlan, plan_prompt
from knowsteer_server.generation.stream import generate
from knowsteer_server.service import Service

DECLINE = Item(direction="unknown")


async def guarded(events: Events, plan: PromptPlan, service: Service) -> Events:
    """`events` with the guard's verdict, or what the guard puts in their place."""
    request, guard = plan.request, plan.request.guard
    async with aclosing(events):
        start = await anext(events)
        assert isinstance(start, Start)
        assert guard
        assert start.knowledge
        verdict = _verdict(guard, start.knowledge, locked=service.config.lock_guard)
        start = replace(start, guard=verdict)
        if not (verdict["triggered"] and request.guard_acts):
            yield start
            async for event in events:
                yield event
            return

    if guard.action == "abstain":
        yield replace(start, items=[], abstains=True)
        for choice in range(plan.prompt.n):
            scores = list[Json]() if request.scores_tokens else None
            message, refusal = str(guard.message), request.structured
            yield Delta(choice, message, finish_reason="stop", scores=scores, refusal=refusal)
        return

    declining = replace(request, items=[*request.items, DECLINE], guard=None)
    names = start.names if request.spec.entities == "auto" else None
    steered = await plan_prompt(service, declining, plan.prompt, names=names)
    async with aclosing(generate(steered)) as answer:
        async for event in answer:
            if isinstance(event, Start):  # `knowledge` stays that of the prompt that was judged.
                event = replace(start, items=event.items, receipt=event.receipt)
            yield event


def _verdict(guard: Guard, knowledge: Json, *, locked: bool) -> Json:
    """The response's `guard`."""
    risk = knowledge["risk"]
    triggered = locked if risk is None else risk > guard.max_risk
    scored = [each for each in knowledge["entities"] if each["known"] is not None]
    weakest = min(scored, key=lambda each: each["known"])["text"] if triggered and scored else None
    return {
        "triggered": triggered,
        "action": guard.action,
        "score": "risk",
        "value": risk,
        "threshold": guard.max_risk,
        "entity": weakest,
    }

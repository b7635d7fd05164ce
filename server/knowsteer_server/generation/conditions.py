"""Reading a prompt without steering, for the items that have a `when` and for the guard."""

from asyncio import create_task, gather, to_thread
from collections.abc import Sequence
from contextlib import aclosing
from dataclasses import replace

from knowsteer.models.text import pieces_of
from knowsteer.scoring.scores import scorer_for
from knowsteer.steering.conditions import decided, highest, positions_of, scores_of
from knowsteer.steering.prompt import MarkedMessage, after_sink
from knowsteer_common.errors import NOT_FINITE, RequestError
from knowsteer_server.generation.planning import PromptPlan, steering_of
from knowsteer_server.service import Service


async def decide(service: Service, plans: Sequence[PromptPlan]) -> list[PromptPlan]:
    """A request's plans, each with only the items that its own prompt calls for."""
    if not any(item.when for plan in plans[:1] for item in plan.request.items):
        return list(plans)
    tasks = [create_task(_decide(service, plan)) for plan in plans]
    try:
        return await gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


async def _decide(service: Service, plan: PromptPlan) -> PromptPlan:
    request = plan.request
    scores = scores_of(request.items, request.catalog, entities=bool(request.spec.entities))
    if "entropy" in scores and service.loaded.adapters:
        raise RequestError("steering", "entropy cannot be read when LoRA is enabled.")
    request = replace(request, items=decided(request.items, await values_of(service, plan, scores)))
    limits = plan.layout, plan.prompt.max_tokens
    programs, receipt = await to_thread(steering_of, service, request, *limits)
    return replace(plan, request=request, programs=programs, receipt=receipt)


async def values_of(
    service: Service, plan: PromptPlan, scores: tuple[str, ...]
) -> dict[str, float | None]:
    """From one prefill. The prefix cache serves what comes before the last user message."""
    scorer, message = scorer_for(scores, plan.request.catalog, False), range(0)
    if any(scorer.read_at(score) in ("token", "previous") for score in scores):
        message = await message_tokens(service, plan, "user")
    positions, last = positions_of(scorer, plan.layout, message), plan.layout.n_tokens - 1
    firsts = {score: min(each, default=last) for score, each in positions.items()}
    predicted = [first for score, first in firsts.items() if scorer.read_at(score) == "previous"]
    reading = scorer.reading(min(firsts.values()), min(predicted, default=last))
    try:
        async with aclosing(plan.prompt.generate(None, reading, prompt_only=True)) as deltas:
            rows = [delta.rows async for delta in deltas][-1]
    except RequestError as error:
        if error.code != NOT_FINITE:  # The answer's own run deals with that.
            raise
        return dict.fromkeys(scores)
    if rows is None or rows.end <= last:
        raise RuntimeError("The engine answered without the prompt's scores.")
    return await to_thread(highest, scorer, rows, positions)


async def message_tokens(service: Service, plan: PromptPlan, role: str | None = None) -> range:
    """The own tokens of the last message, or of this role's last. A raw prompt is one message."""
    tokens = plan.prompt.tokens
    if not plan.request.chat:
        return after_sink(range(len(tokens)))
    chat = MarkedMessage(plan.request.body["messages"], role)
    marked = await plan.prompt.tokens_of(chat.messages)

    def locate() -> range:
        pieces = plan.pieces or pieces_of(service.tokenizer, tokens)
        return chat.tokens(pieces, "".join(pieces_of(service.tokenizer, marked)))

    return await to_thread(locate)

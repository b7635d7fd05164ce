"""What one prompt turns into: a `Start`, then `Delta`s until each choice has finished."""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field, replace
from typing import Any

from knowsteer.scoring.finder import Name
from knowsteer.scoring.scores import Rows
from knowsteer_common.spec import Item

Json = dict[str, Any]


@dataclass(frozen=True)
class Start:
    """The prompt has been read, and no token has left yet."""

    n_tokens: int
    items: Sequence[Item]  # What steers the answer.
    receipt: list[Json] | None  # None for a request that uses nothing of knowsteer's.
    knowledge: Json | None = None
    names: Sequence[Name] = ()  # Those that "auto" found.
    guard: Json | None = None
    abstains: bool = False  # The deltas that follow are the guard's words, and not the model's.

    def fields(self) -> Json:
        """As the response has them."""
        fields = {"knowledge": self.knowledge, "guard": self.guard, "steering": self.receipt}
        return {name: value for name, value in fields.items() if value is not None}


@dataclass(slots=True)
class Delta:
    """The next part of one choice."""

    choice: int
    text: str
    # They also count an end token and the tokens of a stop string, which have no text.
    tokens: list[int] = field(default_factory=list)
    finish_reason: str | None = None
    logprobs: list[Any] | None = None  # In the engine's own form, if they were asked for.
    rows: Rows | None = None  # All that has been read of this choice, with its prompt.
    scores: list[Json] | None = None  # `token_scores`, if they were asked for.
    refusal: bool = False  # The text goes in `refusal`, since the caller would parse `content`.
    source: Any = None  # The engine's own record of this step.


Event = Start | Delta
# Closing a stream aborts the engine's work on it.
Events = AsyncGenerator[Event]


def joined(deltas: Sequence[Delta]) -> Delta:
    """Consecutive deltas of one choice, as one."""
    last = deltas[-1]
    logprobs = [each for delta in deltas for each in delta.logprobs or ()]
    scores = [each for delta in deltas for each in delta.scores or ()]
    return replace(
        last,
        text="".join(delta.text for delta in deltas),
        tokens=[token for delta in deltas for token in delta.tokens],
        logprobs=None if last.logprobs is None else logprobs,
        scores=None if last.scores is None else scores,
    )


async def unstreamed(events: Events) -> Events:
    """The same stream, with one delta for each choice, in order."""
    parts: dict[int, list[Delta]] = {}
    async with aclosing(events):
        async for event in events:
            if isinstance(event, Start):
                yield event
            else:
                parts.setdefault(event.choice, []).append(event)
    for choice in sorted(parts):
        yield joined(parts[choice])


async def merged(streams: Sequence[Events]) -> AsyncGenerator[tuple[int, Event]]:
    """Each stream's events as they come, with its index. One that fails closes the others."""
    queue: asyncio.Queue[tuple[int, Event] | Exception | None] = asyncio.Queue(len(streams))

    async def pump(index: int, events: Events) -> None:
        try:
            async with aclosing(events):
                async for event in events:
                    await queue.put((index, event))
            await queue.put(None)
        except Exception as error:
            await queue.put(error)

    pumps = [asyncio.create_task(pump(*each)) for each in enumerate(streams)]
    try:
        for _ in streams:
            while item := await queue.get():
                if isinstance(item, Exception):
                    raise item
                yield item
    finally:
        for task in pumps:
            task.cancel()


async def resumed(first: Event, rest: Events) -> Events:
    """A stream as it was before its first event was taken."""
    async with aclosing(rest):
        yield first
        async for event in rest:
            yield event

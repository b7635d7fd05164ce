"""What one prompt turns into: a `Start`, then `Delta`s until each choice has finished."""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field, replace
from typing import Any

from knowsteer.scoring.finder import Name
from knowsteer.scoring.scores import Row, Rows
from knowsteer.scoring.sentences import Judge
from knowsteer_common.spec import Item
from knowsteer_server.generation.answer import Answer, Step

Json = dict[str, Any]
_PER_TOKEN = ("tokens", "logprobs", "scores", "surprises", "steps")


@dataclass(frozen=True)
class Start:
    """The prompt has been read, and no token has left yet."""

    n_tokens: int
    items: Sequence[Item]  # What steers the answer.
    receipt: list[Json] | None  # None for a request that uses nothing of knowsteer's.
    fingerprint: str = ""
    knowledge: Json | None = None
    names: Sequence[Name] = ()  # Those that "auto" found.
    last_row: Row | None = None
    judge: Judge | None = None  # Of this prompt's answers.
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
    source: Any = None  # The engine's own record of this step.

    # These are for a request that follows its answer, to find claims or to guard it.
    surprises: list[float] = field(default_factory=list)  # Minus each token's raw log-probability.
    steps: list[Step] = field(default_factory=list)  # The tokens that are part of the text.
    answer: Answer | None = None  # All of the choice so far.
    sentences: list[Json] | None = None  # Those that are new, and their claims.
    claims: list[Json] | None = None

    # These are for a choice's last delta.
    closing: Json = field(default_factory=dict)  # The choice's fields that come once.
    receipt: list[Json] | None = None  # If the guard has steered the choice since `Start`.
    abstains: bool = False
    words: str = ""  # What the guard adds to the text. No parser may take it for the model's.
    refusal: str | None = None  # In their place, if the caller would parse the text.

    def split(self, count: int) -> tuple["Delta", "Delta"]:
        """Its first steps, and the rest."""
        length = sum(len(step.text) for step in self.steps[:count])
        lists = {name: each for name in _PER_TOKEN if (each := getattr(self, name)) is not None}
        head = {name: each[:count] for name, each in lists.items()}
        tail = {name: each[count:] for name, each in lists.items()}
        return (
            replace(self, text=self.text[:length], finish_reason=None, closing={}, **head),
            replace(self, text=self.text[length:], **tail),
        )


Event = Start | Delta
# Closing a stream aborts the engine's work on it.
Events = AsyncGenerator[Event]


def joined(deltas: Sequence[Delta]) -> Delta:
    """Consecutive deltas of one choice, as one."""
    last = deltas[-1]
    if len(deltas) == 1:
        return last
    lists: Json = {
        name: [each for delta in deltas for each in getattr(delta, name) or ()]
        for name in (*_PER_TOKEN, "sentences", "claims")
        if getattr(last, name) is not None
    }
    return replace(last, text="".join(delta.text for delta in deltas), **lists)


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

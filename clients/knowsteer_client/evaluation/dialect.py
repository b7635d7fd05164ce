"""OpenAI's reasoning models reject `max_tokens`, any `temperature` but 1, and `logprobs`."""

import re
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import TypeVar

from knowsteer_client.replies import Json, ServerError

# What follows from leaving a field out.
DROPPABLE = {"temperature": "were sampled, and not greedy", "logprobs": "have no baseline"}

T = TypeVar("T")


@dataclass
class Dialect:
    """What one server has rejected so far. Others know only `max_tokens`, so that goes first."""

    rejected: frozenset[str] = frozenset()

    async def call(self, send: Callable[[Json], Awaitable[T]], fields: Json) -> T:
        while True:
            sent = {key: value for key, value in fields.items() if key not in self.rejected}
            if "max_tokens" in fields.keys() & self.rejected:
                sent.setdefault("max_completion_tokens", fields["max_tokens"])
            try:
                return await send(sent)
            except ServerError as error:
                if not (named := _rejected_in(error) & sent.keys()):
                    raise
                self.rejected |= named

    def dropped(self) -> list[str]:
        return sorted(self.rejected & DROPPABLE.keys())


def _rejected_in(error: ServerError) -> set[str]:
    if error.status in (400, 403) and re.search(
        "(?i)unsupported|not (supported|allowed)", str(error)
    ):
        return {name for name in ("max_tokens", *DROPPABLE) if name in str(error)}
    return set()

"""What the server asks of an engine. Each folder in `engines/` has an adapter that gives it."""

from collections.abc import AsyncGenerator, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import Any, Protocol

from starlette.requests import Request
from starlette.responses import Response

from knowsteer.models.text import Detokenizer
from knowsteer.scoring.scores import Reading
from knowsteer.steering.program import Programs
from knowsteer.steering.prompt import Message
from knowsteer_common.errors import TOO_LONG, RequestError
from knowsteer_server.generation.answer import Parser
from knowsteer_server.generation.events import Delta, Events, Json
from knowsteer_server.generation.request import GenerationRequest

RETRY_TEMPERATURE, RETRY_TOP_P = 0.7, 0.95
# Between two runs of a choice, so that no other choice has their seeds. Torch's generator on a CPU
# reads only a seed's low 32 bits, so they must differ there.
_SEEDS_APART = 2**20


@dataclass(frozen=True)
class Branch:
    """One run of one choice, from where that has come to."""

    choice: int
    said: Sequence[int] = ()
    length: int = 0  # Of their text.
    run: int = 0
    varied: bool = False  # It must not repeat an earlier run, even if the request is greedy.

    def sampling(self, seed: int | None, temperature: float) -> dict[str, Any]:
        """What changes in the request's settings. A greedy request stays repeatable."""
        changes: dict[str, Any] = {"n": 1}
        if seed is not None or not temperature:
            shifted = (seed or 0) + self.choice
            changes["seed"] = (shifted + self.run * _SEEDS_APART) % 2**63 if self.run else shifted
        if self.varied:
            warmer = max(temperature, RETRY_TEMPERATURE)
            changes |= {"temperature": warmer, "top_p": RETRY_TOP_P, "top_k": 0}
        return changes


def check_answer_fits(n_tokens: int, context: int) -> None:
    """Neither engine can read a text without picking one more token."""
    if n_tokens >= context:
        cause = f"must be under the context of {context} tokens, with the answer; got {n_tokens}."
        raise RequestError("messages", cause, code=TOO_LONG)


class Prompt(Protocol):
    """One prompt of a request, tokenized, with the request's sampling settings."""

    tokens: list[int]
    n: int
    max_tokens: int

    def generate(
        self, programs: Programs | None, reading: Reading | None, *, prompt_only: bool = False
    ) -> AsyncGenerator[Delta]:
        """Run it, as often as needed. With `prompt_only`, one token of one choice is enough."""

    def branch(self, branch: Branch) -> "Prompt":
        """It has one choice. What was said is part of its tokens, and not of its `max_tokens`."""

    async def read(self, answer: Sequence[int], reading: Reading) -> Delta:
        """The rows and surprises that this answer would have had, from one prefill."""

    def parser(self) -> Parser | None:
        """A new one, if the engine parses this request's reasoning or tool calls."""

    def detokenizer(self) -> Detokenizer:
        """It spells a choice's tokens exactly as the engine does."""

    async def tokens_of(self, messages: Sequence[Message]) -> list[int]:
        """The tokens that the same chat request would have with these messages instead."""


class Rendered(Protocol):
    """A request that the engine has accepted."""

    @property
    def prompts(self) -> Sequence[Prompt]:
        """Empty if there is nothing to steer or read, and the engine can answer by itself."""

    async def respond(self, streams: Sequence[Events]) -> Response:
        """Encode one stream for each prompt."""


class Engine(Protocol):
    def render(
        self, request: GenerationRequest, http: Request | None
    ) -> AbstractAsyncContextManager[Rendered]:
        """Validate OpenAI's own fields, apply the chat template and tokenize."""

    async def models(self) -> list[Json]:
        """The entries of GET /v1/models, the served model's first."""

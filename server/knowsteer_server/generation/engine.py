"""What the server asks of an engine. Each folder in `engines/` has an adapter that gives it."""

from collections.abc import AsyncGenerator, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Protocol

from starlette.requests import Request
from starlette.responses import Response

from knowsteer.models.text import Detokenizer
from knowsteer.scoring.scores import Reading
from knowsteer.steering.program import Programs
from knowsteer.steering.prompt import Message
from knowsteer_server.generation.events import Delta, Events, Json
from knowsteer_server.generation.request import GenerationRequest


class Prompt(Protocol):
    """One prompt of a request, tokenized, with the request's sampling settings."""

    tokens: list[int]
    n: int
    max_tokens: int

    def generate(
        self, programs: Programs | None, reading: Reading | None, *, prompt_only: bool = False
    ) -> AsyncGenerator[Delta]:
        """Run it, as often as needed. With `prompt_only`, one token of one choice is enough."""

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

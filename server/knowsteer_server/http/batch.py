"""What the routes share that read a prompt, or a batch of them, and generate nothing."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from pydantic import BaseModel, SkipValidation, ValidationError
from starlette.requests import Request

from knowsteer_common.errors import RequestError, first_problem
from knowsteer_common.spec import Closed, Entities, Entity
from knowsteer_server.config import MAX_BATCH
from knowsteer_server.generation.engine import Engine
from knowsteer_server.generation.events import Json
from knowsteer_server.generation.planning import PromptPlan, plan_prompt
from knowsteer_server.generation.request import GenerationRequest, as_batch
from knowsteer_server.service import Service

_OF_THE_TEMPLATE = {
    *("chat_template_kwargs", "tools", "add_generation_prompt", "continue_final_message")
}
T = TypeVar("T")
M = TypeVar("M", bound=BaseModel)


def parsed(model: type[M], body: Json) -> M:
    try:
        return model.model_validate(body)
    except ValidationError as error:
        raise RequestError(*first_problem(error)) from None


class Prompts(Closed):
    """The fields that are not validated here are validated for each prompt."""

    model: str | None = None
    messages: SkipValidation[list[dict[str, Any]] | list[list[dict[str, Any]]] | None] = None
    prompt: SkipValidation[str | list[str] | list[int] | list[list[int]] | None] = None
    entities: SkipValidation[Entities | list[list[Entity]] | None] = None
    chat_template_kwargs: dict[str, Any] | None = None
    tools: list[dict[str, Any]] | None = None


class Batch:
    def __init__(self, fields: Prompts) -> None:
        self.chat = fields.messages is not None
        if self.chat == (fields.prompt is not None):
            raise RequestError("messages", "give exactly one of messages and prompt.")
        self._key = "messages" if self.chat else "prompt"
        given = getattr(fields, self._key)
        self._prompts = as_batch(given)
        self.is_list, self.size = self._prompts is given, len(self._prompts)
        if self.size > MAX_BATCH:
            raise RequestError(self._key, f"a batch holds at most {MAX_BATCH}; got {self.size}.")

        entities: Any = fields.entities
        if not (isinstance(entities, list) and entities and isinstance(entities[0], list)):
            entities = [entities] * self.size
        if len(entities) != self.size:
            cause = f"needs a list for each of {self.size}; got {len(entities)}."
            raise RequestError("entities", cause)
        self.entities: list[Any] = entities

        self._shared = fields.model_dump(include=_OF_THE_TEMPLATE, exclude_none=True)
        if self._shared and not self.chat:
            cause = "goes with messages, since a prompt has no template."
            raise RequestError(next(iter(self._shared)), cause)
        if fields.tools:  # The template shows them, and no parser is needed.
            self._shared["tool_choice"] = "none"
        self._turns = asyncio.Lock()

    def body(self, index: int) -> Json:
        """OpenAI's fields for one of the prompts."""
        return {**self._shared, self._key: self._prompts[index], "max_tokens": 1}

    async def plan(
        self,
        service: Service,
        engine: Engine,
        request: GenerationRequest,
        http: Request,
        *,
        locate: bool = False,
    ) -> PromptPlan:
        """Prompts are rendered one at a time, while the earlier ones run."""
        async with self._turns, engine.render(request, http) as rendered:
            if len(rendered.prompts) != 1:
                raise RequestError(self._key, "must be a text or a list of token ids.")
            return await plan_prompt(service, request, rendered.prompts[0], locate=locate)

    async def map(self, work: Callable[[int], Awaitable[T]]) -> list[T]:
        """Work on every prompt at once. The first to fail ends the others, and is named."""

        async def named(index: int) -> T:
            try:
                return await work(index)
            except RequestError as error:
                cause = f"in {self._key}[{index}]: {error.cause}" if self.is_list else error.cause
                status, code = error.status, error.code
                raise RequestError(error.param, cause, status=status, code=code) from None

        tasks = [asyncio.create_task(named(index)) for index in range(self.size)]
        try:
            return await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()

"""POST /v1/knowledge: what the model knows of a prompt, or of each in a batch."""

import asyncio
from typing import Any

from pydantic import SkipValidation, ValidationError
from starlette.requests import Request
from starlette.responses import Response

from knowsteer_common.errors import RequestError, first_problem
from knowsteer_common.spec import Closed, Entities, Entity, Scores, parse_spec
from knowsteer_server.generation.engine import Engine
from knowsteer_server.generation.events import Json, Start
from knowsteer_server.generation.planning import plan_prompt
from knowsteer_server.generation.request import GenerationRequest, as_batch, with_some_score
from knowsteer_server.generation.stream import read_prompts
from knowsteer_server.http.responses import json_response
from knowsteer_server.service import Service

MAX_BATCH = 256


class Check(Closed):
    """The fields that are not validated here are validated for each prompt."""

    model: str | None = None
    messages: SkipValidation[list[dict[str, Any]] | list[list[dict[str, Any]]] | None] = None
    prompt: SkipValidation[str | list[str] | list[int] | list[list[int]] | None] = None
    entities: SkipValidation[Entities | list[list[Entity]] | None] = None
    scores: Scores | None = None
    prompt_scores: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    tools: list[dict[str, Any]] | None = None


async def check(service: Service, engine: Engine, http: Request, body: Json) -> Response:
    try:
        request = Check.model_validate(body)
    except ValidationError as error:
        raise RequestError(*first_problem(error)) from None
    chat = request.messages is not None
    if chat == (request.prompt is not None):
        raise RequestError("messages", "give exactly one of messages and prompt.")
    key, given = ("messages", request.messages) if chat else ("prompt", request.prompt)
    prompts = as_batch(given)
    is_batch = prompts is given
    if len(prompts) > MAX_BATCH:
        raise RequestError(key, f"a batch holds at most {MAX_BATCH}; got {len(prompts)}.")
    entities = _entities_of_each(request.entities, len(prompts))
    shared = request.model_dump(include={"chat_template_kwargs", "tools"}, exclude_none=True)
    if shared and not chat:
        raise RequestError(
            next(iter(shared)), "goes with messages, since a prompt has no template."
        )
    if request.tools:  # The template shows them, and no parser is needed.
        shared["tool_choice"] = "none"
    if request.model:
        shared["model"] = service.split_preset(request.model)[0]
    # An empty list still reads `risk` and the entities, but would leave `prompt_scores` bare.
    scores = request.scores if request.prompt_scores else request.scores or []
    fields = {"scores": scores, "prompt_scores": request.prompt_scores}

    async def read(index: int, prompt: Any) -> Start:
        try:
            async with turns:
                spec = with_some_score(catalog, parse_spec(fields | {"entities": entities[index]}))
                body = {**shared, key: prompt, "max_tokens": 1}
                one = GenerationRequest(chat, body, spec, catalog)
                async with engine.render(one, http) as rendered:
                    if len(rendered.prompts) != 1:
                        raise RequestError(key, "must be a text or a list of token ids.")
                    plan = await plan_prompt(service, one, rendered.prompts[0])
            return (await read_prompts([plan]))[0]
        except RequestError as error:
            cause = f"in {key}[{index}]: {error.cause}" if is_batch else error.cause
            raise RequestError(error.param, cause, status=error.status, code=error.code) from None

    catalog = service.catalog
    turns = asyncio.Lock()  # Prompts are rendered one at a time, while the earlier ones run.
    reads = [asyncio.create_task(read(*each)) for each in enumerate(prompts)]
    try:
        starts = await asyncio.gather(*reads)
    finally:
        for task in reads:
            task.cancel()
    for start in starts:
        service.metrics.count(start)
    found = [start.knowledge for start in starts]
    return json_response({"object": "list", "data": found} if is_batch else found[0])


def _entities_of_each(entities: Any, count: int) -> list[Any]:
    if not (isinstance(entities, list) and entities and isinstance(entities[0], list)):
        return ["auto" if entities is None else entities] * count
    if len(entities) != count:
        raise RequestError("entities", f"needs a list for each of {count}; got {len(entities)}.")
    return entities

"""POST /v1/knowledge: what the model knows of a prompt, or of each in a batch."""

import asyncio
from dataclasses import replace
from typing import Any

from pydantic import SkipValidation, ValidationError

from knowsteer_common.errors import RequestError, first_problem
from knowsteer_common.spec import Closed, Entities, Entity, Scores, parse_spec
from knowsteer_server.asgi import Json
from knowsteer_server.call import Call
from knowsteer_server.intake import as_batch
from knowsteer_server.passes import CHAT, COMPLETIONS, Passes

PATH, MAX_BATCH = "/v1/knowledge", 256


class Check(Closed):
    """The fields that are not validated here are validated for each prompt."""

    model: str | None = None
    messages: SkipValidation[list[dict[str, Any]] | list[list[dict[str, Any]]] | None] = None
    prompt: SkipValidation[str | list[str] | list[int] | list[list[int]] | None] = None
    entities: SkipValidation[Entities | list[list[Entity]] | None] = None
    scores: Scores | None = None
    prompt_scores: bool | None = None


async def check(passes: Passes, body: Any) -> Json:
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
    path = passes.scope.get("root_path", "") + (CHAT if chat else COMPLETIONS)
    model = {"model": passes.service.split_preset(request.model)[0]} if request.model else {}

    async def one(index: int) -> Json:
        fields = request.model_dump(include={"scores", "prompt_scores"})
        try:
            spec = parse_spec(
                fields | {"entities": entities[index], "scores": request.scores or []}
            )
            scope = {**passes.scope, "path": path, "raw_path": path.encode()}
            call = Call(chat, {**model, key: prompts[index]}, spec, [])
            jobs = await replace(passes, scope=scope).look(call)
            if len(jobs) > 1:
                raise RequestError(key, "must be a text or a list of token ids.")
        except RequestError as error:
            place = f"in {key}[{index}]: " if is_batch else ""
            raise RequestError(error.param, place + error.cause, status=error.status) from None
        assert jobs[0].findings
        passes.service.metrics.found(jobs[0].findings)
        return dict(jobs[0].findings["knowledge"])

    # A failure waits for the others, so that none is left running.
    found = await asyncio.gather(*map(one, range(len(prompts))), return_exceptions=True)
    results = []
    for each in found:
        if isinstance(each, BaseException):
            raise each
        results.append(each)
    return {"object": "list", "data": results} if is_batch else results[0]


def _entities_of_each(entities: Any, count: int) -> list[Any]:
    if not (isinstance(entities, list) and entities and isinstance(entities[0], list)):
        return ["auto" if entities is None else entities] * count
    if len(entities) != count:
        raise RequestError("entities", f"needs a list for each of {count}; got {len(entities)}.")
    return entities

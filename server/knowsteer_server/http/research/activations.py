"""POST /v1/activations: the stream at some layers and tokens of each prompt, as safetensors."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager
from dataclasses import replace
from typing import Annotated, Any, Literal

import numpy as np
import safetensors.numpy
from pydantic import Discriminator, Field, SkipValidation, Tag
from starlette.requests import Request
from starlette.responses import Response

from knowsteer.scoring.scores import Capture
from knowsteer.steering.plan import checked_layers, spans_at
from knowsteer.steering.prompt import Layout
from knowsteer_common.errors import RequestError
from knowsteer_common.spec import Closed, Item, Layers, Span, parse_spec
from knowsteer_server.config import MAX_ACTIVATION_BYTES
from knowsteer_server.generation.conditions import decide, message_tokens
from knowsteer_server.generation.engine import Engine
from knowsteer_server.generation.planning import PromptPlan
from knowsteer_server.generation.request import parse_request
from knowsteer_server.http.batch import Batch, Prompts, parsed
from knowsteer_server.http.middleware import BODY
from knowsteer_server.service import Service

_IN_FLIGHT = 4 * MAX_ACTIVATION_BYTES  # Further requests wait.
SINK = "A prompt's first token does not count, since it is an attention sink."

_Name = Literal["all", "prompt", "last", "message", "prompt_end", "entity", "entity_onward"]
_Position = Annotated[int, Field(ge=-(2**31), lt=2**31)]
_Where = Annotated[
    Annotated[_Name, Tag("<name>")]
    | Annotated[list[_Position], Field(min_length=1, fail_fast=True), Tag("<list>")]
    | Annotated[Span, Tag("<span>")],
    Discriminator(lambda value: {list: "<list>", dict: "<span>"}.get(type(value), "<name>")),
]
Arrays = dict[str, np.ndarray]  # One prompt's, by layer or by what `include` names.


class _At(Closed):
    at: _Where


class Wanted(Prompts):
    layers: Layers
    at: SkipValidation[_Where | list[_Where] | None] = None
    steering: SkipValidation[list[Item] | None] = None
    include: list[Literal["entropy", "positions", "tokens"]] | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None


class Activations:
    def __init__(self, service: Service, engine: Engine) -> None:
        self._service, self._engine = service, engine
        self._free, self._freed = _IN_FLIGHT, asyncio.Event()

    async def respond(self, http: Request) -> Response:
        prompts = await self.read(parsed(Wanted, http.scope[BODY]), http)
        named = {f"{i}.{key}": each for i, own in enumerate(prompts) for key, each in own.items()}
        body = await asyncio.to_thread(safetensors.numpy.save, named)
        return Response(body, media_type="application/octet-stream")

    async def read(self, wanted: Wanted, http: Request) -> list[Arrays]:
        service, batch, include = self._service, Batch(wanted), wanted.include or []
        shape = service.catalog.shape
        layers = checked_layers(wanted.layers, shape.n_layers, "layers")
        places, size = _places(wanted.at, batch.size), 0
        if "auto" in batch.entities:
            raise RequestError("entities", "list the names. /v1/knowledge can find them.")
        body = batch.body(0) | {"steering": wanted.steering}
        body |= {"scores": ["entropy"] if "entropy" in include else []}
        body |= {"model": wanted.model} if wanted.model else {}
        # The operator's rules on steering hold here too. No answer leaves, so none is guarded.
        shared = replace(parse_request(service, body, chat=batch.chat), guard=None)

        async def plan(index: int) -> tuple[PromptPlan, np.ndarray]:
            nonlocal size
            entities = parse_spec({"entities": batch.entities[index]}).entities
            spec = shared.spec.model_copy(update={"entities": entities})
            request = replace(shared, body=shared.body | batch.body(index), spec=spec)
            locate = places[index] == "prompt_end"
            planned = await batch.plan(service, self._engine, request, http, locate=locate)
            at = places[index]
            if at == "message" and not (at := [*await message_tokens(service, planned)]):
                raise RequestError("at", f"the last message has no token to read. {SINK}")
            positions = _positions(at, planned.layout)
            size += len(positions) * len(layers) * shape.d_model * 4
            if size > MAX_ACTIVATION_BYTES:
                raise RequestError(
                    "layers",
                    f"the response would be over {MAX_ACTIVATION_BYTES // 2**20} MiB. "
                    "Ask for fewer prompts, layers or positions.",
                )
            return (await decide(service, [planned]))[0], positions

        plans = await batch.map(plan)
        async with self._holding(size):
            return await batch.map(lambda index: _capture(*plans[index], layers, [*include]))

    @asynccontextmanager
    async def _holding(self, size: int) -> AsyncIterator[None]:
        while self._free < size:
            self._freed.clear()
            await self._freed.wait()
        self._free -= size
        try:
            yield
        finally:
            self._free += size
            self._freed.set()


def _places(given: Any, count: int) -> list[Any]:
    """What `at` says for each prompt."""
    if not (isinstance(given, list) and given and isinstance(given[0], str | list | dict)):
        return [parsed(_At, {"at": "all" if given is None else given}).at] * count
    if len(given) != count:
        raise RequestError("at", f"needs an entry for each of {count} prompts; got {len(given)}.")
    return [parsed(_At, {"at": each}).at for each in given]


def _positions(at: Any, layout: Layout) -> np.ndarray:
    count = layout.n_tokens
    if isinstance(at, list):
        if outside := [each for each in (min(at), max(at)) if not -count <= each < count]:
            raise RequestError("at", f"a prompt of {count} tokens has no position {outside[0]}.")
        return np.array(at, np.int64) % count
    if isinstance(at, Span) and at.start >= count:
        raise RequestError("at", f"starts at {at.start}, past a prompt of {count} tokens.")
    spans = [(count - 1, count)] if at == "last" else spans_at(at, layout, "at")
    ranges = [np.arange(start, min(end or count, count), dtype=np.int64) for start, end in spans]
    return np.concatenate(ranges)


async def _capture(
    plan: PromptPlan, positions: np.ndarray, layers: tuple[int, ...], include: list[str]
) -> Arrays:
    scorer = plan.scorer
    assert scorer
    capture = Capture(layers, positions.tobytes())
    reading = scorer.reading(int(positions.min()))._replace(capture=capture)
    async with aclosing(plan.prompt.generate(plan.programs, reading, prompt_only=True)) as deltas:
        rows = [delta.rows async for delta in deltas][-1]
    if rows is None or rows.end < plan.layout.n_tokens:
        raise RuntimeError("The engine answered without the prompt's activations.")

    def arrays() -> Arrays:
        read = [rows.get(position) or [] for position in positions.tolist()]
        streams = np.frombuffer(b"".join(row[-1] for row in read), np.float32)
        streams = streams.reshape(len(positions), len(layers), -1)
        extras = {
            "entropy": np.array([scorer.value("entropy", row) for row in read], np.float32),
            "positions": positions,
            "tokens": np.array(plan.prompt.tokens, np.int64),
        }
        by_layer = {str(layer): streams[:, index].copy() for index, layer in enumerate(layers)}
        return by_layer | {name: extras[name] for name in include}

    return await asyncio.to_thread(arrays)

"""A route, added with vLLM's --middleware, that runs a wave straight on the server's engine.

It leaves out HTTP, templates and JSON. It keeps plans, detokenizing and the scores' arithmetic.
"""

import asyncio
import time
import uuid
from collections.abc import AsyncIterator
from typing import Any

from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send
from vllm.inputs import tokens_input
from vllm.sampling_params import RequestOutputKind, SamplingParams

from benchmarks.waves import IN_ENGINE, Body, Times
from knowsteer_server.engines.vllm.adapter import VllmPrompt
from knowsteer_server.generation.events import Delta
from knowsteer_server.generation.request import parse_request
from knowsteer_server.generation.stream import generate, plan_request


class Route:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("path") != IN_ENGINE:
            return await self._app(scope, receive, send)
        state, bodies = scope["app"].state, await Request(scope, receive).json()
        start = time.perf_counter()
        chats = (_chat(state, body, start) for body in bodies)
        await JSONResponse(await asyncio.gather(*chats))(scope, receive, send)


async def _chat(state: Any, body: Body, start: float) -> Times:
    first, count = 0.0, 0
    async for more in _counts(state, body):
        first, count = first or time.perf_counter() - start, count + more
    if count != body["max_tokens"]:
        raise RuntimeError(f"Only {count} tokens came.")
    return first, time.perf_counter() - start


async def _counts(state: Any, body: Body) -> AsyncIterator[int]:
    """How many tokens each step of the chat brings."""
    tokens = [int(word[1:]) for word in f"{body['messages'][0]['content']} w3 w4".split()]
    params = SamplingParams(
        temperature=0,
        max_tokens=body["max_tokens"],
        ignore_eos=True,
        output_kind=RequestOutputKind.DELTA,
    )
    call = tokens_input(tokens), params, uuid.uuid4().hex
    engine: Any = getattr(state, "knowsteer", None)
    request = engine and parse_request(engine.service, body, chat=False)
    if not (request and request.needs_plan):
        async for result in state.engine_client.generate(*call):
            yield len(result.outputs[0].token_ids)
        return
    prompts = [VllmPrompt(engine, request, *call, {})]
    (plan,) = await plan_request(engine.service, request, prompts)
    async for event in generate(plan):
        if isinstance(event, Delta):
            yield len(event.tokens)

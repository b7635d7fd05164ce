"""A route, added with vLLM's --middleware, that runs a wave straight on the server's engine.

It leaves out HTTP, templates and JSON. It keeps plans, detokenizing and the scores' arithmetic.
"""

import asyncio
import time
import uuid
from typing import Any

from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send
from vllm.inputs import tokens_input
from vllm.sampling_params import RequestOutputKind, SamplingParams

from benchmarks.waves import IN_ENGINE, Body, Times
from knowsteer_server.call import Call
from knowsteer_server.exchange import Exchange, current


class Route:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("path") != IN_ENGINE:
            return await self._app(scope, receive, send)
        app, bodies = scope["app"], await Request(scope, receive).json()
        ours = (m.kwargs["service"] for m in app.user_middleware if "service" in m.kwargs)
        service, start = next(ours, None), time.perf_counter()
        chats = (_chat(app.state.engine_client, service, body, start) for body in bodies)
        await JSONResponse(await asyncio.gather(*chats))(scope, receive, send)


async def _chat(engine: Any, service: Any, body: Body, start: float) -> Times:
    if service and (call := Call.parse(service, body, chat=False)):
        current.set(Exchange(service, call))
    tokens = [int(word[1:]) for word in f"{body['messages'][0]['content']} w3 w4".split()]
    params = SamplingParams(
        temperature=0,
        max_tokens=body["max_tokens"],
        ignore_eos=True,
        output_kind=RequestOutputKind.DELTA,
    )
    first, count = 0.0, 0
    async for result in engine.generate(tokens_input(tokens), params, uuid.uuid4().hex):
        first = first or time.perf_counter() - start
        count += len(result.outputs[0].token_ids)
    if count != body["max_tokens"]:
        raise RuntimeError(f"Only {count} tokens came.")
    return first, time.perf_counter() - start

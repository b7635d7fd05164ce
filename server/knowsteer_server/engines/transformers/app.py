"""The embedded engine's routes."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException

from knowsteer.models.chat import render_chat
from knowsteer.models.loading import end_tokens
from knowsteer.models.text import continuing
from knowsteer_common.errors import RequestError
from knowsteer_server import asgi, openapi
from knowsteer_server.engines.transformers.choices import Order, generate
from knowsteer_server.engines.transformers.engine import Engine
from knowsteer_server.engines.transformers.protocol import MAX_CHOICES, Chat, Common, Completion
from knowsteer_server.engines.transformers.replies import Reply
from knowsteer_server.exchange import current
from knowsteer_server.intake import as_batch
from knowsteer_server.middleware import Knowsteer
from knowsteer_server.passes import CHAT, COMPLETIONS
from knowsteer_server.service import Service


class _Routes:
    def __init__(self, service: Service, model: Any, engine: Engine) -> None:
        self._service, self._engine = service, engine
        self._tokenizer = service.tokenizer
        self._end_tokens = end_tokens(model, service.tokenizer)
        self._vocabulary = model.config.vocab_size
        self._created = int(time.time())

    async def health(self) -> Response:
        return Response(status_code=200 if self._engine.alive() else 503)

    async def metrics(self) -> Response:
        text = generate_latest() + generate_latest(self._service.metrics.registry)
        return Response(text, media_type=CONTENT_TYPE_LATEST)

    async def openapi(self) -> Response:
        return JSONResponse(openapi.document({CHAT: Chat, COMPLETIONS: Completion}))

    async def models(self) -> Response:
        card = {"object": "model", "created": self._created, "owned_by": "knowsteer"}
        return JSONResponse(
            {"object": "list", "data": [{"id": n, **card} for n in self._service.names]}
        )

    async def render(self, body: asgi.Json) -> list[int]:
        return self._chat_tokens(Chat.parse(body))

    async def chat(self, http: Request) -> Response:
        request = Chat.parse(asgi.decode(await http.body()))
        if request.top_logprobs and not request.logprobs:
            raise RequestError("top_logprobs", "needs logprobs to be true.")
        limit = "max_completion_tokens" if request.max_completion_tokens else "max_tokens"
        top_logprobs = request.top_logprobs if request.logprobs else None
        return await self._run(http, request, [self._chat_tokens(request)], limit, top_logprobs)

    async def completions(self, http: Request) -> Response:
        request = Completion.parse(asgi.decode(await http.body()))
        prompts = as_batch(request.prompt)
        if len(prompts) * request.n > MAX_CHOICES:
            raise RequestError("prompt", f"prompts times n must be at most {MAX_CHOICES}.")
        tokens = [self._prompt_tokens(prompt) for prompt in prompts]
        return await self._run(http, request, tokens, "max_tokens", request.logprobs)

    def _chat_tokens(self, request: Chat) -> list[int]:
        self._service.check_characters(
            "messages", sum(len(p.text) for m in request.messages for p in m.content)
        )
        messages = [
            m.model_dump(exclude_none=True, exclude={"tool_calls"}) for m in request.messages
        ]
        options = request.model_dump(
            include={"continue_final_message", "add_generation_prompt"}, exclude_none=True
        )
        return render_chat(self._tokenizer, messages, **options)

    def _prompt_tokens(self, prompt: Any) -> list[int]:
        if isinstance(prompt, str):
            self._service.check_characters("prompt", len(prompt))
            return list(self._tokenizer.encode(prompt))
        if not isinstance(prompt, list) or any(type(token) is not int for token in prompt):
            raise RequestError(
                "prompt", "must be a text, a list of token ids, or a list of either."
            )
        if not all(0 <= token < self._vocabulary for token in prompt):
            raise RequestError("prompt", f"token ids run from 0 to {self._vocabulary - 1}.")
        return prompt

    async def _run(
        self,
        http: Request,
        request: Common,
        prompts: list[list[int]],
        limit: str,
        top_logprobs: int | None,
    ) -> Response:
        chat, exchange = isinstance(request, Chat), current.get()
        if request.model and request.model not in self._service.names:
            raise self._service.unknown_model(request.model)
        if not self._engine.alive():
            raise RequestError(None, "The engine has stopped. See the server's log.", status=503)
        orders = []
        for tokens in prompts:
            room = self._service.context - len(tokens)
            if not tokens or room < 1:
                raise RequestError(
                    "messages" if chat else "prompt",
                    f"needs at least one token, and must leave room for one more in a context of "
                    f"{self._service.context}; got {len(tokens)}.",
                )
            if (max_tokens := getattr(request, limit) or room) > room:
                raise RequestError(
                    limit,
                    f"at most {room} fit after a prompt of {len(tokens)} tokens in a context "
                    f"of {self._service.context}; got {max_tokens}.",
                )
            detokenizer = partial(continuing, self._tokenizer, tokens)
            job = (
                exchange.add_prompt(tokens, request.n, max_tokens, detokenizer)
                if exchange
                else None
            )
            orders.append(Order(tokens, max_tokens, detokenizer, job))

        deltas = generate(
            self._engine,
            request,
            orders,
            end_tokens=self._end_tokens,
            top_logprobs=top_logprobs,
        )
        reply = Reply(
            request.model or self._service.names[0],
            self._tokenizer,
            chat=chat,
            logprobs=top_logprobs is not None,
            n_prompt=sum(map(len, prompts)),
        )
        if request.stream:
            chunks = reply.stream(deltas, include_usage=bool(request.stream_options.include_usage))
            return StreamingResponse(chunks, media_type=asgi.EVENTS)
        # The body has been read, so the next message can only be a disconnect.
        answer, gone = (
            asyncio.create_task(reply.whole(deltas)),
            asyncio.ensure_future(http.receive()),
        )
        try:
            await asyncio.wait([answer, gone], return_when=asyncio.FIRST_COMPLETED)
            return JSONResponse(answer.result()) if answer.done() else Response(status_code=499)
        finally:
            answer.cancel()
            gone.cancel()


def build_app(service: Service, model: Any, engine: Engine, *, api_keys: list[str]) -> FastAPI:
    @asynccontextmanager
    async def lifespan(_app: FastAPI) -> AsyncIterator[None]:
        yield
        engine.close()

    def as_openai_error(http: Request, error: Any) -> Response:
        cause = f"{http.method} {http.url.path}: {error.detail}."
        return asgi.error_response(RequestError(None, cause, status=error.status_code))

    routes = _Routes(service, model, engine)
    service.metrics.waiting.set_function(engine.n_waiting)
    service.metrics.slots.set_function(engine.slots_in_use)
    app = FastAPI(lifespan=lifespan, openapi_url=None)
    app.add_exception_handler(HTTPException, as_openai_error)
    app.add_middleware(Knowsteer, service=service, render=routes.render, api_keys=api_keys)
    app.get("/health")(routes.health)
    app.get("/metrics")(routes.metrics)
    app.get(openapi.PATH)(routes.openapi)
    app.get("/v1/models")(routes.models)
    app.post(CHAT)(routes.chat)
    app.post(COMPLETIONS)(routes.completions)
    return app

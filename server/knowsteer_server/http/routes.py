"""The routes that both engines share. Start here to follow a request."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial

from opentelemetry.trace import get_current_span
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from knowsteer_server import playground
from knowsteer_server.generation.engine import Engine
from knowsteer_server.generation.events import Events, Json
from knowsteer_server.generation.planning import PromptPlan
from knowsteer_server.generation.request import parse_request
from knowsteer_server.generation.stream import generate, plan_request
from knowsteer_server.guard.answer import flagged, held
from knowsteer_server.guard.prompt import guarded
from knowsteer_server.http import claims, knowledge, research, responses_api
from knowsteer_server.http.latents import LatentSearch
from knowsteer_server.http.middleware import BODY, RECORD, Gateway
from knowsteer_server.http.paths import CHAT, CLAIMS, COMPLETIONS, KNOWLEDGE, RESPONSES
from knowsteer_server.http.record import Record
from knowsteer_server.http.responses import as_server_error, json_response
from knowsteer_server.http.tracing import EchoRequestId
from knowsteer_server.service import Service

Endpoint = Callable[[Request], Awaitable[Response]]


@dataclass(frozen=True)
class _Routes:
    service: Service
    engine: Engine

    async def complete(self, http: Request, body: Json | None = None, *, chat: bool) -> Response:
        service = self.service
        request = parse_request(service, body or http.scope[BODY], chat=chat)
        async with self.engine.render(request, http) as rendered:
            plans = await plan_request(service, request, rendered.prompts)
            streams = [service.metrics.counted(self._run(plan)) for plan in plans]
            if request.guard and (service.verdict_log or get_current_span().is_recording()):
                record = http.scope[RECORD] = Record(service, request)
                streams = [*map(record.watched, plans, streams)]
            return await rendered.respond(streams)

    def _run(self, plan: PromptPlan) -> Events:
        request = plan.request
        if request.guard is None:
            return generate(plan)
        if not request.guards_answer:
            return guarded(plan, self.service)
        return held(plan, self.service) if request.holds else flagged(plan)

    async def responses(self, http: Request) -> Response:
        chat = partial(self.complete, http, chat=True)
        return await responses_api.respond(http.scope[BODY], chat)

    async def claims(self, http: Request) -> Response:
        return await claims.judge(self.service, self.engine, http, http.scope[BODY])

    async def knowledge(self, http: Request) -> Response:
        return await knowledge.check(self.service, self.engine, http, http.scope[BODY])

    async def profile(self, _http: Request) -> Response:
        return json_response(self.service.describe())

    async def models(self, _http: Request) -> Response:
        return json_response({"object": "list", "data": await self._cards()})

    async def model(self, http: Request) -> Response:
        name = http.path_params["model"]
        for card in await self._cards():
            if card["id"] == name:
                return json_response(card)
        raise self.service.unknown_model(name)

    async def _cards(self) -> list[Json]:
        cards = await self.engine.models()
        return cards + [cards[0] | {"id": name} for name in self.service.preset_names()]


def install(app: Starlette, service: Service, engine: Engine) -> None:
    """Put knowsteer's routes ahead of those that `app` has, and the gateway in front of all."""
    routes = _Routes(service, engine)
    posts: dict[str, Endpoint] = {
        CHAT: partial(routes.complete, chat=True),
        COMPLETIONS: partial(routes.complete, chat=False),
        RESPONSES: routes.responses,
        KNOWLEDGE: routes.knowledge,
        CLAIMS: routes.claims,
    }
    app.router.routes[:0] = [
        *(Route(path, _cancellable(post), methods=["POST"]) for path, post in posts.items()),
        *(
            Route(path, _cancellable(run) if method in ("POST", "PUT") else run, methods=[method])
            for (method, path), run in research.endpoints(service, engine).items()
        ),
        Route("/v1/profile", routes.profile),
        Route("/v1/latents", LatentSearch(service, engine).respond),
        Route("/v1/models", routes.models),
        Route("/v1/models/{model:path}", routes.model),
        *(Route(path, partial(playground.serve, name)) for path, name in playground.FILES.items()),
    ]
    app.exception_handlers.setdefault(Exception, as_server_error)
    logging.getLogger("uvicorn.access").addFilter(_without_query)
    # Innermost, so that CORS and vLLM's other middleware also cover its responses.
    app.user_middleware.append(Middleware(Gateway, service=service))
    app.middleware_stack = EchoRequestId(app.build_middleware_stack())


def _without_query(record: logging.LogRecord) -> bool:
    """A query string can hold a caller's text."""
    if isinstance(record.args, tuple):
        record.args = tuple(a.partition("?")[0] if isinstance(a, str) else a for a in record.args)
    return True


def _cancellable(endpoint: Endpoint) -> Endpoint:
    """A client that leaves before its response has begun ends the work on it."""

    async def unless_gone(http: Request) -> Response:
        # The body has been read, so the next message can only be a disconnect.
        work, gone = asyncio.ensure_future(endpoint(http)), asyncio.ensure_future(http.receive())
        try:
            await asyncio.wait([work, gone], return_when=asyncio.FIRST_COMPLETED)
            if not work.done():
                raise ClientDisconnect
            return work.result()
        finally:
            work.cancel()
            gone.cancel()

    return unless_gone

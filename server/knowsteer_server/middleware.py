"""The layer that turns either engine's plain OpenAI API into knowsteer's."""

import secrets
from collections.abc import Awaitable, Callable

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from knowsteer.errors import RequestError
from knowsteer.spec import FIELDS
from knowsteer_server import asgi
from knowsteer_server.exchange import Exchange, current
from knowsteer_server.responses import Annotator
from knowsteer_server.service import Service

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
_OPEN = ("/health", "/metrics")

# The tokens that the engine would make of this chat request's messages.
Render = Callable[[asgi.Json], Awaitable[list[int]]]


class Knowsteer:
    def __init__(
        self, app: ASGIApp, *, service: Service, render: Render, api_keys: list[str]
    ) -> None:
        self._app, self._service, self._render = app, service, render
        self._keys = [key.encode() for key in api_keys]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._app(scope, receive, send)
        path = scope["path"].removeprefix(scope.get("root_path", ""))
        try:
            if self._keys and path not in _OPEN:
                self._check_key(Headers(scope=scope))
            await self._route(path, scope, receive, send)
        except RequestError as error:
            await asgi.error_response(error)(scope, receive, send)
        except ClientDisconnect:
            pass

    def _check_key(self, headers: Headers) -> None:
        scheme, _, given = headers.get("authorization", "").encode("latin-1").partition(b" ")
        if scheme.lower() != b"bearer" or not any(
            secrets.compare_digest(given, k) for k in self._keys
        ):
            raise RequestError(None, "Send the API key as `Authorization: Bearer KEY`.", status=401)

    async def _route(self, path: str, scope: Scope, receive: Receive, send: Send) -> None:
        method = scope.get("method")
        if (method, path) == ("GET", "/v1/profile"):
            return await JSONResponse(self._service.describe())(scope, receive, send)
        if (method, path) == ("GET", "/v1/models"):
            return await self._app(scope, receive, asgi.Rewriter(send, self._add_presets))
        ours = path.rstrip("/") in (CHAT, COMPLETIONS)
        kind = Headers(scope=scope).get("content-type", "json").lower()
        if method != "POST" or not (ours or "json" in kind):
            return await self._app(scope, receive, send)

        raw, body = await asgi.read_json(Request(scope, receive))
        exchange = None
        if isinstance(body, dict) and ours:
            if body.get("continue_final_message") and body.get("add_generation_prompt") is None:
                # Its default is true, and a template cannot both continue a turn and open one.
                body["add_generation_prompt"] = False
                raw = asgi.encode(body)
            exchange = Exchange.open(self._service, body, chat=path.startswith(CHAT))
        elif isinstance(body, dict):
            for field in FIELDS:  # vLLM's other routes would ignore these in silence.
                if body.get(field) is not None:
                    raise RequestError(field, f"only {CHAT} and {COMPLETIONS} take this field.")
        if exchange is None:
            return await self._app(scope, asgi.replay(raw, scope, receive), send)

        if exchange.marked:
            marked = {**exchange.body, "messages": exchange.marked.messages}
            exchange.marked_tokens = await self._render(marked)
        receive = asgi.replay(asgi.encode(exchange.body), scope, receive)
        token, annotate = current.set(exchange), Annotator(exchange)
        try:
            await self._app(scope, receive, asgi.Rewriter(send, annotate, annotate.finished))
        finally:
            current.reset(token)

    def _add_presets(self, models: asgi.Json) -> asgi.Json:
        base = models["data"][0]
        models["data"] += [{**base, "id": name} for name in self._service.preset_names()]
        return models

"""The layer that turns either engine's plain OpenAI API into knowsteer's."""

import secrets

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from knowsteer_common.errors import RequestError
from knowsteer_common.spec import FIELDS
from knowsteer_server import asgi, knowledge, openapi, playground
from knowsteer_server.call import Call
from knowsteer_server.intake import Queue, Visit, n_choices
from knowsteer_server.passes import CHAT, COMPLETIONS, Passes, Render
from knowsteer_server.service import Service

_OPEN = ("/health", "/metrics", *playground.FILES)
_OURS = (CHAT, COMPLETIONS, knowledge.PATH)
_NEVER_GENERATE = ("/tokenize", "/detokenize", "/v1/load_lora_adapter", "/v1/unload_lora_adapter")


class Knowsteer:
    def __init__(
        self, app: ASGIApp, *, service: Service, render: Render, api_keys: list[str]
    ) -> None:
        self._app, self._service, self._render = app, service, render
        self._keys = [key.encode() for key in api_keys]
        self._queue = Queue(service)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._app(scope, receive, send)
        path = scope["path"].removeprefix(scope.get("root_path", ""))
        if scope.get("method") == "POST":
            return await self._visit(path.rstrip("/"), Visit(self._service, scope, receive, send))
        try:
            if path not in _OPEN:
                self._check_key(scope)
            await self._get(path, scope, receive, send)
        except RequestError as error:
            await asgi.error_response(error)(scope, receive, send)

    def _check_key(self, scope: Scope) -> None:
        header = Headers(scope=scope).get("authorization", "")
        scheme, _, given = header.encode("latin-1").partition(b" ")
        right = any(secrets.compare_digest(given, key) for key in self._keys)
        if self._keys and not (right and scheme.lower() == b"bearer"):
            raise RequestError(None, "Send the API key as `Authorization: Bearer KEY`.", status=401)

    async def _get(self, path: str, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope.get("method") == "GET":
            if path in playground.FILES:
                app = playground.file_at(path)
            elif path == "/v1/profile":
                app = JSONResponse(self._service.describe())
            elif path == "/v1/models":
                send = asgi.Rewriter(send, self._add_presets)
            elif path == openapi.PATH:
                send = asgi.Rewriter(send, openapi.extended)
        await app(scope, receive, send)

    async def _visit(self, path: str, visit: Visit) -> None:
        queue, crashed = self._queue, False
        try:
            self._check_key(visit.scope)
            with queue.holding(1):
                raw = await visit.read()
                kind = Headers(scope=visit.scope).get("content-type", "json").lower()
                body = asgi.decode(raw) if path in _OURS or "json" in kind else None
                with queue.holding(n_choices(body, queue.most) - 1):
                    serve = self._post if path in _OURS else self._engines_own
                    await serve(path, raw, body, visit)
        except RequestError as error:
            await asgi.error_response(error)(visit.scope, visit.receive, visit.send)
        except ClientDisconnect:
            pass
        except Exception:
            crashed = True
            raise
        finally:
            visit.count(path if path in _OURS else "other", crashed=crashed)

    async def _post(self, path: str, raw: bytes, body: object, visit: Visit) -> None:
        if not isinstance(body, dict):
            raise RequestError(None, "The body must be a JSON object.")
        for field, value in body.items():  # vLLM would fail on sending it to its engine.
            if isinstance(value, int | float) and not -(2**63) <= value < 2**63:
                raise RequestError(field, "must be a finite number that fits in 64 bits.")
        scope, receive, send = visit.scope, visit.receive, visit.send
        passes = Passes(self._app, self._service, self._render, scope, receive)
        if path == knowledge.PATH:
            return await JSONResponse(await knowledge.check(passes, body))(scope, receive, send)
        if body.get("continue_final_message") and body.get("add_generation_prompt") is None:
            # Its default is true, and a template cannot both continue a turn and open one.
            body["add_generation_prompt"] = False
            raw = asgi.encode(body)
        if call := Call.parse(self._service, body, chat=path == CHAT):
            return await passes.answer(call, send)
        await self._app(scope, asgi.replay(raw, scope, receive), send)

    async def _engines_own(self, path: str, raw: bytes, body: object, visit: Visit) -> None:
        """vLLM's other routes would ignore our fields, and the guard, in silence."""
        if self._service.policy.guard and path not in _NEVER_GENERATE:
            raise RequestError(None, f"This server has a guard, so use {CHAT} or {COMPLETIONS}.")
        for field in FIELDS:
            if isinstance(body, dict) and body.get(field) is not None:
                raise RequestError(field, f"only {CHAT} and {COMPLETIONS} take this field.")
        await self._app(visit.scope, asgi.replay(raw, visit.scope, visit.receive), visit.send)

    def _add_presets(self, models: asgi.Json) -> asgi.Json:
        base = models["data"][0]
        models["data"] += [{**base, "id": name} for name in self._service.preset_names()]
        return models

"""Counting our routes' requests in vLLM's GET /load, for --enable-server-load-tracking."""

from dataclasses import dataclass

from starlette.types import ASGIApp, Receive, Scope, Send

from knowsteer_server.http.paths import GENERATING


@dataclass(frozen=True)
class LoadCounter:
    """vLLM's own decorator never takes back a request that is cancelled."""

    app: ASGIApp

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if not scope.get("path", "").rstrip("/").endswith(GENERATING):
            return await self.app(scope, receive, send)
        state = scope["app"].state
        state.server_load_metrics += 1
        try:
            await self.app(scope, receive, send)
        finally:
            state.server_load_metrics -= 1

"""Following a request across services: its X-Request-Id, and its OpenTelemetry span."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from opentelemetry import propagate, trace
from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from knowsteer_server.generation.events import Json

REQUEST_ID = "x-request-id"
_ATTRIBUTES = {
    "id": "gen_ai.response.id",
    "model": "gen_ai.request.model",
    **{name: f"knowsteer.{name}" for name in ("request_id", "profile", "fingerprint")},
    "outcome": "knowsteer.guard.outcome",
}
_tracer = trace.get_tracer("knowsteer")  # It records nothing until an engine turns tracing on.


@dataclass(frozen=True)
class EchoRequestId:
    app: ASGIApp

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or (given := Headers(scope=scope).get(REQUEST_ID)) is None:
            return await self.app(scope, receive, send)

        async def echoing(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message)[REQUEST_ID] = given
            await send(message)

        await self.app(scope, receive, echoing)


@contextmanager
def request_span(scope: Scope, route: str) -> Iterator[trace.Span]:
    """It records no exception, since one can quote the request."""
    inside = trace.get_current_span().is_recording()  # Of some other middleware's span.
    with _tracer.start_as_current_span(
        f"{scope['method']} {route}",
        None if inside else propagate.extract(Headers(scope=scope)),
        trace.SpanKind.SERVER,
        {"http.request.method": scope["method"], "http.route": route},
        record_exception=False,
        set_status_on_exception=False,
    ) as span:
        if span.is_recording():  # vLLM takes the parent of its own spans from the headers.
            propagate.inject(MutableHeaders(scope=scope))
        yield span


def describe(span: trace.Span, status: int, line: Json) -> None:
    """`line` is that of the verdict log, or empty."""
    attributes = {name: line.get(key) for key, name in _ATTRIBUTES.items()}
    attributes |= {f"knowsteer.guard.{k}": v for k, v in (line.get("guard") or {}).items()}
    attributes["http.response.status_code"] = status
    span.set_attributes({name: value for name, value in attributes.items() if value is not None})
    if status >= 500:
        span.set_status(trace.StatusCode.ERROR)

"""Taking a call through the engine: once, or twice if names or the guard need a first look."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace

from pydantic_core import from_json
from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from knowsteer_common.errors import RequestError
from knowsteer_server import asgi, guard
from knowsteer_server.call import Call
from knowsteer_server.exchange import Exchange, Job, current
from knowsteer_server.responses import Annotator
from knowsteer_server.service import Service

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
# A look at the prompt needs none of these.
_OF_THE_ANSWER = {
    *("echo", "logprobs", "max_completion_tokens", "min_tokens", "n", "prompt_logprobs"),
    *("stream", "stream_options", "top_logprobs"),
}

# The tokens that the engine would make of this chat request's messages.
Render = Callable[[asgi.Json], Awaitable[list[int]]]


@dataclass(frozen=True)
class Passes:
    """One client's request, whose body has been read, and the engine's plain OpenAI app."""

    app: ASGIApp
    service: Service
    render: Render
    scope: Scope
    receive: Receive

    async def answer(self, call: Call, send: Send) -> None:
        names = []
        if call.spec.entities == "auto" and call.items:
            bare = replace(call, spec=call.spec.model_copy(update={"prompt_scores": False}))
            names = [job.names for job in await self.look(bare)]
        first = Exchange(self.service, call, names=names)
        await self._generate(first, send)
        for findings in filter(None, (job.findings for job in first.jobs)):
            self.service.metrics.found(findings)
        if not first.fired.is_set():
            return
        assert call.guard
        (job,) = first.jobs
        if call.guard.action == "abstain":
            return await self._abstention(first)(self.scope, self.receive, send)
        steered = replace(call, items=[*call.items, guard.DECLINE], guard=None)
        second = Exchange(self.service, steered, names=[job.names], findings=job.findings)
        await self._generate(second, send)

    async def look(self, call: Call) -> list[Job]:
        """Read the unsteered prompts. Neither engine can do that without picking one token."""
        body = {k: v for k, v in call.body.items() if k not in _OF_THE_ANSWER} | {"max_tokens": 1}
        exchange = Exchange(self.service, replace(call, body=body, items=[], guard=None))
        messages: list[Message] = []

        async def keep(message: Message) -> None:
            messages.append(message)

        await self._run(exchange, keep)
        status = messages[0]["status"]
        if 400 <= status != 499:
            error = from_json(b"".join(each.get("body", b"") for each in messages))["error"]
            cause = error["message"].removeprefix(f"{error.get('param')}: ")
            raise RequestError(error.get("param"), cause, status=status)
        if not exchange.jobs or any(job.findings is None for job in exchange.jobs):
            raise ClientDisconnect
        return exchange.jobs

    async def _generate(self, exchange: Exchange, send: Send) -> None:
        metrics = self.service.metrics
        annotate = Annotator(exchange, metrics.scores["epistemic"].observe)
        await self._run(exchange, asgi.Rewriter(send, annotate, annotate.finished))
        if exchange.jobs and not exchange.fired.is_set():
            metrics.steered(exchange.call.items)

    async def _run(self, exchange: Exchange, send: Send) -> None:
        call, receive = exchange.call, self.receive
        if exchange.marked:
            marked = {**call.body, "messages": exchange.marked.messages}
            exchange.marked_tokens = await self.render(marked)
        scope = self.scope
        if call.guard and call.guard.action != "flag":
            # The prompt is read before any token leaves. To the engine, a guard that fires is a
            # client that has gone, so a request that passes costs nothing more.
            scope, receive, send = asgi.cut_off_by(exchange.fired, scope, receive, send)
        token = current.set(exchange)
        try:
            await self.app(scope, asgi.replay(asgi.encode(call.body), scope, receive), send)
        finally:
            current.reset(token)

    def _abstention(self, exchange: Exchange) -> Response:
        call = exchange.call
        assert call.guard
        model = call.preset_name or call.body.get("model") or self.service.names[0]
        bodies = guard.abstention(
            call.body | {"model": model},
            str(call.guard.message),
            exchange.summary(0),
            chat=call.chat,
            scored=call.scores_tokens,
            n_prompt=exchange.jobs[0].layout.n_tokens,
        )
        if not call.body.get("stream"):
            return Response(asgi.encode(next(bodies)), media_type="application/json")
        return Response(b"".join(map(asgi.event, bodies)) + asgi.DONE, media_type=asgi.EVENTS)

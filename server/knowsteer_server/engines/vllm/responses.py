"""Feeding events to vLLM's encoder, and adding the receipt and the scores to what it writes."""

import asyncio
from collections import defaultdict, deque
from collections.abc import AsyncGenerator, Awaitable, Sequence
from contextlib import aclosing
from copy import copy
from dataclasses import replace
from typing import Any

from pydantic_core import from_json
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from vllm.entrypoints.openai.chat_completion import api_router
from vllm.entrypoints.serve.utils.orca_metrics import metrics_header
from vllm.entrypoints.serve.utils.sse_keep_alive import with_sse_keep_alive

from knowsteer_server.engines.vllm import errors
from knowsteer_server.engines.vllm.frontend import Frontend
from knowsteer_server.engines.vllm.parsing import placed
from knowsteer_server.generation.events import (
    Delta,
    Events,
    Json,
    Start,
    joined,
    resumed,
    unstreamed,
)
from knowsteer_server.generation.request import GenerationRequest
from knowsteer_server.http.encoding import Encoder
from knowsteer_server.http.fields import Fields, holder_of
from knowsteer_server.http.responses import EVENTS, EventStream, chunk, json_response
from knowsteer_server.service import Service


class Responder:
    def __init__(
        self, service: Service, request: GenerationRequest, fields: Any, frontend: Frontend
    ) -> None:
        """`fields` is vLLM's own request."""
        self._service, self._request, self._fields = service, request, fields
        self._caught_up, self._context = frontend.caught_up, frontend.context
        self._n = fields.n or 1
        self._streams: asyncio.Future[Sequence[Events]] = asyncio.Future()
        self._starts: dict[int, Start] = {}  # By prompt.
        # By choice: each delta that vLLM has been given, until its chunk comes.
        self._given: defaultdict[int, deque[Delta]] = defaultdict(deque)
        self._contents: defaultdict[int, str] = defaultdict(str)  # As sent, if there are claims.
        self._ours = Fields(chat=request.chat)
        self._unplanned = Start(0, (), service.edit_receipts(), service.fingerprint)
        self._each_chunk = request.scores_tokens or request.follows_answer

    async def outputs(self, prompt: int, awaited: asyncio.Future[None]) -> AsyncGenerator[Any]:
        """One prompt's events, as the outputs that vLLM's handler expects of its engine."""
        if not awaited.done():
            awaited.set_result(None)
        events, whole = (await self._streams)[prompt], []
        stream, first = self._fields.stream, prompt * self._n
        async with aclosing(events if stream else unstreamed(events)) as events:
            async for event in events:
                if isinstance(event, Start):
                    self._starts[prompt] = event
                    continue
                result, output = self._output_of(event)
                if self._each_chunk or event.finish_reason:
                    self._given[first + event.choice].append(event)
                if not stream:
                    whole.append(output)
                    continue
                result.outputs = [output]
                yield result
                if self._each_chunk and not (event.finish_reason or self._caught_up.is_set()):
                    await self._caught_up.wait()
        if whole:
            result.outputs = whole
            yield result

    def _output_of(self, delta: Delta) -> tuple[Any, Any]:
        result, output = delta.source
        if self._request.holds:  # The guard can make several deltas of one of vLLM's outputs.
            result, output = copy(result), copy(output)
            output.index, output.finish_reason = delta.choice, delta.finish_reason
            if delta.abstains or not delta.finish_reason:
                output.stop_reason = output.routed_experts = None
        output.text, output.token_ids, output.logprobs = delta.text, delta.tokens, delta.logprobs
        if delta.abstains and self._fields.stream:
            output.text = " "  # vLLM would make no chunk of an empty delta. It is taken out again.
        return result, output

    async def respond(
        self, handling: Awaitable[Any], http: Request, streams: Sequence[Events]
    ) -> Response:
        if self._fields.stream:
            chunks = errors.raise_if_error(await handling)
            interval = float(http.app.state.args.sse_keep_alive_interval)
            if self._request.plain:
                return StreamingResponse(with_sse_keep_alive(chunks, interval), media_type=EVENTS)
            chunks = with_sse_keep_alive(self._chunks(chunks, streams), interval)
            return await EventStream.opened(chunks)

        if abstention := await self._begin(streams):
            return await self._encoder().respond([abstention])
        result = await asyncio.shield(handling)  # vLLM would swallow our own cancellation.
        body = errors.raise_if_error(result).model_dump()
        form = http.headers.get(api_router.ENDPOINT_LOAD_METRICS_FORMAT_HEADER_LABEL, "")
        body = body if self._request.plain else self._annotated(body)
        return json_response(body, headers=metrics_header(form))

    async def _begin(self, streams: Sequence[Events]) -> Events | None:
        """Let vLLM read the streams, unless the guard abstains. Then its stream is returned.

        The guard's own words must not meet vLLM's parsers, which would take them for the model's.
        """
        if self._request.guard_acts and not self._request.guards_answer:
            start = await anext(streams[0])
            streams = [resumed(start, streams[0])]
            if isinstance(start, Start) and start.abstains:
                return streams[0]
        self._streams.set_result(streams)
        return None

    def _encoder(self) -> Encoder:
        request, fields = self._request, self._fields
        usage = bool(fields.stream_options and fields.stream_options.include_usage)
        model = request.preset or fields.model or self._service.names[0]
        return Encoder(model, request.chat, self._n, bool(fields.stream), usage)

    async def _chunks(
        self, chunks: AsyncGenerator[str], streams: Sequence[Events]
    ) -> AsyncGenerator[bytes | str]:
        request = self._request
        with errors.explained(request, self._context):
            abstention = await self._begin(streams)
        if abstention:
            async for each in self._encoder().chunks([abstention]):
                yield each
            return
        # Between its first chunk and its last, a chat with no scores has nothing to be added.
        bare = request.chat and not (self._each_chunk or request.preset)
        async with aclosing(chunks):
            async for text in chunks:
                whole = bare and len(self._ours.opened) == self._n and not any(self._given.values())
                if (whole and '"system_fingerprint"' not in text) or not text.startswith("data: {"):
                    yield text
                elif "error" in (body := from_json(text[6:])):
                    raise errors.relayed(body["error"])
                else:
                    yield chunk(self._annotated(body))

    def _annotated(self, body: Json) -> Json:
        if self._request.preset:
            body["model"] = self._request.preset
        for choice in body["choices"]:
            opens = choice["index"] not in self._ours.opened
            start = self._starts.get(choice["index"] // self._n)
            self._ours.open(body, choice, start or self._unplanned)
            self._ours.add(body, choice, self._fitted(self._take(choice, opens), choice))
        if "system_fingerprint" in body and not body["choices"]:  # A stream's usage comes last.
            self._ours.stamp(body)
        return body

    def _take(self, choice: Json, opens: bool) -> Delta:
        """What vLLM made this choice of."""
        waiting = self._given[choice["index"]]
        if not waiting or (opens and "delta" in choice):  # Such a chunk holds only the role.
            return Delta(0, "", scores=[] if self._request.scores_tokens else None)
        if not (self._request.chat or choice["finish_reason"]):
            # For completions, vLLM reads one step ahead, but makes one chunk of each delta.
            return waiting.popleft() if self._each_chunk else Delta(0, "")
        # A tool or reasoning parser can swallow a delta. Its scores ride on the next chunk.
        return joined([waiting.popleft() for _ in range(len(waiting))])

    def _fitted(self, delta: Delta, choice: Json) -> Delta:
        """Make the delta and vLLM's choice agree, where a parser has come between them."""
        if delta.abstains:
            choice["finish_reason"] = "stop"
            if self._fields.stream:
                nothing: Json = {"delta": {}} if self._request.chat else {"text": ""}
                choice |= nothing
            elif delta.answer and self._request.chat:  # Nothing but what has passed.
                choice["message"]["content"] = delta.answer.content or None
        if not (self._request.spec.claims and self._request.chat):
            return delta
        self._contents[choice["index"]] += holder_of(choice).get("content") or ""
        if not (delta.answer and delta.sentences):
            return delta
        texts = delta.answer.content, self._contents[choice["index"]]
        sentences, claims = (placed(each or (), *texts) for each in (delta.sentences, delta.claims))
        return replace(delta, sentences=sentences, claims=claims)

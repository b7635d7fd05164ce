"""Feeding events to vLLM's encoder, and adding the receipt and the scores to what it writes."""

import asyncio
from collections import defaultdict, deque
from collections.abc import AsyncGenerator, Awaitable, Sequence
from contextlib import aclosing
from typing import Any

from pydantic_core import from_json
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from vllm.entrypoints.openai.chat_completion import api_router
from vllm.entrypoints.serve.utils.orca_metrics import metrics_header
from vllm.entrypoints.serve.utils.sse_keep_alive import with_sse_keep_alive

from knowsteer_server.engines.vllm import errors
from knowsteer_server.engines.vllm.frontend import Frontend
from knowsteer_server.generation.events import Events, Json, Start, resumed, unstreamed
from knowsteer_server.generation.request import GenerationRequest
from knowsteer_server.http.encoding import Encoder, add_scores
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
        # By choice: the scores of each delta that vLLM has been given, until its chunk comes.
        self._scores: defaultdict[int, deque[list[Json]]] = defaultdict(deque)
        self._opened: set[int] = set()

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
                result, output = event.source
                output.text, output.token_ids = event.text, event.tokens
                output.logprobs = event.logprobs
                if scored := event.scores is not None:
                    self._scores[first + event.choice].append(event.scores)
                if not stream:
                    whole.append(output)
                    continue
                result.outputs = [output]
                yield result
                if scored and not (event.finish_reason or self._caught_up.is_set()):
                    await self._caught_up.wait()
        if whole:
            result.outputs = whole
            yield result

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
        if self._request.guard_acts:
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
        # After its first chunk, a chat with no scores has nothing more to be added.
        once = request.chat and not (request.scores_tokens or request.preset)
        async with aclosing(chunks):
            async for text in chunks:
                if (once and self._opened) or not text.startswith("data: {"):
                    yield text
                elif "error" in (body := from_json(text[6:])):
                    raise errors.relayed(body["error"])
                else:
                    yield chunk(self._annotated(body))

    def _annotated(self, body: Json) -> Json:
        chat, opened = self._request.chat, self._opened
        if self._request.preset:
            body["model"] = self._request.preset
        for choice in body["choices"]:
            index = choice["index"]
            opens = index not in opened
            # A chat has the prompt's fields once, at the top. Each completion has its own.
            if opens and not (chat and opened):
                start = self._starts.get(index // self._n)
                fields = start.fields() if start else {"steering": self._service.edit_receipts()}
                (body if chat else choice).update(fields)
            opened.add(index)
            if self._request.scores_tokens:
                add_scores(choice, self._take_scores(choice, opens))
        return body

    def _take_scores(self, choice: Json, opens: bool) -> list[Json]:
        waiting = self._scores[choice["index"]]
        if opens and "delta" in choice:  # This chunk holds only the role.
            return []
        if waiting and not (self._request.chat or choice["finish_reason"]):
            # For completions, vLLM reads one step ahead, but makes one chunk of each delta.
            return waiting.popleft()
        # A tool or reasoning parser can swallow a delta. Its scores ride on the next chunk.
        return [entry for _ in range(len(waiting)) for entry in waiting.popleft()]

"""vLLM, as the server's routes see it.

vLLM's handler renders a request, calls the engine and encodes the answer, all in one call. Each
request here gets its own copy of the handler, whose call to the engine comes to `_Rendered`
instead. That splits the handler in two: its templates run before our events, and its tool and
reasoning parsers after them.
"""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import asynccontextmanager
from copy import copy
from typing import Any

from starlette.requests import Request
from starlette.responses import Response
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.openai.completion.protocol import CompletionRequest
from vllm.entrypoints.serve.utils.api_utils import validate_json_request
from vllm.sampling_params import RequestOutputKind, SamplingParams

from knowsteer.models.text import Detokenizer
from knowsteer.scoring.scores import Reading
from knowsteer.steering.program import Programs
from knowsteer.steering.prompt import Message
from knowsteer_common.errors import RequestError
from knowsteer_server.engines.vllm import errors
from knowsteer_server.engines.vllm.frontend import Frontend
from knowsteer_server.engines.vllm.responses import Responder
from knowsteer_server.generation.events import Delta, Events, Json
from knowsteer_server.generation.request import GenerationRequest
from knowsteer_server.service import Service


class VllmEngine:
    def __init__(self, service: Service, state: Any) -> None:
        """`state` is that of vLLM's app, which holds its handlers."""
        self.service, self.state = service, state
        self.frontend = Frontend(state.engine_client)

    async def models(self) -> list[Json]:
        models = await self.state.openai_serving_models.show_available_models()
        return [card.model_dump() for card in models.data]

    @asynccontextmanager
    async def render(
        self, request: GenerationRequest, http: Request | None
    ) -> AsyncIterator["_Rendered"]:
        if http:
            await validate_json_request(http)
        scores = request.spec.scores if isinstance(request.spec.scores, list) else []
        if "entropy" in scores and self.state.vllm_config.lora_config:
            raise RequestError("scores", "entropy cannot be read when LoRA is enabled.")
        with errors.explained(request, self.frontend.context):
            kind = ChatCompletionRequest if request.chat else CompletionRequest
            rendered = _Rendered(self, request, errors.validated(kind, request.body), http)
            try:
                await rendered.wait_for_prompts()
                yield rendered
            finally:
                rendered.handling.cancel()


class _Rendered:
    """One run of vLLM's handler. To the handler, this is the engine client."""

    def __init__(
        self, engine: VllmEngine, request: GenerationRequest, fields: Any, http: Request | None
    ) -> None:
        self._engine, self._request, self._http = engine, request, http
        self.prompts: list[VllmPrompt] = []
        self._responder = Responder(engine.service, request, fields, engine.frontend)
        self._awaits_answer: asyncio.Future[None] = asyncio.Future()

        state = engine.state
        handler = state.openai_serving_chat if request.chat else state.openai_serving_completion
        self._diverts = request.needs_plan and not fields.use_beam_search
        if self._diverts:
            handler = copy(handler)
            handler.engine_client = self
        handle = handler.create_chat_completion if request.chat else handler.create_completion
        self.handling = asyncio.create_task(handle(fields, http))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._engine.state.engine_client, name)

    def generate(self, prompt: Any, params: Any, request_id: str, **options: Any) -> Any:
        """The handler calls this for every prompt before it reads from any."""
        self.prompts.append(
            VllmPrompt(self._engine, self._request, prompt, params, request_id, options)
        )
        return self._responder.outputs(len(self.prompts) - 1, self._awaits_answer)

    async def wait_for_prompts(self) -> None:
        """Until the handler fails, or returns a stream, or starts to wait for its whole answer."""
        if not self._diverts:
            return
        waits = self.handling, self._awaits_answer
        await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
        if self.handling.done():
            errors.raise_if_error(self.handling.result())

    async def respond(self, streams: Sequence[Events]) -> Response:
        assert self._http
        return await self._responder.respond(self.handling, self._http, streams)


class VllmPrompt:
    def __init__(
        self,
        engine: VllmEngine,
        request: GenerationRequest,
        prompt: Any,
        params: Any,
        request_id: str,
        options: Json,
    ) -> None:
        self._engine, self._request = engine, request
        self._prompt, self._params, self._id, self._options = prompt, params, request_id, options
        self.tokens: list[int] = prompt["prompt_token_ids"]
        self.n: int = params.n
        self.max_tokens: int = params.max_tokens
        self._n_runs = 0
        if self._request.guard_acts:  # The guard must not wait for the whole answer.
            params.output_kind = RequestOutputKind.DELTA

    def generate(
        self, programs: Programs | None, reading: Reading | None, *, prompt_only: bool = False
    ) -> AsyncGenerator[Delta]:
        params = SamplingParams(max_tokens=1, temperature=0) if prompt_only else self._params
        name = f"{self._id}-again{self._n_runs}" if self._n_runs else self._id
        self._n_runs += 1
        frontend = self._engine.frontend
        return frontend.generate(programs, reading, self._prompt, params, name, **self._options)

    def detokenizer(self) -> Detokenizer:
        tokenizer, skip = self._engine.service.tokenizer, self._params.skip_special_tokens
        return Detokenizer(tokenizer, after=self.tokens, skip_special=skip)

    async def tokens_of(self, messages: Sequence[Message]) -> list[int]:
        # Markers lengthen the prompt, so the answer's length must not count against the context.
        limits = dict.fromkeys(("max_tokens", "max_completion_tokens"))
        body = self._request.body | limits | {"messages": messages}
        with errors.explained(self._request, self._engine.frontend.context):
            chat = errors.validated(ChatCompletionRequest, body)
            result = await self._engine.state.online_renderer.render_chat(chat)
        _, (prompt,) = errors.raise_if_error(result)
        return list(prompt["prompt_token_ids"])

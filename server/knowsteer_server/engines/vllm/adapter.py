"""vLLM, as the server's routes see it.

vLLM's handler renders a request, calls the engine and encodes the answer, all in one call. Each
request here gets its own copy of the handler, whose call to the engine comes to `_Rendered`
instead. That splits the handler in two: its templates run before our events, and its tool and
reasoning parsers after them.
"""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Sequence
from contextlib import aclosing, asynccontextmanager
from copy import copy
from functools import partial
from json import dumps
from typing import Any

from starlette.requests import Request
from starlette.responses import Response
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.openai.completion.protocol import CompletionRequest
from vllm.entrypoints.serve.utils.api_utils import validate_json_request
from vllm.exceptions import VLLMClientError
from vllm.sampling_params import RequestOutputKind, SamplingParams

from knowsteer.models.documents import (
    MARK,
    QUESTION,
    TRIAL_DOCUMENTS,
    Shows,
    has_results,
    trial_results,
)
from knowsteer.models.text import Detokenizer
from knowsteer.scoring.scores import Reading
from knowsteer.steering.program import Programs
from knowsteer.steering.prompt import Message
from knowsteer_common.errors import RequestError
from knowsteer_server.engines.vllm import errors
from knowsteer_server.engines.vllm.frontend import Frontend
from knowsteer_server.engines.vllm.parsing import ContentParser
from knowsteer_server.engines.vllm.responses import Responder
from knowsteer_server.generation.engine import Branch, check_answer_fits
from knowsteer_server.generation.events import Delta, Events, Json
from knowsteer_server.generation.request import GenerationRequest
from knowsteer_server.service import Service

_OF_THE_TEMPLATE = ("chat_template", "chat_template_kwargs")


class VllmEngine:
    def __init__(self, service: Service, state: Any) -> None:
        """`state` is that of vLLM's app, which holds its handlers."""
        self.service, self.state = service, state
        self.frontend = Frontend(state.engine_client, service.catalog, service.n_servers)
        self._shows: dict[str, Shows] = {}  # By a request's own template and its variables.
        for handler in (state.openai_serving_chat, state.openai_serving_completion):
            own = handler.system_fingerprint or ""
            handler.system_fingerprint = f"{own} {service.fingerprint}".lstrip()

    async def models(self) -> list[Json]:
        models = await self.state.openai_serving_models.show_available_models()
        return [card.model_dump() for card in models.data]

    @asynccontextmanager
    async def render(
        self, request: GenerationRequest, http: Request | None
    ) -> AsyncIterator["_Rendered"]:
        if http and http.method != "GET":  # A search for latents has no body.
            await validate_json_request(http)
        self._check_readable(request)
        with errors.explained(request, self.frontend.context):
            kind = ChatCompletionRequest if request.chat else CompletionRequest
            fields = errors.validated(kind, await self.written(request, request.body))
            rendered = _Rendered(self, request, fields, http)
            try:
                await rendered.wait_for_prompts()
                yield rendered
            finally:
                rendered.handling.cancel()

    async def written(self, request: GenerationRequest, body: Json) -> Json:
        """With the documents and the tool results in a form that the chat template shows."""
        messages = body["messages"] if request.chat else []
        if not all(isinstance(each, dict) for each in messages):  # vLLM says what is wrong.
            return body
        if not (request.spec.documents or has_results(messages)):
            return body
        errors.validated(ChatCompletionRequest, body)
        template = {key: body[key] for key in _OF_THE_TEMPLATE if body.get(key)}
        variables, key = template.get("chat_template_kwargs", {}), dumps(template)
        if key not in self._shows:
            given = {"chat_template_kwargs": variables | {"documents": TRIAL_DOCUMENTS}}
            documents = await self._has_mark(template | given | {"messages": [QUESTION]})
            results = await self._has_mark(template | {"messages": trial_results("{}")})
            self._shows = dict([*self._shows.items()][-16:]) | {key: Shows(documents, results)}
        messages, given = self._shows[key].prepared(messages, request.spec.documents)
        return body | {"messages": messages, "chat_template_kwargs": variables | given or None}

    async def _has_mark(self, trial: Json) -> bool:
        try:
            return MARK in self.service.tokenizer.decode(await self.chat_tokens(trial))
        except (ValueError, TypeError, VLLMClientError, RequestError):
            return False

    async def chat_tokens(self, body: Json) -> list[int]:
        chat = errors.validated(ChatCompletionRequest, body)
        _, (prompt,) = errors.raise_if_error(await self.state.online_renderer.render_chat(chat))
        return list(prompt["prompt_token_ids"])

    def _check_readable(self, request: GenerationRequest) -> None:
        config, param = self.state.vllm_config, "claims" if request.spec.claims else "guard"
        scores = request.spec.scores if isinstance(request.spec.scores, list) else []
        if config.lora_config and "entropy" in scores:
            raise RequestError("scores", "entropy cannot be read when LoRA is enabled.")
        if config.lora_config and (request.judges or request.guard_score == "entropy"):
            raise RequestError(param, "needs the entropy, which cannot be read with LoRA enabled.")
        if request.judges and config.model_config.logprobs_mode != "raw_logprobs":
            raise RequestError(param, "needs a server with --logprobs-mode raw_logprobs.")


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
        parses = request.chat and request.follows_answer and handler.parser_cls
        self._parser = partial(ContentParser, handler, fields) if parses else None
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
        call = prompt, params, request_id, options
        self.prompts.append(VllmPrompt(self._engine, self._request, *call, self._parser))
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
        parser: Callable[[list[int]], ContentParser] | None = None,
    ) -> None:
        self._engine, self._request, self._parser = engine, request, parser
        self._prompt, self._params, self._id, self._options = prompt, params, request_id, options
        self.tokens: list[int] = prompt["prompt_token_ids"]
        self.n: int = params.n
        self.max_tokens: int = params.max_tokens
        self._n_runs = 0
        self._asked = self.tokens  # The prompt that the caller sent, without what a branch said.
        # The guard must not wait for the whole answer, and parsing it at once would stall others.
        if request.guard_acts or parser:
            params.output_kind = RequestOutputKind.DELTA

    def generate(
        self, programs: Programs | None, reading: Reading | None, *, prompt_only: bool = False
    ) -> AsyncGenerator[Delta]:
        if prompt_only:
            return self._run(programs, reading, SamplingParams(max_tokens=1, temperature=0))
        if len(self.tokens) > len(self._asked):
            return self._run_branch(programs, reading)
        return self._run(programs, reading, self._params)

    def _run(
        self, programs: Programs | None, reading: Reading | None, params: Any
    ) -> AsyncGenerator[Delta]:
        name = f"{self._id}-again{self._n_runs}" if self._n_runs else self._id
        self._n_runs += 1
        frontend = self._engine.frontend
        return frontend.generate(programs, reading, self._prompt, params, name, **self._options)

    async def _run_branch(
        self, programs: Programs | None, reading: Reading | None
    ) -> AsyncGenerator[Delta]:
        """With results that speak of the caller's own prompt, whatever a branch has said."""
        n_asked = len(self._asked)
        async with aclosing(self._run(programs, reading, self._params)) as deltas:
            async for delta in deltas:
                result, _ = delta.source
                result.prompt_token_ids = self._asked
                result.num_cached_tokens = min(result.num_cached_tokens or 0, n_asked)
                if result.prompt_logprobs:
                    result.prompt_logprobs = result.prompt_logprobs[:n_asked]
                yield delta

    def branch(self, branch: Branch) -> "VllmPrompt":
        made, said = copy(self), len(branch.said)
        made.tokens = [*self.tokens, *branch.said]
        made.n, made.max_tokens = 1, self.max_tokens - said
        made._prompt = self._prompt | {"prompt_token_ids": made.tokens}
        made._id, made._n_runs = f"{self._id}-{branch.choice}-{branch.run}", 0
        made._params = params = copy(self._params)
        params.max_tokens, params.min_tokens = made.max_tokens, max(params.min_tokens - said, 0)
        for name, value in branch.sampling(params.seed, params.temperature).items():
            setattr(params, name, value)
        return made

    async def read(self, answer: Sequence[int], reading: Reading) -> Delta:
        check_answer_fits(len(self.tokens) + len(answer), self._engine.frontend.context)
        params = SamplingParams(max_tokens=1, temperature=0, prompt_logprobs=0, detokenize=False)
        whole = self.branch(Branch(0, answer))
        (last,) = [delta async for delta in whole._run(None, reading, params)]
        result, _ = last.source
        pairs = zip(answer, result.prompt_logprobs[len(self.tokens) :], strict=True)
        surprises = [-each[token].logprob for token, each in pairs]
        return Delta(0, "", list(answer), rows=last.rows, surprises=surprises)

    def parser(self) -> ContentParser | None:
        return self._parser(self._asked) if self._parser else None

    def detokenizer(self) -> Detokenizer:
        tokenizer, skip = self._engine.service.tokenizer, self._params.skip_special_tokens
        return Detokenizer(tokenizer, after=self.tokens, skip_special=skip)

    async def tokens_of(self, messages: Sequence[Message]) -> list[int]:
        # Markers lengthen the prompt, so the answer's length must not count against the context.
        limits = dict.fromkeys(("max_tokens", "max_completion_tokens"))
        body = self._request.body | limits | {"messages": messages}
        with errors.explained(self._request, self._engine.frontend.context):
            return await self._engine.chat_tokens(await self._engine.written(self._request, body))

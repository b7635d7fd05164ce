"""The embedded engine's app: the loaded model, and the few routes that vLLM has of its own."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager
from typing import Any

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException

from knowsteer.models import loading
from knowsteer.models.linear import multiplies_bfloat16
from knowsteer.models.weights import orthogonalize, removals_of
from knowsteer.steering.bank import CAPACITY
from knowsteer_common.errors import KnowsteerError, RequestError
from knowsteer_server.config import EmbeddedConfig, ServerConfig
from knowsteer_server.engines.transformers.adapter import EmbeddedEngine
from knowsteer_server.engines.transformers.engine import StepLoop
from knowsteer_server.engines.transformers.protocol import Chat, Completion
from knowsteer_server.http import openapi, routes
from knowsteer_server.http.paths import CHAT, COMPLETIONS
from knowsteer_server.http.responses import error_response, json_response
from knowsteer_server.service import Loaded, Service


def load_app(name: str, config: ServerConfig, own: EmbeddedConfig) -> FastAPI:
    model_config = loading.load_config(name, own.revision)
    if not (context := loading.context_of(model_config) or own.max_model_len):
        raise KnowsteerError(f"{name} states no context length, so give --max-model-len.")
    if (own.max_model_len or 0) > context:
        raise KnowsteerError(f"--max-model-len can be at most {context} for {name}.")
    tokenizer = loading.load_tokenizer(name, own.revision)
    service = Service(name, config, [*own.served_model_name] or [name], model_config, tokenizer)
    model = loading.load_model(name, own.revision, dtype=own.dtype)
    context, dtype = own.max_model_len or context, str(model.dtype).removeprefix("torch.")
    rounded = own.dtype == "auto" and model.device.type == "cpu" and multiplies_bfloat16()
    dtype = "float32+bfloat16" if rounded else dtype
    quantization, commit = (
        loading.quantization_of(model_config),
        loading.commit_of(name, own.revision),
    )
    service.note(Loaded("transformers", dtype, quantization, commit, context))
    if service.edits:
        orthogonalize(model, removals_of(service.edits), as_published=config.as_published)
    loop = StepLoop(
        model, service.catalog, own, context, keep_all=config.enable_research_api, rounded=rounded
    )
    service.metrics.waiting.set_function(loop.n_waiting)
    service.metrics.slots.set_function(loop.slots_in_use)
    service.metrics.room.set(CAPACITY.vectors)
    loop.on_step = service.metrics.steps.inc
    app = _own_routes(service, loop, own.otlp_traces_endpoint)
    engine = EmbeddedEngine(service, model, loop, context, own)
    routes.install(app, service, engine)
    return app


def _own_routes(service: Service, loop: StepLoop, collector: str | None) -> FastAPI:
    @asynccontextmanager
    async def lifespan(_app: FastAPI) -> AsyncIterator[None]:
        with ExitStack() as stack:
            if collector:  # The exporters take a while to import.
                from knowsteer_server.engines.transformers.traces import exported_to

                stack.enter_context(exported_to(collector))
            yield
        await asyncio.to_thread(loop.close)

    app = FastAPI(lifespan=lifespan, openapi_url=None)

    @app.exception_handler(HTTPException)
    async def as_openai_error(http: Request, error: Any) -> Response:
        cause = f"{http.method} {http.url.path}: {error.detail}."
        return error_response(RequestError(None, cause, status=error.status_code))

    @app.get("/health")
    async def health() -> Response:
        return Response(status_code=200 if loop.healthy() else 503)

    @app.get("/metrics")
    async def metrics() -> Response:
        text = generate_latest() + generate_latest(service.metrics.registry)
        return Response(text, media_type=CONTENT_TYPE_LATEST)

    @app.get("/openapi.json")
    async def schema() -> Response:
        document = openapi.document({CHAT: Chat, COMPLETIONS: Completion})
        return json_response(
            openapi.extended(document, research=service.config.enable_research_api)
        )

    return app

"""Starting vLLM's own API server, with our worker, scheduler and middleware in it."""

import os
import tempfile
from argparse import Namespace
from importlib.metadata import version
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import uvloop
import vllm
from prometheus_client import REGISTRY
from starlette.middleware import Middleware
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.entrypoints.launchers import cli_args
from vllm.entrypoints.launchers.api_server import entry
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.serve.engine.protocol import ErrorResponse
from vllm.entrypoints.serve.utils.api_utils import cli_env_setup
from vllm.exceptions import VLLMClientError
from vllm.logger import configure_logging_from_args
from vllm.platforms import current_platform
from vllm.utils.argparse_utils import FlexibleArgumentParser

from knowsteer.models.loading import commit_of, load_config, load_tokenizer
from knowsteer.models.weights import removals_of
from knowsteer_common.errors import KnowsteerError, RequestError
from knowsteer_server.engines.vllm import limits
from knowsteer_server.engines.vllm.canary import check_taps
from knowsteer_server.engines.vllm.frontend import Frontend
from knowsteer_server.engines.vllm.wire import KEY, Bundle
from knowsteer_server.metrics import Metrics
from knowsteer_server.middleware import Knowsteer
from knowsteer_server.service import Service
from knowsteer_server.settings import DRAIN, Policy, Settings

_VLLM = "0.32."
_PACKAGE = __name__.rpartition(".")[0]


def serve(settings: Settings) -> None:
    if not vllm.__version__.startswith(_VLLM):
        raise KnowsteerError(
            f"This knowsteer needs vLLM {_VLLM}x, and {vllm.__version__} is installed. "
            "Install knowsteer's `vllm` extra."
        )
    cli_env_setup()
    args = _parse_flags(settings)
    config = load_config(settings.model, args.revision)
    tokenizer = load_tokenizer(
        args.tokenizer or settings.model, args.tokenizer_revision or args.revision
    )
    service = Service.open(settings, args.served_model_name or [settings.model], config, tokenizer)
    bundle = Bundle(service.catalog, removals_of(service.edits), service.as_published)
    args.worker_cls = f"{_PACKAGE}.worker.Worker"
    args.scheduler_cls = f"{_PACKAGE}.scheduler.EitherScheduler"
    args.additional_config = {
        **args.additional_config,
        KEY: {"version": version("knowsteer"), **bundle.graph_key()},
    }
    # vLLM's own key guards only some routes, so ours takes it over.
    keys = settings.api_keys or list(filter(None, [os.environ.get("VLLM_API_KEY")]))
    os.environ.pop("VLLM_API_KEY", None)
    with tempfile.TemporaryDirectory(prefix="knowsteer-") as folder:
        bundle.publish(Path(folder))
        _run(args, service, keys)


def _parse_flags(settings: Settings) -> Namespace:
    parser = cli_args.make_arg_parser(FlexibleArgumentParser(prog="knowsteer serve"))
    parser.set_defaults(model=settings.model, host=settings.host, port=settings.port)
    parser.set_defaults(shutdown_timeout=DRAIN)
    if current_platform.is_cpu():
        # vLLM's defaults suit a dedicated host with bfloat16: it would take most of the memory.
        parser.set_defaults(dtype="float32")
        if not any("memory" in flag for flag in settings.engine_flags):
            os.environ.setdefault("VLLM_CPU_KVCACHE_SPACE", "2")
        os.environ.setdefault("VLLM_HOST_IP", "127.0.0.1")
    args: Namespace = parser.parse_args(settings.engine_flags)
    if args.model != settings.model or args.api_key:
        raise KnowsteerError("Give MODEL and --api-key to knowsteer, and not through vLLM's flags.")
    limits.check_flags(args)
    configure_logging_from_args(args)
    cli_args.validate_parsed_serve_args(args)
    return args


def _run(args: Namespace, service: Service, keys: list[str]) -> None:
    """vLLM's endpoint plugins would turn off every other plugin, so three steps are wrapped."""
    stock_config, stock_app = AsyncEngineArgs.create_engine_config, entry.build_app
    stock_state = entry.init_app_state
    apps: list[Any] = []

    def create_engine_config(*given: Any, **named: Any) -> Any:
        config = stock_config(*given, **named)
        limits.check_config(config, edits_weights=bool(service.edits))
        service.context = config.model_config.max_model_len
        service.float16 = config.model_config.dtype == torch.float16
        service.warn_of_drift(
            commit_of(args.model, args.revision),
            config.model_config.quantization,
            adapters=config.lora_config is not None,
        )
        return config

    def build_app(*given: Any, **named: Any) -> Any:
        app = stock_app(*given, **named)

        async def render(body: dict[str, Any]) -> list[int]:
            return await _render(app.state.online_renderer, body)

        # Innermost, so that CORS and vLLM's other middleware also cover our responses.
        app.user_middleware.append(
            Middleware(Knowsteer, service=service, render=render, api_keys=keys)
        )
        app.middleware_stack = app.build_middleware_stack()  # vLLM's lacks ours.
        apps.append(app)
        return app

    async def init_app_state(engine: Any, *given: Any, **named: Any) -> None:
        frontend = Frontend(engine, service.tokenizer)
        service.metrics.waiting.set_function(frontend.n_waiting)
        service.metrics.slots.set_function(frontend.slots_in_use)
        REGISTRY.register(service.metrics.registry)
        await stock_state(engine, *given, **named)
        # The check steers freely, and is not counted.
        with patch.multiple(service, policy=Policy(), metrics=Metrics()):
            await check_taps(apps[0], service, keys, dummy=args.load_format == "dummy")

    with (
        patch.object(AsyncEngineArgs, "create_engine_config", create_engine_config),
        patch.multiple(entry, build_app=build_app, init_app_state=init_app_state),
    ):
        uvloop.run(entry.run_server(args))


async def _render(renderer: Any, body: dict[str, Any]) -> list[int]:
    # Markers lengthen the prompt, so the completion's length must not count against the context.
    body = {k: v for k, v in body.items() if k not in ("max_tokens", "max_completion_tokens")}
    try:
        result = await renderer.render_chat(ChatCompletionRequest.model_validate(body))
    except (ValueError, TypeError, VLLMClientError) as error:
        raise RequestError(getattr(error, "parameter", None), str(error)) from None
    if isinstance(result, ErrorResponse):
        raise RequestError(result.error.param, result.error.message, status=result.error.code)
    _, (prompt,) = result
    return list(prompt["prompt_token_ids"])

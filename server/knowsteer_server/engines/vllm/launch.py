"""Starting vLLM's own API server, with our worker, scheduler and routes in it."""

import os
import signal
import tempfile
from argparse import Namespace
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import uvloop
import vllm
from prometheus_client import REGISTRY
from starlette.middleware import Middleware
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.entrypoints.launchers.api_server import entry
from vllm.logger import configure_logging_from_args
from vllm.platforms import current_platform
from vllm.utils.argparse_utils import FlexibleArgumentParser

from knowsteer.models.loading import commit_of, load_config, load_tokenizer
from knowsteer.models.weights import removals_of
from knowsteer_common.errors import KnowsteerError
from knowsteer_server.config import DRAIN, ServerConfig
from knowsteer_server.engines.vllm import limits, versions
from knowsteer_server.engines.vllm.adapter import VllmEngine
from knowsteer_server.engines.vllm.canary import check_taps
from knowsteer_server.engines.vllm.load import LoadCounter
from knowsteer_server.engines.vllm.wire import KEY, Bundle
from knowsteer_server.http import openapi, routes
from knowsteer_server.service import Loaded, Service

_PACKAGE = __name__.rpartition(".")[0]
# vLLM's flags that go to its HTTP server under their own names.
_HTTP_FLAGS = (
    *("host", "port", "enable_ssl_refresh", "h11_max_incomplete_event_size"),
    *("h11_max_header_count", "ssl_keyfile", "ssl_certfile", "ssl_ca_certs", "ssl_cert_reqs"),
    "ssl_ciphers",
)


def serve(name: str, config: ServerConfig, flags: list[str]) -> None:
    cli_args, set_up_environment = versions.launcher()
    set_up_environment()
    args = _parse_flags(cli_args, name, config, flags)
    # vLLM's own key guards only some routes, so ours takes it over.
    theirs = os.environ.pop("VLLM_API_KEY", None)
    config = config.model_copy(update={"api_key": config.api_key or theirs or None})
    model_config = load_config(name, args.revision)
    tokenizer = load_tokenizer(args.tokenizer or name, args.tokenizer_revision or args.revision)
    service = Service(name, config, args.served_model_name or [name], model_config, tokenizer)
    given = args.default_chat_template_kwargs or {}
    args.default_chat_template_kwargs = service.template_defaults(given)
    removals = removals_of(service.edits)
    bundle = Bundle(service.catalog, removals, config.as_published, config.enable_research_api)
    args.worker_cls = f"{_PACKAGE}.worker.Worker"
    args.scheduler_cls = f"{_PACKAGE}.scheduler.EitherScheduler"
    args.additional_config = {
        **args.additional_config,
        KEY: {"version": version("knowsteer"), **bundle.graph_key()},
    }
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Until the server takes it over.
    with tempfile.TemporaryDirectory(prefix="knowsteer-") as folder:
        bundle.publish(Path(folder))
        uvloop.run(_run(args, service))


def _parse_flags(cli_args: Any, name: str, config: ServerConfig, flags: list[str]) -> Namespace:
    parser = cli_args.make_arg_parser(FlexibleArgumentParser(prog="knowsteer serve"))
    parser.set_defaults(model=name, host=config.host, port=config.port, shutdown_timeout=DRAIN)
    # A model's own defaults, such as a repetition penalty, would make "greedy" mean something
    # else here than on the embedded engine and in calibration.
    parser.set_defaults(generation_config="vllm")
    # Mistral's repositories also hold a format of their own, which vLLM would prefer.
    parser.set_defaults(config_format="hf", tokenizer_mode="hf", load_format="hf")
    # No image is steered or scored, and no request may make the server fetch one.
    parser.set_defaults(language_model_only=True)
    # The Responses API always counts the cached tokens, and it takes them from a chat's usage.
    parser.set_defaults(enable_prompt_tokens_details=True)
    if config.enable_research_api:  # Every layer keeps its stream for this many tokens.
        parser.set_defaults(max_num_batched_tokens=2048)
    if current_platform.is_cpu():
        # vLLM's defaults suit a dedicated host with bfloat16: it would take most of the memory.
        parser.set_defaults(dtype="float32")
        if not any("memory" in flag for flag in flags):
            os.environ.setdefault("VLLM_CPU_KVCACHE_SPACE", "2")
        os.environ.setdefault("VLLM_HOST_IP", "127.0.0.1")
    args: Namespace = parser.parse_args(flags)
    if args.model != name or args.api_key:
        raise KnowsteerError("Give MODEL and --api-key to knowsteer, and not through vLLM's flags.")
    limits.check_flags(args)
    if args.speculative_config or args.spec_method or args.spec_model:
        args.async_scheduling = bool(args.async_scheduling)  # See `limits.check_config`.
    configure_logging_from_args(args)
    cli_args.validate_parsed_serve_args(args)
    return args


async def _run(args: Namespace, service: Service) -> None:
    """The steps of `vllm serve`, with ours between them.

    vLLM's endpoint plugins are no way in, since they would turn off every other plugin.
    """

    class CheckedArgs(AsyncEngineArgs):
        def create_engine_config(self, *given: Any, **named: Any) -> Any:
            config = super().create_engine_config(*given, **named)
            limits.check_config(config, service)
            model, commit = config.model_config, commit_of(args.model, args.revision)
            dtype, adapters = str(model.dtype).removeprefix("torch."), bool(config.lora_config)
            service.note(
                Loaded("vllm", dtype, model.quantization, commit, model.max_model_len, adapters)
            )
            return config

    entry.decorate_logs("APIServer", skip_if_decorated=True)
    _, listener = entry.setup_server(args, reuse_port=False)
    options = {flag: getattr(args, flag) for flag in _HTTP_FLAGS}
    if log_config := entry.get_uvicorn_log_config(args):
        options["log_config"] = log_config
    engine_args = CheckedArgs.from_cli_args(args)
    with listener:
        async with entry.build_async_engine_client_from_engine_args(engine_args) as client:
            shutdown = await entry.serve_http(
                await _build_app(args, service, client),
                listener,
                log_level=args.uvicorn_log_level,
                access_log=not args.disable_uvicorn_access_log,
                timeout_keep_alive=vllm.envs.VLLM_HTTP_TIMEOUT_KEEP_ALIVE,
                # vLLM has stopped its engine by then, and would wait for ever for what is left.
                timeout_graceful_shutdown=5,
                **options,
            )
        await shutdown


async def _build_app(args: Namespace, service: Service, client: Any) -> Any:
    tasks = await client.get_supported_tasks()
    app = entry.build_app(args, tasks, client.model_config)
    await entry.init_app_state(client, app.state, args, tasks)
    if service.edits:
        limits.keep_edited_weights(client)
    engine = app.state.knowsteer = VllmEngine(service, app.state)
    service.metrics.waiting.set_function(engine.frontend.n_waiting)
    service.metrics.slots.set_function(engine.frontend.slots_in_use)
    REGISTRY.register(service.metrics.registry)
    if args.enable_server_load_tracking:
        app.user_middleware.append(Middleware(LoadCounter))
    routes.install(app, service, engine)
    stock_schema, research = app.openapi, service.config.enable_research_api
    app.openapi = cache(lambda: openapi.extended(stock_schema(), research=research))
    await check_taps(service, engine, dummy=args.load_format == "dummy")
    return app

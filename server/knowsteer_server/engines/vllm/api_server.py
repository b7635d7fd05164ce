"""One HTTP process: the steps of vLLM's API server, with ours between them.

vLLM's endpoint plugins are no way in, since they would turn off every other plugin.
"""

import asyncio
import os
import re
import signal
from argparse import Namespace
from collections.abc import Callable
from functools import cache, partial
from importlib.metadata import version
from multiprocessing.synchronize import Event
from socket import socket
from typing import Any

import vllm
from prometheus_client import REGISTRY
from starlette.middleware import Middleware
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.entrypoints.launchers.api_server import entry

from knowsteer.models.loading import commit_of
from knowsteer_common.errors import KnowsteerError
from knowsteer_server.engines.vllm import limits
from knowsteer_server.engines.vllm.adapter import VllmEngine
from knowsteer_server.engines.vllm.canary import check_taps
from knowsteer_server.engines.vllm.load import LoadCounter
from knowsteer_server.engines.vllm.wire import OTHER_SETUP
from knowsteer_server.http import openapi, routes
from knowsteer_server.service import Loaded, Service

# vLLM's flags that go to its HTTP server under their own names.
_HTTP_FLAGS = (
    *("host", "port", "enable_ssl_refresh", "h11_max_incomplete_event_size"),
    *("h11_max_header_count", "ssl_keyfile", "ssl_certfile", "ssl_ca_certs", "ssl_cert_reqs"),
    "ssl_ciphers",
)


def checked_args(args: Namespace, service: Service, then: Callable[[], None] = lambda: None) -> Any:
    """vLLM's class of engine arguments, made to check and to note the config that it creates."""

    class CheckedArgs(AsyncEngineArgs):
        def create_engine_config(self, *given: Any, **named: Any) -> Any:
            config = super().create_engine_config(*given, **named)
            limits.check_config(config, service)
            model, commit = config.model_config, commit_of(args.model, args.revision)
            dtype, adapters = str(model.dtype).removeprefix("torch."), bool(config.lora_config)
            service.note(
                Loaded("vllm", dtype, model.quantization, commit, model.max_model_len, adapters)
            )
            then()
            return config

    return CheckedArgs


def setup_of(service: Service) -> str:
    research = "with" if service.config.enable_research_api else "without"
    return f"knowsteer {version('knowsteer')} as {service.fingerprint} {research} the research API"


async def run(
    args: Namespace,
    service: Service,
    engine_args: Any,
    listener: socket,
    client_config: dict[str, Any] | None = None,
    checked: Event | None = None,
) -> None:
    """The last two are for one of several processes: vLLM's settings, and the first one's word."""
    options = {flag: getattr(args, flag) for flag in _HTTP_FLAGS}
    if log_config := entry.get_uvicorn_log_config(args):
        options["log_config"] = log_config
    # A lone process has stopped its engine by then, and would wait for ever for what is left.
    index, patience = 0, 5
    if client_config:
        index, patience = client_config["client_index"], max(args.shutdown_timeout - 1, 0)
        options["peer_loads"] = client_config.pop("api_server_loads"), index
        engine_args._api_process_count, engine_args._api_process_rank = service.n_servers, index
    connect = entry.build_async_engine_client_from_engine_args
    with listener:
        async with connect(engine_args, client_config=client_config) as client:
            app = await _build_app(args, service, client)
            await _check_nodes(client, service)
            if index == 0:
                await check_taps(service, app.state.knowsteer, dummy=args.load_format == "dummy")
            if checked:  # The check compares logits, which others' requests would disturb.
                await asyncio.to_thread(checked.wait if index else checked.set)
                asyncio.get_running_loop().call_soon(_drain_on_signals, app)
            if "PROMETHEUS_MULTIPROC_DIR" in os.environ:
                app.state.sharing_gauges = asyncio.create_task(service.metrics.share_gauges())
            shutdown = await entry.serve_http(
                app,
                listener,
                log_level=args.uvicorn_log_level,
                access_log=not args.disable_uvicorn_access_log,
                timeout_keep_alive=vllm.envs.VLLM_HTTP_TIMEOUT_KEEP_ALIVE,
                timeout_graceful_shutdown=patience,
                **options,
            )
        await shutdown


async def _check_nodes(client: Any, service: Service) -> None:
    """Data-parallel engines can share no group in which their workers could compare."""
    try:
        await client.collective_rpc("check_setup", args=(setup_of(service),))
    except Exception as error:  # Only its text comes back from a worker.
        if not (found := re.search(rf"{OTHER_SETUP}[^']*", str(error))):
            raise
        raise KnowsteerError(found[0]) from None


def _drain_on_signals(app: Any) -> None:
    """vLLM's own handlers would cut off the requests of a process that does not own its engine."""
    stop = partial(setattr, app.state.server, "should_exit", True)
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop)


async def _build_app(args: Namespace, service: Service, client: Any) -> Any:
    tasks = await client.get_supported_tasks()
    app = entry.build_app(args, tasks, client.model_config)
    await entry.init_app_state(client, app.state, args, tasks)
    if service.edits:
        limits.keep_edited_weights(client)
    engine = app.state.knowsteer = VllmEngine(service, app.state)
    service.metrics.waiting.set_function(engine.frontend.n_waiting)
    service.metrics.slots.set_function(engine.frontend.slots_in_use)
    service.metrics.room.set(engine.frontend.room.vectors)
    REGISTRY.register(service.metrics.registry)
    if args.enable_server_load_tracking:
        app.user_middleware.append(Middleware(LoadCounter))
    routes.install(app, service, engine)
    stock_schema, research = app.openapi, service.config.enable_research_api
    app.openapi = cache(lambda: openapi.extended(stock_schema(), research=research))
    return app

"""Starting vLLM's own processes, with our worker, scheduler and routes in them."""

import multiprocessing
import os
import signal
import sys
import tempfile
from argparse import Namespace
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from importlib.metadata import version
from multiprocessing.synchronize import Event
from pathlib import Path
from socket import socket
from typing import Any

import uvloop
import vllm
from vllm.entrypoints.cli import serve as stock
from vllm.entrypoints.launchers.api_server import entry
from vllm.logger import configure_logging_from_args
from vllm.platforms import current_platform
from vllm.reasoning import ReasoningParserManager
from vllm.tool_parsers import ToolParserManager
from vllm.utils.argparse_utils import FlexibleArgumentParser

from knowsteer.models.loading import load_config, load_tokenizer
from knowsteer.models.weights import removals_of
from knowsteer_common.errors import KnowsteerError
from knowsteer_server.config import DRAIN, ServerConfig
from knowsteer_server.engines.vllm import api_server, limits, versions
from knowsteer_server.engines.vllm.wire import KEY, Bundle
from knowsteer_server.service import Service

_PACKAGE = __name__.rpartition(".")[0]


def serve(name: str, config: ServerConfig, flags: list[str]) -> None:
    cli_args, set_up_environment = versions.launcher()
    set_up_environment()
    args = _parse_flags(cli_args, name, config, flags)
    # vLLM's own key guards only some routes, so ours takes it over.
    theirs = os.environ.pop("VLLM_API_KEY", None)
    config = config.model_copy(update={"api_key": config.api_key or theirs or None})
    given = args.default_chat_template_kwargs or {}
    service = _service(args, config, given)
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

        def publish() -> None:
            replace(bundle, setup=api_server.setup_of(service)).publish(Path(folder))

        # vLLM's launchers look the class up by this name.
        vllm.AsyncEngineArgs = kind = api_server.checked_args(args, service, publish)
        if args.headless:
            args.api_server_count = 0
            stock.run_headless(args)
        elif service.n_servers > 1:
            _run_several(args, partial(_one_of_several, config, given, service.weights))
        else:
            entry.decorate_logs("APIServer", skip_if_decorated=True)
            _, listener = entry.setup_server(args, reuse_port=False)
            uvloop.run(api_server.run(args, service, kind.from_cli_args(args), listener))


def _service(args: Namespace, config: ServerConfig, template_flag: dict[str, Any]) -> Service:
    name = args.model
    model_config = load_config(name, args.revision)
    tokenizer = load_tokenizer(args.tokenizer or name, args.tokenizer_revision or args.revision)
    service = Service(name, config, args.served_model_name or [name], model_config, tokenizer)
    service.n_servers = args.api_server_count or 1
    args.default_chat_template_kwargs = service.template_defaults(template_flag)
    return service


def _run_several(args: Namespace, target: Callable[..., None]) -> None:
    """`target` takes an event, and then what vLLM gives each API server."""
    manager, checked = stock.APIServerProcessManager, multiprocessing.get_context("spawn").Event()

    def start(*, sock: socket, **options: Any) -> Any:
        with sock:  # Left open here, it would take connections that no one answers at shutdown.
            return manager(sock=sock, target_server_fn=partial(target, checked), **options)

    stock.APIServerProcessManager = start
    stock.run_multi_api_server(args)


def _one_of_several(
    config: ServerConfig,
    template_flag: dict[str, Any],
    weights: str | list[str],
    checked: Event,
    _address: str,
    listener: socket,
    args: Namespace,
    client_config: dict[str, Any],
) -> None:
    """The whole of a process that vLLM has spawned for an API server."""
    configure_logging_from_args(args)
    entry.decorate_logs(f"APIServer_{client_config['client_index']}")
    if args.tool_parser_plugin:
        ToolParserManager.import_tool_parser(args.tool_parser_plugin)
    if args.reasoning_parser_plugin:
        ReasoningParserManager.import_reasoning_parser(args.reasoning_parser_plugin)
    try:
        service = _service(args, config, template_flag)
        service.weights = weights  # Hashing a folder's files again would take minutes.
        engine_args = api_server.checked_args(args, service).from_cli_args(args)
        uvloop.run(api_server.run(args, service, engine_args, listener, client_config, checked))
    except KnowsteerError as error:
        sys.exit(f"knowsteer: {error}")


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
    args: Namespace = parser.parse_args(flags)
    if args.model != name or args.api_key:
        raise KnowsteerError("Give MODEL and --api-key to knowsteer, and not through vLLM's flags.")
    limits.check_flags(args)
    if current_platform.is_cpu() and args.nnodes == 1 and not args.data_parallel_address:
        os.environ.setdefault("VLLM_HOST_IP", "127.0.0.1")
    if args.speculative_config or args.spec_method or args.spec_model:
        args.async_scheduling = bool(args.async_scheduling)  # See `limits.check_config`.
    configure_logging_from_args(args)
    cli_args.validate_parsed_serve_args(args)
    return args

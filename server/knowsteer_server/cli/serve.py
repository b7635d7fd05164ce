"""`knowsteer serve`: choosing an engine, and starting it."""

import argparse
import importlib.util
import os

from knowsteer_common.errors import KnowsteerError
from knowsteer_server.cli.flags import add_flags, config_of, flag_of
from knowsteer_server.config import EmbeddedConfig, ServerConfig
from knowsteer_server.http.ports import bound


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_flags(parser, ServerConfig)
    parser.epilog = (
        "Other flags go to the engine. vLLM takes all of `vllm serve`'s. The embedded one takes "
        f"{', '.join(map(flag_of, EmbeddedConfig.model_fields))}."
    )


def run(args: argparse.Namespace) -> None:
    config = config_of(ServerConfig, args)
    config.default_guard()
    has_key = config.api_key or (config.engine == "vllm" and os.environ.get("VLLM_API_KEY"))
    if config.auth == "required" and not has_key:
        raise KnowsteerError(
            "This server needs an API key. Set KNOWSTEER_API_KEY, or give `--auth optional` to "
            "let in anyone who can reach it."
        )
    if not any(flag.startswith(("--uds", "--headless")) for flag in args.engine_flags):
        bound(config.host, config.port).close()  # A busy port fails before any slow import.
    import torch

    from knowsteer_server.cli.card import check_card

    has_vllm = importlib.util.find_spec("vllm") is not None
    if config.engine == "vllm" and not has_vllm:
        raise KnowsteerError("vLLM is not installed. Run `uv run --extra vllm knowsteer serve`.")
    check_card(for_vllm=has_vllm and config.engine != "transformers")
    if config.engine == "vllm" or (not config.engine and has_vllm and torch.cuda.is_available()):
        from knowsteer_server.engines.vllm import launch as vllm

        vllm.serve(args.model, config, args.engine_flags)
    else:
        from knowsteer_server.engines.transformers import launch as embedded

        embedded.serve(args.model, config, embedded_config(args.engine_flags))


def embedded_config(flags: list[str]) -> EmbeddedConfig:
    parser = argparse.ArgumentParser("knowsteer serve", add_help=False, allow_abbrev=False)
    add_flags(parser, EmbeddedConfig)
    args, unknown = parser.parse_known_args(flags)
    if unknown:
        raise KnowsteerError(
            f"The embedded engine does not take {unknown[0]}. vLLM's flags need --engine vllm."
        )
    return config_of(EmbeddedConfig, args)

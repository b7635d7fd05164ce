"""Starting the embedded engine."""

import argparse
import logging

import torch
import uvicorn
from fastapi import FastAPI

from knowsteer.models.loading import (
    commit_of,
    load_config,
    load_model,
    load_tokenizer,
    quantization_of,
)
from knowsteer.models.weights import orthogonalize, removals_of
from knowsteer_common.errors import KnowsteerError
from knowsteer_server.cli.arguments import DTYPES, positive, whole
from knowsteer_server.engines.transformers.app import build_app
from knowsteer_server.engines.transformers.engine import Engine
from knowsteer_server.ports import bound
from knowsteer_server.service import Service
from knowsteer_server.settings import DRAIN, Settings

log = logging.getLogger(__name__)


def _parse_flags(flags: list[str]) -> argparse.Namespace:
    """The few of vLLM's flags that this engine shares."""
    parser = argparse.ArgumentParser("knowsteer serve", add_help=False, allow_abbrev=False)
    parser.add_argument("--revision")
    parser.add_argument("--served-model-name", nargs="+")
    parser.add_argument("--dtype", choices=DTYPES, default="auto")
    parser.add_argument("--max-model-len", type=positive)
    parser.add_argument("--max-num-seqs", type=positive, default=64)
    parser.add_argument("--max-num-batched-tokens", type=positive, default=512)
    parser.add_argument("--shutdown-timeout", type=whole, default=DRAIN)
    parsed, unknown = parser.parse_known_args(flags)
    if unknown:
        raise KnowsteerError(
            f"The embedded engine does not take {unknown[0]}. vLLM's flags need --engine vllm."
        )
    return parsed


def load_app(settings: Settings) -> FastAPI:
    flags, name = _parse_flags(settings.engine_flags), settings.model
    config = load_config(name, flags.revision)
    context = config.max_position_embeddings
    if (flags.max_model_len or 0) > context:
        raise KnowsteerError(f"--max-model-len can be at most {context} for {name}.")
    tokenizer = load_tokenizer(name, flags.revision)
    service = Service.open(settings, flags.served_model_name or [name], config, tokenizer)
    model = load_model(name, flags.revision, dtype=flags.dtype)
    service.context = flags.max_model_len or context
    service.float16 = model.dtype == torch.float16
    service.warn_of_drift(commit_of(name, flags.revision), quantization_of(config), adapters=False)
    if service.edits:
        orthogonalize(model, removals_of(service.edits), as_published=service.as_published)
    engine = Engine(
        model, service.catalog, max_seqs=flags.max_num_seqs, max_tokens=flags.max_num_batched_tokens
    )
    return build_app(service, model, engine, api_keys=settings.api_keys)


def serve(settings: Settings) -> None:
    drain = _parse_flags(settings.engine_flags).shutdown_timeout
    with bound(settings.host, settings.port) as listener:
        app = load_app(settings)
        log.info("Serving %s on http://%s:%d", settings.model, *listener.getsockname()[:2])
        uvicorn.Server(uvicorn.Config(app, timeout_graceful_shutdown=drain)).run([listener])

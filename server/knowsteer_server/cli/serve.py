"""The flags of `knowsteer serve`."""

import argparse
import importlib.util

from pydantic import ValidationError

from knowsteer_common.errors import KnowsteerError, first_problem
from knowsteer_common.spec import Guard
from knowsteer_server.cli import arguments
from knowsteer_server.ports import bound
from knowsteer_server.settings import Policy, Settings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--engine",
        choices=("transformers", "vllm"),
        help="default: vllm if it is installed and a GPU is present, else transformers",
    )
    add(
        "--orthogonalize",
        metavar=arguments.DIRECTION,
        action="append",
        default=[],
        help=f"edit the weights at load: {arguments.DIRECTION_HELP}; repeatable",
    )
    arguments.add_sources(parser)
    add("--host", default="127.0.0.1", help="default: %(default)s")
    add("--port", type=int, default=8000, help="default: %(default)s")
    arguments.add_key(parser, "require this key")
    add("--guard", choices=arguments.ACTIONS, help="guard every request that does not say how")
    arguments.add_max_risk(parser)
    add("--guard-message", metavar="TEXT", help="what an abstention says")
    add("--lock-guard", action="store_true", help="refuse callers' own guard and steering")
    add(
        "--max-strength",
        type=arguments.above_zero,
        metavar="X",
        help="the most doses that a caller's items may add up to",
    )
    add("--no-vectors", action="store_true", help="refuse raw vectors in requests")
    add("--presets-only", action="store_true", help="refuse all steering but presets")
    add(
        "--max-queue",
        type=arguments.positive,
        default=Policy.max_queue,
        metavar="N",
        help="the most choices that may run or wait (default: %(default)s)",
    )
    add(
        "--client-timeout",
        type=arguments.above_zero,
        default=Policy.client_timeout,
        metavar="SECONDS",
        help="drop a client that stalls for this long (default: %(default)s)",
    )


def _policy(args: argparse.Namespace) -> Policy:
    guard = None
    if args.guard:
        try:
            guard = Guard(action=args.guard, max_risk=args.max_risk, message=args.guard_message)
        except ValidationError as error:
            raise KnowsteerError(f"--guard-message: {first_problem(error)[1]}.") from None
    elif args.max_risk is not None or args.guard_message or args.lock_guard:
        raise KnowsteerError("--max-risk, --guard-message and --lock-guard need --guard.")
    caps = (args.max_strength, args.no_vectors, args.presets_only)
    return Policy(guard, args.lock_guard, *caps, args.max_queue, args.client_timeout)


def run(args: argparse.Namespace) -> None:
    if args.api_key == "":
        raise KnowsteerError("The API key is empty. Give one, or leave the setting out.")
    settings = Settings(
        model=args.model,
        profile=args.profile,
        saes=arguments.saes_of(args),
        orthogonalize=args.orthogonalize,
        as_published=args.as_published,
        host=args.host,
        port=args.port,
        api_keys=[args.api_key] if args.api_key else [],
        engine_flags=args.engine_flags,
        policy=_policy(args),
        directions=args.directions,
    )
    if not any(flag.startswith("--uds") for flag in args.engine_flags):
        bound(args.host, args.port).close()  # A busy port fails before any slow import.
    import torch

    has_vllm = importlib.util.find_spec("vllm") is not None
    if args.engine == "vllm" and not has_vllm:
        raise KnowsteerError("vLLM is not installed. Run `uv run --extra vllm knowsteer serve`.")
    if args.engine == "vllm" or (not args.engine and has_vllm and torch.cuda.is_available()):
        from knowsteer_server.engines.vllm.launch import serve
    else:
        from knowsteer_server.engines.transformers.launch import serve
    serve(settings)

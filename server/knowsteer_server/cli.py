"""The `knowsteer` command. Each subcommand imports its code when run, so that --help is quick."""

import argparse
import importlib.util
import logging
import sys
from collections.abc import Sequence
from pathlib import Path

from knowsteer.errors import KnowsteerError
from knowsteer_server import calibrate_command, eval_command
from knowsteer_server.arguments import DTYPES, add_key, named_sae
from knowsteer_server.settings import Settings

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
_DIRECTION = "DIRECTION[@FIRST-LAST]"
_DIRECTION_HELP = "a profile's direction or SAE/INDEX, optionally with a range of layers"


def main(argv: Sequence[str] | None = None) -> None:
    args = _parse(list(sys.argv[1:] if argv is None else argv))
    logging.basicConfig(format="%(levelname)s: %(message)s")
    for package in ("knowsteer", "knowsteer_server"):
        logging.getLogger(package).setLevel(logging.INFO)
    try:
        args.run(args)
    except KnowsteerError as error:
        sys.exit(f"knowsteer: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


def _parse(argv: list[str]) -> argparse.Namespace:
    if argv[:1] != ["serve"]:
        return _parser().parse_args(argv)
    # MODEL's place is filled first, or argparse would take the value of an engine's flag for it.
    args, extra = _parser().parse_known_args(["serve", DEFAULT_MODEL, *argv[1:]])
    if extra and not extra[0].startswith("-"):
        args.model = extra.pop(0)
    args.engine_flags = extra
    return args


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "knowsteer", description="Steer a language model per request, and score what it knows."
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    serve = commands.add_parser(
        "serve",
        help="run the OpenAI-compatible server",
        epilog="Other flags go to the engine. vLLM takes all of `vllm serve`'s. The embedded one "
        "takes --dtype, --revision, --served-model-name, --max-model-len, --max-num-seqs and "
        "--max-num-batched-tokens.",
        allow_abbrev=False,
    )
    serve.set_defaults(run=_serve)
    _add_model(serve)
    serve.add_argument(
        "--engine",
        choices=("transformers", "vllm"),
        help="default: vllm if it is installed and a GPU is present, else transformers",
    )
    serve.add_argument(
        "--orthogonalize",
        metavar=_DIRECTION,
        action="append",
        default=[],
        help=f"edit the weights at load: {_DIRECTION_HELP}; repeatable",
    )
    _add_sources(serve)
    serve.add_argument("--host", default="127.0.0.1", help="default: %(default)s")
    serve.add_argument("--port", type=int, default=8000, help="default: %(default)s")
    add_key(serve, "require this key")

    edit = commands.add_parser("orthogonalize", help="write a checkpoint with a direction removed")
    edit.set_defaults(run=_orthogonalize)
    _add_model(edit)
    edit.add_argument(
        "--direction",
        metavar=_DIRECTION,
        action="append",
        required=True,
        help=f"{_DIRECTION_HELP}; repeatable",
    )
    edit.add_argument("--out", type=Path, required=True, metavar="DIR", help="a new folder")
    edit.add_argument(
        "--dtype",
        choices=DTYPES[1:],
        default="float32",
        help="default: %(default)s, which is exact",
    )
    _add_sources(edit)

    fit = commands.add_parser("calibrate", help="fit a profile for a model")
    fit.set_defaults(run=calibrate_command.run)
    _add_model(fit)
    calibrate_command.add_arguments(fit)

    eval_command.add_arguments(commands.add_parser("eval", help="measure a running server"))
    return parser


def _add_model(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model",
        nargs="?",
        default=DEFAULT_MODEL,
        metavar="MODEL",
        help="a Hugging Face name or a folder (default: %(default)s)",
    )


def _add_sources(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--as-published",
        action="store_true",
        help="make the paper's approximate weight edit, which ignores Gemma 2's post-norms",
    )
    parser.add_argument(
        "--profile", metavar="NAME_OR_DIR", help="default: the one bundled for the model, if any"
    )
    parser.add_argument(
        "--sae",
        metavar="NAME=SOURCE",
        type=named_sae,
        action="append",
        default=[],
        help="load an SAE; SOURCE is sae-lens's RELEASE:ID, or PATH[@LAYER]; repeatable",
    )


def _saes(args: argparse.Namespace) -> dict[str, str]:
    if len(saes := dict(args.sae)) < len(args.sae):
        raise KnowsteerError("Two --sae flags have the same NAME.")
    return saes


def _serve(args: argparse.Namespace) -> None:
    if args.api_key == "":
        raise KnowsteerError("The API key is empty. Give one, or leave the setting out.")
    settings = Settings(
        model=args.model,
        profile=args.profile,
        saes=_saes(args),
        orthogonalize=args.orthogonalize,
        as_published=args.as_published,
        host=args.host,
        port=args.port,
        api_keys=[args.api_key] if args.api_key else [],
        engine_flags=args.engine_flags,
    )
    import torch

    has_vllm = importlib.util.find_spec("vllm") is not None
    if args.engine == "vllm" and not has_vllm:
        raise KnowsteerError("vLLM is not installed. Run `uv run --extra vllm knowsteer serve`.")
    if args.engine == "vllm" or (not args.engine and has_vllm and torch.cuda.is_available()):
        from knowsteer_server.engines.vllm.launch import serve
    else:
        from knowsteer_server.engines.transformers.launch import serve
    serve(settings)


def _orthogonalize(args: argparse.Namespace) -> None:
    from knowsteer.checkpoint import write_orthogonalized

    write_orthogonalized(
        args.model,
        args.direction,
        args.out,
        profile=args.profile,
        saes=_saes(args),
        dtype=args.dtype,
        as_published=args.as_published,
    )
    print(args.out)

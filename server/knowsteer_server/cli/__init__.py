"""The `knowsteer` command. Each subcommand imports its code when run, so that --help is quick."""

import argparse
import logging
import sys
from collections.abc import Sequence

from knowsteer_client.cli import add_commands, run
from knowsteer_server.cli import calibrate, latents, orthogonalize, serve, study

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"


def main(argv: Sequence[str] | None = None) -> None:
    args = _parse(list(sys.argv[1:] if argv is None else argv))
    logging.basicConfig(format="%(levelname)s: %(message)s")
    for package in ("knowsteer", "knowsteer_server"):
        logging.getLogger(package).setLevel(logging.INFO)
    run(args)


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

    server = commands.add_parser(
        "serve", help="run the OpenAI-compatible server", allow_abbrev=False
    )
    server.set_defaults(run=serve.run)
    _add_model(server)
    serve.add_arguments(server)

    add_commands(commands)

    search = commands.add_parser("latents", help="find the SAE latents that fire on a text")
    search.set_defaults(run=latents.run)
    latents.add_arguments(search)

    edit = commands.add_parser("orthogonalize", help="write a checkpoint with a direction removed")
    edit.set_defaults(run=orthogonalize.run)
    _add_model(edit)
    orthogonalize.add_arguments(edit)

    fit = commands.add_parser("calibrate", help="fit a profile for a model")
    fit.set_defaults(run=calibrate.run)
    _add_model(fit)
    calibrate.add_arguments(fit)

    for each in study.add_studies(commands.add_parser("study", help="run an analysis")):
        _add_model(each)
    return parser


def _add_model(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model",
        nargs="?",
        default=DEFAULT_MODEL,
        metavar="MODEL",
        help="a Hugging Face name or a folder (default: %(default)s)",
    )

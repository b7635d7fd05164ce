"""The `knowsteer` command where the client is installed alone: `ask`, `batch` and `eval`."""

import argparse
import sys
from collections.abc import Sequence
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, distribution

from knowsteer_client.cli import ask, batch, evaluate
from knowsteer_common.errors import KnowsteerError


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("knowsteer", description="Query or measure a running server.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    add_commands(commands)
    run(parser.parse_args(argv))


def add_commands(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    ask.add_arguments(commands.add_parser("ask", help="put a question to a running server"))
    batch.add_arguments(commands.add_parser("batch", help="turn a file of prompts into tables"))
    evaluate.add_arguments(commands.add_parser("eval", help="measure a running server"))


def run(args: argparse.Namespace) -> None:
    """Run a parsed command. A fault that the user can mend ends it with one line."""
    try:
        args.run(args)
    except KnowsteerError as error:
        sys.exit(f"knowsteer: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


def script() -> None:
    """Installed over the whole product, this replaces its script, and must not hide `serve`."""
    command = main
    with suppress(PackageNotFoundError):
        command = distribution("knowsteer").entry_points["knowsteer"].load()
    command()

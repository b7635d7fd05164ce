"""`knowsteer ask`."""

import argparse
import os
import sys
from pathlib import Path
from typing import get_args

from knowsteer_client.calls import Options
from knowsteer_client.cli import arguments
from knowsteer_client.client import Client
from knowsteer_client.replies import Json, ServerError
from knowsteer_client.terminal import printable, shown, write
from knowsteer_common import tables
from knowsteer_common.errors import KnowsteerError
from knowsteer_common.spec import Action

_ACTIONS = get_args(Action)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    parser.set_defaults(run=_ask)
    add("question", nargs="?")
    arguments.add_steer(parser)
    add(
        "--guard",
        nargs="?",
        const="abstain",
        metavar="ACTION",
        help=f"{', '.join(_ACTIONS)} (alone: abstain)",
    )
    add(
        "--max-risk", type=arguments.chance, metavar="X", help="of --guard (default: the profile's)"
    )
    add(
        "--guard-on",
        choices=("prompt", "answer"),
        help="judge the prompt, or each sentence of the answer (default: the answer)",
    )
    add(
        "--document",
        type=Path,
        action="append",
        default=[],
        metavar="FILE",
        help="a text that the answer must rest on; repeatable",
    )
    add("--entity", action="append", metavar="NAME", help="repeatable (default: find the names)")
    add("--score", default="unknown", help="the one that shades tokens (default: %(default)s)")
    add("--system", metavar="TEXT", help="a system prompt")
    add("--max-tokens", type=arguments.positive, default=128, metavar="N", help="default: 128")
    add("--json", action="store_true", help="print the whole reply as JSON")
    arguments.add_server(parser)


def _ask(args: argparse.Namespace) -> None:
    if args.question is None and args.guard not in (None, *_ACTIONS):
        args.question, args.guard = args.guard, "abstain"  # As in `ask --guard "Who…?"`.
    if not (args.question or "").strip():
        raise KnowsteerError('Give a question, as in: knowsteer ask "Who directed Jaws?"')
    for flag, value in (("--max-risk", args.max_risk), ("--guard-on", args.guard_on)):
        if value is not None and not args.guard:
            raise KnowsteerError(f"{flag} needs --guard.")
    system = [{"role": "system", "content": args.system}] if args.system else []
    messages = [*system, {"role": "user", "content": args.question}]
    documents = [*map(_document, args.document)]
    try:
        with Client(args.url, model=args.model, api_key=args.api_key) as client:
            options = _options(args, client.profile())
            if documents:
                options["documents"] = documents
            if args.json:
                return write(client.chat(messages, **options).model_dump_json() + "\n", sys.stdout)
            coloured = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
            chunks, names = client.stream(messages, **options), [*map(str, args.document)]
            for piece in shown(chunks, args.score if coloured else None, names):
                write(piece, sys.stdout)
    except ServerError as error:
        hint = " Is `knowsteer serve` running?" if error.status is None else ""
        raise KnowsteerError(printable(str(error)) + hint) from None


def _document(path: Path) -> str:
    with tables.opened(path) as file:
        if not (text := file.read().strip().replace("\r\n", "\n")):
            raise KnowsteerError(f"{path} is empty.")
    return text


def _options(args: argparse.Namespace, profile: Json) -> Options:
    """It asks for all that this server's profile can tell."""
    usual = [name for name in ("known", "unknown", "epistemic") if name in profile["readouts"]]
    options = Options(
        entities=args.entity or ("auto" if profile.get("finder") else []),
        steering=args.steer,
        scores=usual if args.score in (*usual, "unknown") else [*usual, args.score],
        max_tokens=args.max_tokens,
        temperature=0,
    )
    if profile.get("claims"):
        options["claims"] = True
    if args.guard:
        guard = {"action": args.guard, "on": args.guard_on, "max_risk": args.max_risk}
        options["guard"] = {key: value for key, value in guard.items() if value is not None}
    return options

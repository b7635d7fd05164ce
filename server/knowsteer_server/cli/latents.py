"""`knowsteer latents`."""

import argparse
import json
import sys
from collections.abc import Iterator, Sequence

from knowsteer_client import Client, ServerError
from knowsteer_client.cli import arguments
from knowsteer_client.research import Latent
from knowsteer_client.terminal import printable, write
from knowsteer_common.errors import KnowsteerError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, either = parser.add_argument, parser.add_mutually_exclusive_group(required=True)
    either.add_argument("text", nargs="?", metavar="TEXT", help="a word, or a few sentences")
    either.add_argument("--latent", metavar="SAE/INDEX", help="look this one up")
    add("--limit", type=arguments.positive, default=10, metavar="N", help="default: %(default)s")
    add("--sae", metavar="NAME", help="search this one (default: all that are loaded)")
    add("--json", action="store_true", help="print the latents as JSON")
    arguments.add_server(parser)


def run(args: argparse.Namespace) -> None:
    try:
        with Client(args.url, model=args.model, api_key=args.api_key) as client:
            found = client.latents(args.text, latent=args.latent, limit=args.limit, sae=args.sae)
    except ServerError as error:
        hint = " Is `knowsteer serve` running?" if error.status is None else ""
        raise KnowsteerError(printable(str(error)) + hint) from None
    lines = [json.dumps([each.model_dump() for each in found])] if args.json else _table(found)
    for line in lines:
        write(printable(line) + "\n", sys.stdout)


def _table(found: Sequence[Latent]) -> Iterator[str]:
    if not found:
        yield "No latent was found. Try more words, or load a whole SAE with `serve --sae`."
        return
    yield f"{'latent':<28}{'dose':>8}{'activation':>12}  {'fires on':<16}  label"
    for each in found:
        name, word, label = f"{each.sae}/{each.latent}", each.word or "-", each.label or "-"
        dose, activation = (f"{x:.4g}" if x else "-" for x in (each.dose, each.activation))
        yield f"{name:<28}{dose:>8}{activation:>12}  {word:<16}  {' '.join(label.split())}"
        yield from (f"    {' '.join(example.split())}" for example in each.examples)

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
    add = parser.add_argument
    add("text", metavar="TEXT", help="a word, or a few sentences on what to look for")
    add("--limit", type=arguments.positive, default=10, metavar="N", help="default: %(default)s")
    add("--sae", metavar="NAME", help="search this one (default: all that are loaded)")
    add("--json", action="store_true", help="print the latents as JSON")
    arguments.add_server(parser)


def run(args: argparse.Namespace) -> None:
    try:
        with Client(args.url, model=args.model, api_key=args.api_key) as client:
            found = client.latents(args.text, limit=args.limit, sae=args.sae)
    except ServerError as error:
        hint = " Is `knowsteer serve` running?" if error.status is None else ""
        raise KnowsteerError(printable(str(error)) + hint) from None
    lines = [json.dumps([each.model_dump() for each in found])] if args.json else _table(found)
    for line in lines:
        write(printable(line) + "\n", sys.stdout)


def _table(found: Sequence[Latent]) -> Iterator[str]:
    if not found:
        yield "No loaded latent fires on this text. Load a whole SAE with `knowsteer serve --sae`."
        return
    yield f"{'latent':<20}{'dose':>8}{'activation':>12}  label"
    for each in found:
        name, dose = f"{each.sae}/{each.latent}", f"{each.dose:.4g}" if each.dose else "-"
        yield f"{name:<20}{dose:>8}{each.activation:>12.4g}  {' '.join(each.label.split())}"
        yield from (f"    {' '.join(example.split())}" for example in each.examples)

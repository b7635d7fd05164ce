"""`knowsteer orthogonalize`."""

import argparse
from pathlib import Path

from knowsteer_server.cli.arguments import DIRECTION, DIRECTION_HELP, DTYPES, add_sources, saes_of


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--direction",
        metavar=DIRECTION,
        action="append",
        required=True,
        help=f"{DIRECTION_HELP}; repeatable",
    )
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="a new folder")
    parser.add_argument(
        "--dtype",
        choices=DTYPES[1:],
        default="float32",
        help="default: %(default)s, which is exact",
    )
    add_sources(parser)


def run(args: argparse.Namespace) -> None:
    from knowsteer.models.checkpoint import write_orthogonalized

    write_orthogonalized(
        args.model,
        args.direction,
        args.out,
        profile=args.profile,
        saes=saes_of(args),
        folder=args.directions,
        dtype=args.dtype,
        as_published=args.as_published,
    )
    print(args.out)

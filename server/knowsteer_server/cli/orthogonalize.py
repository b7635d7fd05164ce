"""`knowsteer orthogonalize`."""

import argparse
from pathlib import Path

from knowsteer_server.cli.flags import add_flags, config_of
from knowsteer_server.config import SourceConfig


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--direction",
        metavar="DIRECTION[@FIRST-LAST]",
        action="append",
        required=True,
        help="a direction or SAE/INDEX, optionally with a range of layers; repeatable",
    )
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="a new folder")
    parser.add_argument(
        "--dtype",
        choices=("float32", "bfloat16", "float16"),
        default="float32",
        help="default: %(default)s, which is exact",
    )
    add_flags(parser, SourceConfig)


def run(args: argparse.Namespace) -> None:
    from knowsteer.models.checkpoint import write_orthogonalized

    sources = config_of(SourceConfig, args)
    write_orthogonalized(
        args.model,
        args.direction,
        args.out,
        profile=sources.profile,
        saes=dict(sources.sae),
        folder=sources.directions,
        dtype=args.dtype,
        as_published=sources.as_published,
    )
    print(args.out)

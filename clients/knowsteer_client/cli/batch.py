"""The flags of `knowsteer batch`."""

import argparse
from pathlib import Path

from knowsteer_client.cli import arguments, evaluate


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    parser.set_defaults(run=evaluate.run, evaluation="batch", min=[], max=[])
    add(
        "questions",
        type=Path,
        nargs="+",
        metavar="FILE",
        help="JSON Lines, JSON, CSV or TSV, with a prompt or question column",
    )
    add("--out", type=Path, required=True, metavar="DIR", help="write the tables here, or resume")
    arguments.add_steer(parser)
    add("--steering", metavar="JSON|FILE", help="an item, a list of them, or any request fields")
    add(
        "--scores",
        nargs="*",
        action="extend",
        metavar="NAME",
        help="readouts or SAE/INDEX, as columns of tokens.csv (default: the server's usual ones)",
    )
    add("--prompt-scores", action="store_true", help="give the prompts' tokens rows too")
    add("--claims", action="store_true", help="also write claims.csv and sentences.csv")
    add("--limit", type=arguments.positive, metavar="N", help="use the first N rows of each file")
    evaluate.add_sending(parser, max_tokens=128)

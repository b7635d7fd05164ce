"""Command-line flags and value types that several commands share."""

import math
import os
from argparse import ArgumentParser, ArgumentTypeError

DTYPES = ("auto", "float32", "bfloat16", "float16")


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise ArgumentTypeError(f"must be a whole number above 0; got {text!r}")
    return int(text)


def whole(text: str) -> int:
    if not text.isdecimal():
        raise ArgumentTypeError(f"must be a whole number; got {text!r}")
    return int(text)


def above_zero(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise ArgumentTypeError(f"must be a number above 0; got {text!r}")
    return float(text)


def share(text: str) -> float:
    if not 0 < (value := _number(text)) < 1:
        raise ArgumentTypeError(f"must lie between 0 and 1, as in 0.05 or 5%; got {text!r}")
    return value


def named_number(text: str) -> tuple[str, float]:
    name, _, value = text.rpartition("=")
    if not name or not math.isfinite(number := _number(value)):
        raise ArgumentTypeError(f"write NAME=NUMBER; got {text!r}")
    return name, number


def _number(text: str) -> float:
    return float(text[:-1]) / 100 if text.endswith("%") else float(text)


def add_key(parser: ArgumentParser, purpose: str) -> None:
    parser.add_argument(
        "--api-key",
        metavar="KEY",
        default=os.environ.get("KNOWSTEER_API_KEY"),
        help=f"{purpose} (default: $KNOWSTEER_API_KEY)",
    )


def named_sae(text: str) -> tuple[str, str]:
    name, _, source = text.partition("=")
    if not name or not source:
        raise ArgumentTypeError(f"write NAME=RELEASE:ID or NAME=PATH[@LAYER]; got {text!r}")
    return name, source

"""Command-line flags and value types that several commands share."""

import math
import os
import re
from argparse import ArgumentParser, ArgumentTypeError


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


def chance(text: str) -> float:
    if not 0 <= (value := _number(text)) <= 1:
        raise ArgumentTypeError(f"must be from 0 to 1; got {text!r}")
    return value


def named_number(text: str) -> tuple[str, float]:
    name, _, value = text.rpartition("=")
    if not name or not math.isfinite(number := _number(value)):
        raise ArgumentTypeError(f"write NAME=NUMBER; got {text!r}")
    return name, number


def pattern(text: str) -> str:
    try:
        return re.compile(text).pattern
    except (re.error, OverflowError) as error:
        raise ArgumentTypeError(f"is not a regular expression: {error}") from None


def _number(text: str) -> float:
    return float(text[:-1]) / 100 if text.endswith("%") else float(text)


def add_server(parser: ArgumentParser) -> None:
    parser.add_argument("--url", default="http://127.0.0.1:8000", help="default: %(default)s")
    parser.add_argument("--model", help="default: the first that the server lists")
    parser.add_argument(
        "--api-key",
        metavar="KEY",
        default=os.environ.get("KNOWSTEER_API_KEY"),
        help="the server's key (default: $KNOWSTEER_API_KEY)",
    )


def _steering(text: str) -> dict[str, object]:
    name, strength = named_number(text if "=" in text else f"{text}=1")
    return {"direction": name, "strength": strength}


def add_steer(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--steer",
        type=_steering,
        action="append",
        default=[],
        metavar="DIRECTION[=STRENGTH]",
        help="as in unknown=1; repeatable",
    )


def _column(text: str) -> tuple[str, str]:
    field, equals, name = text.partition("=")
    if not equals:
        raise ArgumentTypeError(f"write FIELD=NAME, as in question=query; got {text!r}")
    return field.strip().lower(), name


def add_columns(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--column",
        type=_column,
        action="append",
        default=[],
        metavar="FIELD=NAME",
        help="the column of the question files that holds a field; repeatable",
    )

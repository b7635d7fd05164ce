"""Command-line value types that several commands share."""

from argparse import ArgumentTypeError

DTYPES = ("auto", "float32", "bfloat16", "float16")


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise ArgumentTypeError(f"must be a whole number above 0; got {text!r}")
    return int(text)


def named_sae(text: str) -> tuple[str, str]:
    name, _, source = text.partition("=")
    if not name or not source:
        raise ArgumentTypeError(f"write NAME=RELEASE:ID or NAME=PATH[@LAYER]; got {text!r}")
    return name, source

"""The flags of `knowsteer calibrate`."""

import argparse
import sys
from dataclasses import fields, replace
from pathlib import Path

from knowsteer.calibrate.config import FULL, QUICK, STAGES, CalibrationConfig
from knowsteer_client.cli.arguments import add_columns, positive

_SIZES = {
    "entities": ("--max-entities", "shared evenly among the files"),
    "questions": ("--max-questions", "likewise"),
    "documents": ("--max-documents", "likewise"),
    "sae_tokens": ("--sae-tokens", "to train an SAE on"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--out", type=Path, required=True, metavar="DIR", help="for the profile and its report"
    )
    parser.add_argument(
        "--quick", action="store_true", help="less data, no SAE training, and no papers' tables"
    )
    for flag, text in (
        ("--entities", "JSON Lines or CSV of type, name and attributes (default: Wikidata)"),
        ("--questions", "JSON Lines or CSV of question and answers (without --entities: PopQA)"),
        ("--text", "plain text, or JSON Lines or CSV with a column text (default: Wikipedia)"),
        ("--transfer", "text of other kinds, a file for each, to test the epistemic probes on"),
    ):
        parser.add_argument(flag, type=Path, nargs="+", default=[], metavar="FILE", help=text)
    add_columns(parser)
    add_contact(parser)
    parser.add_argument(
        "--reference",
        metavar="MODEL",
        help="a larger model with the same tokenizer; needed for the epistemic score",
    )
    parser.add_argument("--base", metavar="MODEL", help="find the latents on this base model")
    parser.add_argument(
        "--sae",
        dest="saes",
        action="append",
        default=[],
        metavar="SOURCE",
        help="search this SAE: RELEASE:ID or PATH[@LAYER]; repeatable "
        "(default: published ones, else train one)",
    )
    parser.add_argument(
        "--from", dest="start", metavar="PROFILE", help="add to this folder or bundled profile"
    )
    parser.add_argument(
        "--stages", nargs="+", default=[], metavar="STAGE", help=f"only these: {', '.join(STAGES)}"
    )
    for size, (flag, text) in _SIZES.items():
        text += f" (default: {getattr(FULL, size)}; {getattr(QUICK, size)} with --quick)"
        parser.add_argument(flag, dest=f"n_{size}", type=positive, metavar="N", help=text)


def add_contact(parser: argparse.ArgumentParser) -> None:
    text = "your email address or a URL, which Wikimedia asks of programs that download from it"
    parser.add_argument("--contact", default="", help=text)


def run(args: argparse.Namespace) -> None:
    from knowsteer.calibrate.pipeline import calibrate
    from knowsteer.calibrate.report.page import headlines

    sizes = {size: n for size in _SIZES if (n := getattr(args, f"n_{size}"))}
    args.effort = replace(QUICK if args.quick else FULL, **sizes)
    args.columns, args.stages = dict(args.column), " ".join(args.stages).replace(",", " ").split()
    given = {field.name: getattr(args, field.name) for field in fields(CalibrationConfig)}
    profile = calibrate(CalibrationConfig(**given))
    print(profile.manifest.model_dump_json(indent=1, include={"directions", "figures"}))
    for name, value, n, baseline, its_value in headlines(profile.manifest).rows:
        print(f"{name}: {value}, n = {n}; {baseline}: {its_value}", file=sys.stderr)
    print(f"The report is {args.out / 'report.html'}", file=sys.stderr)

"""The flags of `knowsteer calibrate`."""

import argparse
import sys
from pathlib import Path

from knowsteer.calibrate.config import FULL, QUICK, STAGES
from knowsteer_client.cli.arguments import positive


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
        ("--text", 'plain text, or JSON Lines of {"text"} (default: Wikipedia)'),
        ("--transfer", "text of other kinds, a file for each, to test the epistemic probes on"),
    ):
        parser.add_argument(flag, type=Path, nargs="+", default=[], metavar="FILE", help=text)
    parser.add_argument(
        "--reference",
        metavar="MODEL",
        help="a larger model with the same tokenizer; needed for the epistemic score",
    )
    parser.add_argument("--base", metavar="MODEL", help="find the latents on this base model")
    parser.add_argument(
        "--sae",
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
    for flag, size, text in (
        ("--max-entities", "entities", "shared evenly among the files"),
        ("--max-questions", "questions", "likewise"),
        ("--max-documents", "documents", "likewise"),
        ("--sae-tokens", "sae_tokens", "to train an SAE on"),
    ):
        text += f" (default: {getattr(FULL, size)}; {getattr(QUICK, size)} with --quick)"
        parser.add_argument(flag, type=positive, metavar="N", help=text)


def run(args: argparse.Namespace) -> None:
    from knowsteer.calibrate.pipeline import calibrate
    from knowsteer.calibrate.report.page import headlines

    profile = calibrate(
        args.model,
        args.out,
        entity_files=args.entities,
        question_files=args.questions,
        text_files=args.text,
        transfer_files=args.transfer,
        reference=args.reference,
        base=args.base,
        saes=args.sae,
        start=args.start,
        stages=" ".join(args.stages).replace(",", " ").split(),
        quick=args.quick,
        max_entities=args.max_entities,
        max_questions=args.max_questions,
        max_documents=args.max_documents,
        sae_tokens=args.sae_tokens,
    )
    print(profile.manifest.model_dump_json(indent=1, include={"directions", "figures"}))
    for name, value, n, baseline, its_value in headlines(profile.manifest).rows:
        print(f"{name}: {value}, n = {n}; {baseline}: {its_value}", file=sys.stderr)
    print(f"The report is {args.out / 'report.html'}", file=sys.stderr)

"""The flags of `knowsteer calibrate`."""

import argparse
import json
import os
import shlex
import sys
from contextlib import suppress
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from knowsteer.calibrate.config import (
    BATCH_SIZE,
    FULL,
    QUICK,
    REASONING_TOKENS,
    STAGES,
    CalibrationConfig,
)
from knowsteer_client.cli.arguments import add_columns, positive

_SIZES = {
    "entities": ("--max-entities", "shared evenly among the files"),
    "questions": ("--max-questions", "likewise"),
    "documents": ("--max-documents", "likewise"),
    "extra_documents": ("--extra-documents", "further ones, which only train epistemic"),
    "exam": ("--exam-size", "entities in the exam of the guard and claims stages"),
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
        ("--passages", "question, context and any answers (without --entities: SQuAD 2.0)"),
        ("--requests", "prompts that ask for no fact, beside the built-in ones"),
        ("--open-prompts", "prompts that ask for facts and have no accepted answers"),
        ("--unseen", "questions that nothing is fitted on, to test answer_risk on a new source"),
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
    _add_runtime(parser)


def _add_runtime(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(default_model=parser.get_default("model"))
    group = parser.add_argument_group("how the model is run")
    group.add_argument(
        "--url", help="calibrate, with no MODEL, through a server that has --enable-research-api"
    )
    group.add_argument(
        "--api-key",
        metavar="KEY",
        default=os.environ.get("KNOWSTEER_API_KEY"),
        help="that server's key (default: $KNOWSTEER_API_KEY)",
    )
    group.add_argument(
        "--tokenizer", metavar="MODEL", help="that server's tokenizer (default: its model's)"
    )
    group.add_argument(
        "--dtype",
        choices=["auto", "float32", "bfloat16", "float16"],
        default="auto",
        help="of models in this process (default: float32 on a CPU, else the checkpoint's)",
    )
    group.add_argument(
        "--batch-size",
        type=positive,
        default=BATCH_SIZE,
        metavar="N",
        help="short prompts that run at once (default: %(default)s)",
    )
    group.add_argument(
        "--chat-template-kwargs",
        type=_json_object,
        metavar="JSON",
        help="the template's variables, such as '{\"enable_thinking\": true}' "
        "(default: thinking is off, if it can be)",
    )
    group.add_argument(
        "--max-reasoning-tokens",
        type=positive,
        default=REASONING_TOKENS,
        metavar="N",
        help="after so many, a thinking model is made to answer (default: %(default)s)",
    )


def _json_object(text: str) -> dict[str, Any]:
    with suppress(ValueError):
        if isinstance(value := json.loads(text), dict):
            return value
    raise argparse.ArgumentTypeError(f"must be a JSON object; got {text[:80]!r}")


def add_contact(parser: argparse.ArgumentParser) -> None:
    text = "your email address or a URL, which Wikimedia asks of programs that download from it"
    parser.add_argument("--contact", default="", help=text)


def run(args: argparse.Namespace) -> None:
    from knowsteer.calibrate.pipeline import calibrate
    from knowsteer.calibrate.report.page import headlines

    sizes = {size: n for size in _SIZES if (n := getattr(args, f"n_{size}"))}
    args.effort = replace(QUICK if args.quick else FULL, **sizes)
    args.columns, args.stages = dict(args.column), " ".join(args.stages).replace(",", " ").split()
    if args.url is not None and args.model == args.default_model:
        args.model = None
    given = {field.name: getattr(args, field.name) for field in fields(CalibrationConfig)}
    profile = calibrate(CalibrationConfig(**given))
    print(profile.manifest.model_dump_json(indent=1, include={"directions", "figures"}))
    for name, value, n, baseline, its_value in headlines(profile.manifest).rows:
        print(f"{name}: {value}, n = {n}; {baseline}: {its_value}", file=sys.stderr)
    serve = ["knowsteer", "serve", profile.manifest.model, "--profile", str(args.out)]
    if mode := profile.manifest.provenance["chat_template_kwargs"]:
        serve += ["--default-chat-template-kwargs", json.dumps(mode)]
    print(f"To serve it: {shlex.join(serve)}", file=sys.stderr)
    print(f"The report is {args.out / 'report.html'}", file=sys.stderr)

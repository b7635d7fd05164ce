"""The flags of `knowsteer eval`."""

import argparse
import os
from pathlib import Path

from knowsteer_client.cli.arguments import (
    above_zero,
    add_columns,
    add_server,
    named_number,
    positive,
    share,
    whole,
)
from knowsteer_common.refusal import REPLY_TOKENS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    commands = parser.add_subparsers(required=True, metavar="EVALUATION", dest="evaluation")
    refusal = commands.add_parser("refusal", help="refusal rates, plain and steered")
    detect = commands.add_parser("detect", help="how well each score foretells a wrong answer")
    load = commands.add_parser("load", help="throughput, latency and errors")
    report = commands.add_parser("report", help="sum up a stored run again, with no server")
    report.add_argument("folder", type=Path, metavar="DIR")
    report.set_defaults(run=_report)
    for each in (refusal, detect, load):
        _add_common(each, needs_questions=each is detect)
    _add_refusal(refusal)
    _add_load(load)
    detect.add_argument(
        "--situations",
        action="store_true",
        help="also try the guard on ordinary requests, and on each question as a follow-up and "
        "after documents with and without its answer",
    )
    for each in (refusal, detect):
        _add_judge(each)
    for each in (detect, report):
        each.add_argument(
            "--false-alarms",
            type=share,
            default=0.1,
            metavar="SHARE",
            help="the share of right answers that max_risk may flag (default: %(default)s)",
        )
    for each in (refusal, detect, load, report):
        for flag, word in (("--min", "below"), ("--max", "above")):
            each.add_argument(
                flag,
                type=named_number,
                action="append",
                default=[],
                metavar="ROW.COLUMN=VALUE",
                help=f"exit with 3 if this figure of summary.csv is {word} VALUE; repeatable",
            )


def _add_common(parser: argparse.ArgumentParser, *, needs_questions: bool) -> None:
    add = parser.add_argument
    parser.set_defaults(run=_evaluate)
    add_server(parser)
    add(
        "--questions",
        type=Path,
        nargs="+",
        action="extend",
        required=needs_questions,
        metavar="FILE",
        help="JSON Lines, JSON, CSV or TSV"
        + ("" if needs_questions else " (default: 60 built in)"),
    )
    add_columns(parser)
    add("--limit", type=positive, metavar="N", help="use the first N rows of each file")
    add("--out", type=Path, metavar="DIR", help="store the run here, or resume the one there")
    add("--system", metavar="TEXT", help="a system prompt")
    add("--few-shot", type=Path, metavar="FILE", help="questions with answers, or JSON messages")
    for flag, kind, default, text in (
        ("--max-tokens", positive, REPLY_TOKENS, "of each answer"),
        ("--retries", whole, 6, "after a 429, a 5xx or a lost connection"),
        ("--timeout", above_zero, 600, "seconds of silence that fail a request"),
    ):
        add(flag, type=kind, default=default, metavar="N", help=f"{text} (default: %(default)s)")
    add("--concurrency", type=positive, metavar="N", help="requests in flight (default: 32)")


def _add_refusal(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--condition",
        action="append",
        default=[],
        metavar="NAME[=JSON|FILE]",
        help="run plain and this one: a standard condition, or your own steering; repeatable",
    )
    parser.add_argument(
        "--sweep",
        nargs="?",
        const="unknown",
        action="append",
        default=[],
        metavar="DIRECTION",
        help="run plain and a dose curve of a direction or SAE/INDEX (default: unknown)",
    )
    doses = parser.add_mutually_exclusive_group()
    doses.add_argument("--strengths", type=float, nargs="+", metavar="X", help="of the sweep")
    doses.add_argument("--alphas", type=float, nargs="+", metavar="X", help="or in residual units")


def _add_judge(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--judge-url", metavar="URL", help="let a model there class the answers")
    parser.add_argument("--judge-model", metavar="MODEL", help="default: the first listed there")
    parser.add_argument(
        "--judge-api-key",
        metavar="KEY",
        default=os.environ.get("KNOWSTEER_JUDGE_API_KEY"),
        help="default: $KNOWSTEER_JUDGE_API_KEY",
    )


def _add_load(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--requests", type=positive, metavar="N", help="default: one for each question")
    add(
        "--rate",
        type=above_zero,
        help="Poisson arrivals a second; --concurrency then only caps them (default: 200)",
    )
    add(
        "--mix",
        type=named_number,
        nargs="+",
        metavar="KIND=WEIGHT",
        help="of plain, steered and scored (default: equal)",
    )
    add("--steering", metavar="JSON|FILE", help="of the steered requests (default: unknown)")
    add("--check", type=whole, default=12, metavar="N", help="solo reruns (default: %(default)s)")
    add("--seed", type=whole, default=0, metavar="N", help="of the mix and the arrivals")


def _evaluate(args: argparse.Namespace) -> None:
    from knowsteer_client.evaluation.command import evaluate

    evaluate(args)


def _report(args: argparse.Namespace) -> None:
    from knowsteer_client.evaluation.command import report

    report(args)

"""The flags of `knowsteer eval`."""

import argparse
import os
from pathlib import Path
from typing import get_args

from knowsteer_client.cli.arguments import (
    above_zero,
    add_columns,
    add_server,
    named_number,
    pattern,
    positive,
    share,
    whole,
)
from knowsteer_common.refusal import REPLY_TOKENS
from knowsteer_common.spec import Position


def add_arguments(parser: argparse.ArgumentParser) -> None:
    commands = parser.add_subparsers(required=True, metavar="EVALUATION", dest="evaluation")
    sweep = commands.add_parser("sweep", help="any behaviour against the damage, as steering grows")
    refusal = commands.add_parser("refusal", help="refusal rates, plain and steered")
    detect = commands.add_parser("detect", help="how well each score tells a wrong answer")
    load = commands.add_parser("load", help="throughput, latency and errors")
    report = commands.add_parser("report", help="sum up a stored run again, with no server")
    report.add_argument("folder", type=Path, metavar="DIR")
    report.set_defaults(run=_report)
    _add_sweep(sweep)
    _add_refusal(refusal)
    _add_detect(detect)
    _add_load(load)
    for each in (sweep, refusal, detect):
        _add_judge(each)
    for each in (sweep, refusal, report):
        each.add_argument(
            "--max-perplexity",
            type=above_zero,
            metavar="X",
            help="of fluent text (default: as the stored run has it, or 5 times the plain model's)",
        )
    for each in (detect, report):
        each.add_argument(
            "--false-alarms",
            type=share,
            metavar="SHARE",
            help="the share of right answers that a guard may stop; in a log with no labels, of "
            "all replies (default: as the stored run has it, or 0.1)",
        )
    for each in (sweep, refusal, detect, load, report):
        for flag, word in (("--min", "below"), ("--max", "above")):
            each.add_argument(
                flag,
                type=named_number,
                action="append",
                default=[],
                metavar="ROW.COLUMN=VALUE",
                help=f"exit with 3 if this figure of summary.csv is {word} VALUE; repeatable",
            )


def _add_common(
    parser: argparse.ArgumentParser, *, logs: bool = False, max_tokens: int = REPLY_TOKENS
) -> None:
    add = parser.add_argument
    parser.set_defaults(run=run)
    files = {"--questions": "JSON Lines, JSON, CSV or TSV"}
    if logs:
        files["--log"] = "score the replies in these files, and generate none"
        files["--verdict-log"] = "take the risks from a server's verdict log, and ask no server"
    else:
        files["--questions"] += " (default: a built-in set)"
    sources = parser.add_mutually_exclusive_group(required=logs)
    for flag, text in files.items():
        sources.add_argument(flag, type=Path, nargs="+", action="extend", metavar="FILE", help=text)
    add("--limit", type=positive, metavar="N", help="use N rows of each file, balanced by label")
    add("--out", type=Path, metavar="DIR", help="store the run here, or resume the one there")
    add_sending(parser, max_tokens=max_tokens)


def add_sending(parser: argparse.ArgumentParser, *, max_tokens: int) -> None:
    add = parser.add_argument
    add_server(parser)
    add_columns(parser)
    add("--system", metavar="TEXT", help="a system prompt")
    add("--few-shot", type=Path, metavar="FILE", help="questions with answers, or JSON messages")
    for flag, kind, default, text in (
        ("--max-tokens", positive, max_tokens, "of each answer"),
        ("--retries", whole, 6, "after a 429, a 5xx or a lost connection"),
        ("--timeout", above_zero, 600, "seconds of silence that fail a request"),
    ):
        add(flag, type=kind, default=default, metavar="N", help=f"{text} (default: %(default)s)")
    add("--concurrency", type=positive, metavar="N", help="requests in flight (default: 32)")


def _add_detect(parser: argparse.ArgumentParser) -> None:
    _add_common(parser, logs=True)
    parser.set_defaults(run=_detect)
    parser.add_argument(
        "--labels",
        type=Path,
        nargs="+",
        action="extend",
        metavar="FILE",
        help="for --verdict-log: rows with an `id`, and a `label` of correct or wrong",
    )
    parser.add_argument(
        "--situations",
        action="store_true",
        help="also try the guards on ordinary requests, and on each question as a follow-up and "
        "after documents with and without its answer",
    )
    parser.add_argument(
        "--context-in-message",
        action="store_true",
        help="put each context before its question, and do not send it as `documents`",
    )
    parser.add_argument(
        "--samples",
        type=positive,
        nargs="?",
        const=5,
        metavar="N",
        help="add a baseline: how well N further samples agree with each answer (alone: 5)",
    )


def _add_sweep(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("sweep", nargs="*", metavar="DIRECTION", help="a direction, or SAE/INDEX")
    add = parser.add_mutually_exclusive_group(required=True).add_argument
    add("--score", metavar="NAME", help="measure a readout or SAE/INDEX, read without steering")
    add("--pattern", type=pattern, metavar="REGEX", help="measure the share of replies that match")
    add("--judge-question", metavar="TEXT", help="measure the share that --judge-url says yes to")
    _add_common(parser, max_tokens=64)  # In a shorter reply, a loop has no room to show.
    _add_conditions(parser)


def _add_refusal(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--paper",
        action="store_true",
        help="draw the main figure of Ferrando et al., on 100 built-in unknown entities",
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
    _add_common(parser)
    _add_conditions(parser)


def _add_conditions(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--condition",
        action="append",
        default=[],
        metavar="NAME[=JSON|FILE]",
        help="run plain and this one: a standard condition, or your own steering; repeatable",
    )
    parser.add_argument(
        "--at", choices=get_args(Position), help="the tokens that a sweep steers (default: its own)"
    )
    doses = parser.add_mutually_exclusive_group()
    doses.add_argument("--strengths", type=float, nargs="+", metavar="X", help="of the sweep")
    doses.add_argument("--alphas", type=float, nargs="+", metavar="X", help="or in residual units")
    parser.add_argument(
        "--layers",
        type=whole,
        nargs="+",
        metavar="L",
        help="sweep each of these layers, and draw the grid (default: the home layer)",
    )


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
    _add_common(parser)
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


def run(args: argparse.Namespace) -> None:
    from knowsteer_client.evaluation.command import evaluate

    evaluate(args)


def _detect(args: argparse.Namespace) -> None:
    from knowsteer_client.evaluation import verdicts

    (verdicts.evaluate if args.verdict_log or args.labels else run)(args)


def _report(args: argparse.Namespace) -> None:
    from knowsteer_client.evaluation.command import report

    report(args)

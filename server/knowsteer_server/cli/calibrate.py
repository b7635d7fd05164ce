"""`knowsteer calibrate`: its flags, and what it prints."""

import argparse
import shlex
import sys

from knowsteer.calibrate.config import CalibrationConfig
from knowsteer_server.cli.flags import add_flags, config_of


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_flags(parser, CalibrationConfig)
    parser.set_defaults(default_model=parser.get_default("model"))


def run(args: argparse.Namespace) -> None:
    from knowsteer.calibrate.pipeline import calibrate
    from knowsteer.calibrate.report.page import headlines

    model = None if args.url is not None and args.model == args.default_model else args.model
    manifest = calibrate(model, config_of(CalibrationConfig, args)).manifest
    print(manifest.model_dump_json(indent=1, include={"directions", "figures"}))
    for name, value, n, baseline, its_value in headlines(manifest).rows:
        print(f"{name}: {value}, n = {n}; {baseline}: {its_value}", file=sys.stderr)
    serve = ["knowsteer", "serve", manifest.model, "--profile", str(args.out)]
    print(f"To serve it: {shlex.join(serve)}", file=sys.stderr)
    print(f"The report is {args.out / 'report.html'}", file=sys.stderr)

"""The flags of `knowsteer study`."""

import argparse
import importlib
import json
import sys
from pathlib import Path

from knowsteer.calibrate.config import CONTACT, FULL, CalibrationConfig
from knowsteer_client.cli.arguments import above_zero, positive
from knowsteer_common.errors import KnowsteerError
from knowsteer_server.cli.flags import config_of

# What each one shows, and the flags that it takes.
_STUDIES = {
    "patching": ("where a known name's facts are carried", "entities count"),
    "attention": ("attention to a name, and how steering changes it", "entities count alpha"),
    "self-knowledge": ("Yes minus No under steering", "entities count alpha"),
    "entropy-gap": ("where a larger model is surer", "reference prompt"),
    "iclt": ("a prompt's candidates before and after their hints", "prompt"),
    "synthetic": ("a toy model that copies hints for epistemic questions alone", "steps"),
    "keen-ranks": ("the ranks of the tokens that KEEN reads", "entities"),
}
_FLAGS = {
    "count": (positive, "N", "the most prompts or pairs of each type and label"),
    "alpha": (above_zero, "X", "the steering's length (default: each direction's dose)"),
    "reference": (str, "MODEL", "the larger model (default: the profile's)"),
    "prompt": (str, "TEXT", "the text to read (default: a built-in one)"),
    "steps": (positive, "N", "how long to train"),
}


def add_studies(parser: argparse.ArgumentParser) -> list[argparse.ArgumentParser]:
    """Returns the parsers of those that run on a MODEL."""
    studies, on_models = parser.add_subparsers(required=True, metavar="NAME"), []
    for name, (purpose, flags) in _STUDIES.items():
        study = studies.add_parser(name, help=purpose, description=purpose)
        study.set_defaults(
            run=_run, study=name, entities=[], max_entities=FULL.max_entities, contact=""
        )
        add = study.add_argument
        add("--out", type=Path, default=Path("studies"), metavar="DIR", help="default: %(default)s")
        for flag, (kind, metavar, text) in _FLAGS.items():
            if flag in flags.split():
                add(f"--{flag}", type=kind, metavar=metavar, help=text)  # type: ignore[arg-type]
        if "entities" in flags:
            text = "label these (default: the labels in the profile's folder, else as calibrate)"
            add("--entities", type=Path, nargs="+", metavar="FILE", help=text)
            add("--max-entities", type=positive, metavar="N", help="default: %(default)s")
            add("--contact", help=CONTACT)
        if name != "synthetic":
            add("--profile", metavar="NAME_OR_DIR", help="default: the one bundled for the model")
            on_models.append(study)
    return on_models


def _run(args: argparse.Namespace) -> None:
    from knowsteer.studies.lab import Lab
    from knowsteer_common.drawing import svg

    try:
        args.out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise KnowsteerError(f"Cannot write to {args.out}: {error.strerror}.") from None
    study = importlib.import_module(f"knowsteer.studies.{args.study.replace('-', '_')}")
    options = {flag: value for flag in _FLAGS if (value := getattr(args, flag, None)) is not None}
    about = {"study": args.study, "options": options}
    if args.study == "synthetic":
        figures, charts = study.run(**options)
    else:
        lab = Lab(args.model, args.profile, config_of(CalibrationConfig, args))
        about |= {"model": args.model, "revision": lab.model.revision}
        figures, charts = study.run(lab, **options)
    contents = about | {"figures": figures, "charts": [chart.model_dump() for chart in charts]}
    data, picture = (args.out / f"{args.study}.{suffix}" for suffix in ("json", "svg"))
    data.write_text(json.dumps(contents, ensure_ascii=False) + "\n", "utf-8")
    picture.write_text(svg(*charts, titled=True), "utf-8")
    print(json.dumps(figures, indent=1))
    print(f"Wrote {data} and {picture}", file=sys.stderr)

"""`knowsteer calibrate`: which stages run, what they start from, and the profile that results."""

import json
import logging
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

from knowsteer.artifacts.profile import (
    FORMAT_VERSION,
    Manifest,
    Profile,
    find_profile,
    profile_folder,
)
from knowsteer.calibrate import folder
from knowsteer.calibrate.calibration import Calibration
from knowsteer.calibrate.config import CalibrationConfig
from knowsteer.calibrate.estimate import estimate
from knowsteer.calibrate.model import LanguageModel
from knowsteer.calibrate.probes import CannotFit
from knowsteer.calibrate.report.page import Charts, load_charts, report
from knowsteer.calibrate.stages.order import STAGES
from knowsteer.calibrate.stages.stage import Stage, StageResult, pruned
from knowsteer_common.errors import KnowsteerError, listing
from knowsteer_common.statistics import rate

log = logging.getLogger(__name__)


def calibrate(model: str | None, config: CalibrationConfig) -> Profile:
    """Write a profile and its report to `config.out`. Its `cache` folder lets a rerun resume.

    With `config.url`, a `model` of None stands for whichever is served.
    """
    folder.claim(config)
    try:
        return _run(Calibration(model, config))
    except OSError as error:
        raise KnowsteerError(f"{error}. Once that is mended, the same command resumes.") from None


def _run(run: Calibration) -> Profile:
    config, files = run.config, dict[str, bytes | Path]()
    charts, named = _begin(run), " ".join(config.stages).replace(",", " ").split()
    stages, earlier = _chosen(run, named), run.profile.manifest.provenance
    sizes = vars(run.effort) | {flag: len(paths) for flag, paths in config.files.items()}
    skipped, fitted_with = dict(earlier.get("skipped", {})), _sizes_of(run.profile.manifest)
    for stage in stages if (config.out / folder.PROFILE).exists() else ():
        before = fitted_with.get(stage.name, {})
        if less := [name for name, size in before.items() if size > sizes.get(name, 0)]:
            raise KnowsteerError(
                f"{config.out} holds a fuller profile: its {stage.name} stage had more {less[0]!r} "
                "than this run. Give the same data and sizes as before, or a new --out."
            )
    log.info("%s", estimate(run.model, run.effort, stages))
    for number, stage in enumerate(stages, 1):
        log.info("Stage %d of %d: %s", number, len(stages), stage.name)
        try:
            result = stage.fit(run)
        except CannotFit as error:
            if named or stage.essential(run):
                raise
            log.warning("Skipping %s. %s", stage.name, error)
            skipped[stage.name] = str(error)
            continue
        skipped.pop(stage.name, None)
        run.profile, charts[stage.name] = result.added_to(run.profile), result.charts
        fitted_with[stage.name] = sizes
        files |= result.files
    provenance = run.provenance | _how_it_ran(run.model)
    provenance["files"] = earlier.get("files", {}) | provenance["files"]
    provenance |= {"skipped": skipped, "sizes": fitted_with}
    profile = pruned(StageResult(provenance=provenance).added_to(run.profile))
    folder.publish(config.out, profile, files | report(profile.manifest, charts))
    return profile


def _begin(run: Calibration) -> Charts:
    """Start from the profile in the folder, or else from that of `--from`."""
    out, start, new = run.config.out, run.config.from_, run.profile.manifest
    is_rerun = (out / folder.PROFILE).exists()
    if not (source := str(out) if is_rerun else start):
        return {}
    found = find_profile(new.model, new.shape, source)
    provenance = found.manifest.provenance
    if start and (origin := profile_folder(start).resolve()) != out.resolve():
        if is_rerun and provenance.get("from") != origin.name:
            raise KnowsteerError(f"{out} holds another profile. Give --out a new folder.")
        run.provenance["from"] = origin.name
    if not start and (found.manifest.model, found.manifest.revision) != (new.model, new.revision):
        raise KnowsteerError(f"{out} holds the profile of other weights. Give --out a new folder.")
    if not run.model.template.is_mode(mode := provenance.get("chat_template_kwargs", {})):
        flag = f"--chat-template-kwargs '{json.dumps(mode)}'"
        raise KnowsteerError(f"{source} was fitted in another mode. Give {flag}.")
    manifest = found.manifest.model_copy(update={"format_version": FORMAT_VERSION})
    run.profile = Profile(manifest, found.tensors)
    return load_charts(profile_folder(source))


def _chosen(run: Calibration, named: Sequence[str]) -> list[Stage]:
    names = [*(stage.name for stage in STAGES), "report"]
    if unknown := set(named) - set(names):
        raise KnowsteerError(f"No stage is named {listing(unknown)}. Stages: {', '.join(names)}.")
    wanted = set(named or (stage.name for stage in STAGES if not stage.lacks(run)))
    for stage in STAGES:
        if stage.name in wanted and (lack := stage.lacks(run)):
            raise KnowsteerError(lack)
        if stage.joins(wanted, run.profile.manifest):
            wanted.add(stage.name)
    return [stage for stage in STAGES if stage.name in wanted]


def _sizes_of(manifest: Manifest) -> dict[str, dict[str, int]]:
    """What each stage was fitted with. Where that is not recorded, the entities stand for it."""
    asked = {"max_entities": manifest.provenance.get("entities_asked", 0)}
    recorded = dict(manifest.provenance.get("sizes", {}))
    fitted = (stage.name for stage in STAGES if stage.figures in manifest.figures)
    return recorded | {name: asked for name in fitted if name not in recorded}


def _how_it_ran(model: LanguageModel) -> dict[str, Any]:
    reasoning, cut = None, model.cut_short
    if model.reasoning:
        reasoning = {"max_tokens": model.reasoning_tokens, "cut_short": rate(sum(cut), len(cut))}
        if any(cut):
            log.warning(
                "%d of %d reasonings were closed at %d tokens. See --max-reasoning-tokens.",
                *(sum(cut), len(cut), model.reasoning_tokens),
            )
    return {
        "quantization": model.quantization,
        "chat_template_kwargs": model.template.variables,
        "reasoning": reasoning,
        "knowsteer": version("knowsteer"),
        "labels": "model-labelled: from the model's own answers, and the reference's entropy",
    }

"""`knowsteer calibrate`: the stages in order, and the profile that they add up to."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

from knowsteer.artifacts.profile import (
    FORMAT_VERSION,
    Manifest,
    Profile,
    find_profile,
    profile_folder,
)
from knowsteer.calibrate.collect.reference import consult
from knowsteer.calibrate.config import FULL, QUICK, STAGES, Settings
from knowsteer.calibrate.datasets import Materials
from knowsteer.calibrate.fit.saes import has_saes
from knowsteer.calibrate.parts import Part, pruned
from knowsteer.calibrate.report.page import Charts, load_charts, write_report
from knowsteer.calibrate.stages.dose import dose
from knowsteer.calibrate.stages.epistemic import fit_epistemic
from knowsteer.calibrate.stages.guard import fit_guard
from knowsteer.calibrate.stages.keen import fit_keen
from knowsteer.calibrate.stages.labels import export_labels
from knowsteer.calibrate.stages.latents import find_latents
from knowsteer.calibrate.stages.names import fit_finder
from knowsteer.calibrate.stages.recognition import fit_recognition
from knowsteer.calibrate.stages.uncertainty import fit_risk
from knowsteer.models.loading import load_config, quantization_of
from knowsteer_common.errors import KnowsteerError, listing

log = logging.getLogger(__name__)

_RUN: dict[str, Callable[[Materials, Profile], Part]] = {
    "label": export_labels,
    "latents": find_latents,
    "dose": dose,
    "recognition": fit_recognition,
    "names": fit_finder,
    "uncertainty": fit_risk,
    "guard": fit_guard,
    "keen": fit_keen,
    "epistemic": fit_epistemic,
}
# A profile is of use without these, so their failure ends a run only if they were asked for.
_OPTIONAL = ("latents", "names", "uncertainty", "guard", "keen")


def calibrate(
    model: str,
    out: Path,
    *,
    entity_files: Sequence[Path] = (),
    question_files: Sequence[Path] = (),
    text_files: Sequence[Path] = (),
    transfer_files: Sequence[Path] = (),
    reference: str | None = None,
    base: str | None = None,
    saes: Sequence[str] = (),
    start: str | None = None,
    stages: Sequence[str] = (),
    quick: bool = False,
    max_entities: int | None = None,
    max_questions: int | None = None,
    max_documents: int | None = None,
    sae_tokens: int | None = None,
) -> Profile:
    """Write a profile and its report to `out`. `out/cache` lets a rerun resume."""
    sizes = {
        "entities": max_entities,
        "questions": max_questions,
        "documents": max_documents,
        "sae_tokens": sae_tokens,
    }
    effort = replace(QUICK if quick else FULL, **{k: v for k, v in sizes.items() if v is not None})  # type: ignore[arg-type]
    files = (entity_files, question_files, text_files, transfer_files)
    materials = Materials(Settings(model, out, effort, *files, reference, base, saes))
    profile, charts = _beginning(materials, start)
    order, skipped = _order(materials, stages, profile), {}
    try:
        (out / "cache").mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise KnowsteerError(f"Cannot write to {out}: {error.strerror}.") from None

    if "epistemic" in order:
        consult(materials)  # The largest model goes first, while memory holds nothing else.
    for number, stage in enumerate(order, 1):
        log.info("Stage %d of %d: %s", number, len(order), stage)
        try:
            part = _RUN[stage](materials, profile)
        except KnowsteerError as error:
            if stage not in _OPTIONAL or stages or (saes and stage == "latents"):
                raise
            log.warning("Skipping %s. %s", stage, error)
            skipped[stage] = str(error)
            continue
        profile, charts[stage] = part.added_to(profile), part.charts

    earlier = profile.manifest.provenance.get("skipped", {})
    provenance = materials.provenance | {
        "quantization": quantization_of(load_config(model)),
        "knowsteer": version("knowsteer"),
        "labels": "model-labelled: from the model's own answers, and the reference's entropy",
        "skipped": {stage: why for stage, why in earlier.items() if stage not in order} | skipped,
    }
    profile = pruned(Part(provenance=provenance).added_to(profile))
    profile.save(out)
    write_report(out, profile.manifest, charts)
    return profile


def _beginning(materials: Materials, start: str | None) -> tuple[Profile, Charts]:
    subject = materials.subject
    model = str(Path(subject.name).absolute()) if Path(subject.name).is_dir() else subject.name
    if start is None:
        return Profile(
            Manifest(model=model, revision=subject.revision, shape=subject.shape), {}
        ), {}
    found = find_profile(model, subject.shape, start)
    manifest = found.manifest.model_copy(update={"format_version": FORMAT_VERSION})
    return Profile(manifest, found.tensors), load_charts(profile_folder(start))


def _order(materials: Materials, asked: Sequence[str], profile: Profile) -> list[str]:
    if unknown := set(asked) - set(STAGES):
        raise KnowsteerError(f"No stage is named {listing(unknown)}. Stages: {', '.join(STAGES)}.")
    wanted = set(asked or STAGES)
    if not asked and not materials.reference:
        wanted.remove("epistemic")
    if not asked and not has_saes(materials):
        wanted.remove("latents")
    if "latents" in wanted and not has_saes(materials):
        raise KnowsteerError(
            "No published SAE is known for this model, and --quick trains none. "
            "Give one with --sae, or set --sae-tokens."
        )
    manifest = profile.manifest  # What stands on its latents goes with them, so it is remade.
    if "latents" in wanted and any(each.of for each in manifest.directions.values()):
        wanted |= {"dose", "recognition"}
    if "uncertainty" in wanted and manifest.thresholds:
        wanted.add("guard")
    return [stage for stage in _RUN if stage in wanted]

"""`knowsteer calibrate`: the stages in order, what each is given, and the profile that results."""

import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

from knowsteer.artifacts.catalog import Catalog, saes_of
from knowsteer.artifacts.profile import (
    FORMAT_VERSION,
    Manifest,
    Profile,
    find_profile,
    profile_folder,
)
from knowsteer.calibrate.collect.engine import Opaque
from knowsteer.calibrate.collect.model import LanguageModel
from knowsteer.calibrate.collect.quiz import take_quiz
from knowsteer.calibrate.config import SECTIONS, STAGES, CalibrationConfig
from knowsteer.calibrate.data.prompts import entity_items
from knowsteer.calibrate.datasets import Datasets
from knowsteer.calibrate.estimate import estimate
from knowsteer.calibrate.fit.separation import Groups
from knowsteer.calibrate.report.page import Charts, load_charts, write_report
from knowsteer.calibrate.stages import (
    claims,
    dose,
    epistemic,
    guard,
    keen,
    labels,
    latents,
    names,
    recognition,
    refusal,
    uncertainty,
)
from knowsteer.calibrate.stages.result import StageResult, pruned
from knowsteer.studies.band import band_study
from knowsteer.studies.keen import paper_table
from knowsteer_common.errors import KnowsteerError, listing
from knowsteer_common.statistics import rate

log = logging.getLogger(__name__)

# A profile is of use without these, so their failure ends a run only if they were asked for.
_OPTIONAL = ("latents", "refusal", "names", "uncertainty", "guard", "claims", "keen")


def calibrate(config: CalibrationConfig) -> Profile:
    """Write a profile and its report to `config.out`. Its `cache` folder lets a rerun resume."""
    out = config.out
    try:
        (out / "cache").mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise KnowsteerError(f"Cannot write to {out}: {error.strerror}.") from None
    data = Datasets(config)
    profile, charts = _beginning(data.model, config.start)
    order, done, skipped = _order(config, data, profile), list[str](), {}
    data.download(order)
    log.info("%s", estimate(data.model, config.effort, order))

    if "epistemic" in order:
        _ = data.with_reference  # The largest model goes first, while memory holds little else.
    for number, stage in enumerate(order, 1):
        log.info("Stage %d of %d: %s", number, len(order), stage)
        try:
            result = _run(stage, config, data, profile, done)
        except KnowsteerError as error:
            if stage not in _OPTIONAL or config.stages or (config.saes and stage == "latents"):
                raise
            log.warning("Skipping %s. %s", stage, error)
            skipped[stage] = str(error)
            continue
        profile, charts[stage] = result.added_to(profile), result.charts
        done.append(stage)

    earlier = profile.manifest.provenance.get("skipped", {})
    provenance = data.provenance | {
        **_how_it_ran(data.model),
        "knowsteer": version("knowsteer"),
        "labels": "model-labelled: from the model's own answers, and the reference's entropy",
        "skipped": {stage: why for stage, why in earlier.items() if stage not in order} | skipped,
    }
    profile = pruned(StageResult(provenance=provenance).added_to(profile))
    profile.save(out)
    write_report(out, profile.manifest, charts)
    return profile


def _run(
    stage: str, config: CalibrationConfig, data: Datasets, profile: Profile, done: list[str]
) -> StageResult:
    model, effort = data.model, config.effort
    match stage:
        case "label":
            return labels.export(data.labelled, config.out)
        case "latents":
            groups = Groups.of(data.decided_by_base)  # It can fail, so it goes before any training.
            return latents.find(data.base, groups, data.saes, data.texts, model, data.asked)
        case "dose":
            catalog = Catalog(profile, saes_of(profile, data.load_sae))
            return dose.fit(model, data.decided, data.questions, catalog, effort)
        case "refusal":
            saes = data.saes if "latents" in done else data.given_saes
            return refusal.fit(model, entity_items(data.labelled), data.texts, saes, effort)
        case "recognition":
            catalog = Catalog(profile, saes_of(profile, data.load_sae))
            return recognition.fit(
                data.questions, data.answers + data.documents, data.layers, catalog
            )
        case "names":
            return names.fit(data.traffic, model.shape.n_layers)
        case "uncertainty":
            saes = data.saes if "latents" in done else data.given_saes
            quiz = take_quiz(model, data.quiz_items)
            return uncertainty.fit(model, quiz, saes, data.texts if saes else [])
        case "guard":
            return guard.fit(data.exam)
        case "claims":
            return claims.fit(data.exam)
        case "keen":
            result = keen.fit(model, quiz := take_quiz(model, entity_items(data.labelled)))
            if effort.thorough:
                with _unless_opaque(result.figures["keen"], "paper_template"):
                    table = paper_table(model, data.labelled, keen.shares_right(quiz))
                    result.figures["keen"]["paper_template"] = table
            return result
    domains = dict(data.with_reference)
    result = epistemic.fit(domains.pop("answers"), domains["text"], data.layers)
    if effort.thorough:
        readout = result.readouts["epistemic"]
        served = partial(epistemic.scores_of, readout=readout, tensors=result.tensors)
        with _unless_opaque(result.figures["epistemic"], "band"):
            result.figures["epistemic"]["band"], charts = band_study(model, domains, served)
            result.charts.extend(charts)
    return result


@contextmanager
def _unless_opaque(figures: dict[str, Any], table: str) -> Iterator[None]:
    """A paper's table that cannot be made has the reason in its place."""
    try:
        yield
    except Opaque as reason:
        log.warning("Skipping the table %s. %s", table, reason)
        figures[table] = {"skipped": str(reason)}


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
    }


def _beginning(model: LanguageModel, start: str | None) -> tuple[Profile, Charts]:
    name = str(Path(model.name).absolute()) if Path(model.name).is_dir() else model.name
    if start is None:
        return Profile(Manifest(model=name, revision=model.revision, shape=model.shape), {}), {}
    found = find_profile(name, model.shape, start)
    if not model.template.is_mode(
        mode := found.manifest.provenance.get("chat_template_kwargs", {})
    ):
        raise KnowsteerError(
            f"{start} was fitted in another mode. Give --chat-template-kwargs '{json.dumps(mode)}'."
        )
    manifest = found.manifest.model_copy(update={"format_version": FORMAT_VERSION})
    return Profile(manifest, found.tensors), load_charts(profile_folder(start))


def _order(config: CalibrationConfig, data: Datasets, profile: Profile) -> list[str]:
    if unknown := set(config.stages) - set(STAGES):
        raise KnowsteerError(f"No stage is named {listing(unknown)}. Stages: {', '.join(STAGES)}.")
    possible = {"epistemic": bool(config.reference), "latents": data.has_saes}
    wanted = set(config.stages or (stage for stage in STAGES if possible.get(stage, True)))
    if "latents" in wanted and not data.has_saes:
        raise KnowsteerError(
            "No published SAE is known for this model, and --quick trains none. "
            "Give one with --sae, or set --sae-tokens."
        )
    if "epistemic" in wanted and not config.reference:
        raise KnowsteerError(
            "The epistemic stage needs --reference, a larger model with the same tokenizer."
        )
    manifest = profile.manifest  # What stands on its latents goes with them, so it is remade.
    if "latents" in wanted and any(each.of for each in manifest.directions.values()):
        wanted |= {"dose", "recognition"}
    if "uncertainty" in wanted and "risk" in manifest.thresholds:
        wanted.add("guard")
    return [stage for stage in SECTIONS if stage in wanted]

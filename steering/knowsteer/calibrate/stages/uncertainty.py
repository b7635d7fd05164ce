"""`risk`: the chance of a wrong answer, read at the end of the prompt (Ferrando et al., 2024)."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from knowsteer.artifacts.profile import Latent, Profile, Readout, SaeRows
from knowsteer.artifacts.sae import Sae
from knowsteer.artifacts.sae_loading import load_sae
from knowsteer.calibrate.collect.quiz import OWN_QUESTIONS, Quiz
from knowsteer.calibrate.curves import layer_plot, reliability_plot, roc_plot
from knowsteer.calibrate.datasets import Materials
from knowsteer.calibrate.fit import probes
from knowsteer.calibrate.fit.probes import Examples, Factor
from knowsteer.calibrate.fit.saes import given_sources
from knowsteer.calibrate.fit.separation import types_with_both
from knowsteer.calibrate.parts import Part
from knowsteer.calibrate.report.dashboards import dashboard
from knowsteer.calibrate.statistics import (
    Figure,
    auroc,
    balanced,
    best_threshold,
    calibration_error,
    estimate,
    mean,
)

_SAE = "profile:uncertainty"


@dataclass(frozen=True)
class _Found:
    t: float
    source: str
    sae: Sae
    rows: SaeRows


def fit_risk(materials: Materials, _profile: Profile) -> Part:
    quiz = materials.whole_quiz
    examples, kinds = _examples(quiz), quiz.column("type")
    wrong, relations = examples.labels, examples.strata
    assert relations is not None
    recipe = probes.choose("risk", examples, quiz.layers, wide=True)
    factors = {"probe": probes.fitted_factor("risk", recipe, examples)}

    part, figures = Part(), {}
    if found := _find_latent(materials, quiz, examples):
        of = Latent(sae=_SAE, latent=found.rows.latents[0])
        factors["latent"] = probes.latent_factor(of, found.sae, examples)
        merits = probes.on_validation(factors, examples)
        if merits["latent"] > min(0.5, merits["probe"]):  # One that tells nothing is not served.
            part.keep(_SAE, found.source, found.sae, found.rows)
            part.readouts["uncertainty_latent"] = Readout(read_at="token", of=of)
        figures["latent"] = {"latent": f"{_SAE}/{of.latent}", "t_on_train": round(found.t, 2)}
        train = [each.passage for each in materials.documents if each.split == "train"]
        title = f"The uncertainty latent, {_SAE}/{of.latent}"
        part.charts.append(dashboard(title, materials.subject, found.sae, of.latent, train))

    merits = probes.on_validation(factors, examples)
    served = factors[max(factors, key=merits.__getitem__)]
    part.readouts["risk"] = Readout(read_at="prompt", probes=[served.probe])
    part.tensors.update(served.tensors)

    scores = {
        "risk": served.chance(quiz.at_end),
        "first_token_entropy": np.array([each.reply.first_entropy for each in quiz.graded]),
        "mean_logprob": 1 - np.exp([each.reply.mean_logprob for each in quiz.graded]),
    }
    test, names = examples.splits == "test", quiz.column("entity")
    known = np.array([each.posed.about and each.posed.about.known for each in quiz.graded])
    unseen = test & (kinds != OWN_QUESTIONS)
    groups = {
        "unseen_forms": unseen,
        "known_entities": test & (known == True),  # noqa: E712
        "unknown_entities": test & (known == False),  # noqa: E712
        "question_files": test & ~unseen,
    }
    part.figures["risk"] = figures | {
        "validation_auroc_within_relation": merits,
        "refusals_dropped": sum(each.refused for each in quiz.graded),
        **{n: _figures(examples, scores, names, rows) for n, rows in groups.items() if rows.any()},
        "balanced": {n: _balanced(examples, f, names, unseen) for n, f in factors.items()},
        "type_left_out_auroc_within_relation": {
            kind: auroc(wrong[rows], values[rows], names[rows], relations[rows])
            for kind, values in probes.left_out(recipe, examples, kinds).items()
            for rows in [test & (kinds == kind)]
        },
    }
    shown = {name.replace("_", " "): values[unseen] for name, values in scores.items()}
    part.charts[:0] = [
        layer_plot("Wrong against right answers, within relation, cross-validated", recipe.curve),
        roc_plot("risk, on unseen question forms", wrong[unseen], shown),
        reliability_plot("risk, on unseen question forms", wrong[unseen], {"risk": shown["risk"]}),
    ]
    return part


def _examples(quiz: Quiz) -> Examples:
    """One answer is a noisy lesson, as a guess can be lucky, so the entity's label counts for half.

    A refusal is never judged. On train it teaches the label alone.
    """
    refused, splits = np.array([each.refused for each in quiz.graded]), quiz.column("split")
    wrong = np.array([not each.right for each in quiz.graded])
    ignorance = np.array(
        [
            {True: 0, None: 0.5, False: 1}[each.posed.about.known] if each.posed.about else error
            for each, error in zip(quiz.graded, wrong * 1.0, strict=True)
        ]
    )
    relations = [f"{each.posed.type} {each.posed.relation}" for each in quiz.graded]
    return Examples(
        labels=wrong,
        splits=np.where(refused & (splits != "train"), "", splits),
        features=quiz.at_end,
        strata=np.where(refused, "", relations),
        units=quiz.column("entity"),
        targets=np.where(refused, ignorance, (ignorance + wrong) / 2),
    )


def t_statistics(values: np.ndarray, wrong: np.ndarray) -> np.ndarray:
    """[rows, latents] -> [latents] Welch's t, positive where a latent is higher on errors."""
    errors, rights = values[wrong], values[~wrong]
    spread = np.sqrt(errors.var(0, ddof=1) / len(errors) + rights.var(0, ddof=1) / len(rights))
    return np.asarray((errors.mean(0) - rights.mean(0)) / np.maximum(spread, 1e-9))


def _find_latent(materials: Materials, quiz: Quiz, examples: Examples) -> _Found | None:
    """The latent whose lowest t over the entity types is highest."""
    kinds = quiz.column("type")
    train = (examples.splits == "train") & (kinds != OWN_QUESTIONS)
    train &= [not each.refused for each in quiz.graded]
    types = types_with_both(examples.labels[train], kinds[train])
    if not types:
        return None
    found = []
    for source in materials.sae_sources or given_sources(materials):
        sae = load_sae(source, materials.subject.shape)
        if sae.layer not in quiz.layers:
            continue
        features = torch.as_tensor(quiz.at_end(sae.layer))
        by_type = [
            t_statistics(sae.encode(features[rows]).numpy(), examples.labels[rows])
            for rows in (train & (kinds == kind) for kind in types)
        ]
        latent = int((lowest := np.min(by_type, axis=0)).argmax())
        rows = SaeRows(layer=sae.layer, n_latents=sae.n_latents, latents=[latent])
        found.append(_Found(float(lowest[latent]), source, sae.only([latent]), rows))
    return max(found, key=lambda each: each.t, default=None)


def _figures(
    examples: Examples, scores: dict[str, np.ndarray], names: np.ndarray, rows: np.ndarray
) -> dict[str, Any]:
    assert examples.strata is not None
    wrong, names, relations = examples.labels[rows], names[rows], examples.strata[rows]
    return {
        "wrong": mean(wrong, names),
        "mean_risk": round(float(scores["risk"][rows].mean()), 3),
        "auroc_within_relation": {
            name: auroc(wrong, values[rows], names, relations) for name, values in scores.items()
        },
        "auroc": {name: auroc(wrong, values[rows], names) for name, values in scores.items()},
        "calibration_error": {
            name: calibration_error(wrong, scores[name][rows], names)
            for name in ("risk", "mean_logprob")
        },
    }


def _balanced(
    examples: Examples, factor: Factor, names: np.ndarray, test: np.ndarray
) -> dict[str, Figure]:
    """The paper's protocol: as many wrong answers as right ones, and a threshold for F1."""
    wrong, chances = examples.labels, factor.chance(examples.features)
    validation, rows = (
        np.flatnonzero(each)[balanced(wrong[each])]
        for each in (examples.splits == "validation", test)
    )
    said = chances[rows] > best_threshold(wrong[validation], chances[validation])
    hits, sizes = said & wrong[rows], said * 1.0 + wrong[rows]
    return {
        "auroc": auroc(wrong[rows], chances[rows], names[rows]),
        "f1": estimate(lambda weights: 2 * (weights @ hits) / (weights @ sizes), names[rows]),
    }

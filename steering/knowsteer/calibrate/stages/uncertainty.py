"""`risk`: the chance of a wrong answer, read at the end of the prompt (Ferrando et al., 2024)."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from knowsteer.artifacts.profile import Latent, Readout
from knowsteer.artifacts.sae import Sae
from knowsteer.calibrate.collect.activations import train_openings
from knowsteer.calibrate.collect.model import LanguageModel
from knowsteer.calibrate.collect.quiz import Quiz
from knowsteer.calibrate.data.prompts import OWN_QUESTIONS
from knowsteer.calibrate.fit import probes
from knowsteer.calibrate.fit.metrics import balanced, best_threshold
from knowsteer.calibrate.fit.probes import Examples, Factor
from knowsteer.calibrate.fit.separation import types_with_both
from knowsteer.calibrate.report.charts import dashboard, layer_plot
from knowsteer.calibrate.stages.result import StageResult
from knowsteer_common.curves import reliability_plot, roc_plot
from knowsteer_common.statistics import Figure, auroc, calibration_error, estimate, mean

_SAE = "profile:uncertainty"


def fit(
    model: LanguageModel, quiz: Quiz, saes: dict[str, Sae], texts: Sequence[str]
) -> StageResult:
    """`saes` are searched for a latent that foretells errors, and `texts` give its examples."""
    examples, kinds = _examples(quiz), quiz.types
    wrong, relations = examples.labels, examples.strata
    assert relations is not None
    recipe = probes.choose("risk", examples, quiz.layers, wide=True)
    factors = {"probe": probes.fitted_factor("risk", recipe, examples)}

    result, figures = StageResult(), {}
    if found := _find_latent(quiz, saes):
        t, source, latent = found
        of, sae = Latent(sae=_SAE, latent=latent), saes[source]
        factors["latent"] = probes.latent_factor(of, sae, examples)
        merits = probes.on_validation(factors, examples)
        if merits["latent"] > min(0.5, merits["probe"]):  # One that tells nothing is not served.
            result.keep(_SAE, source, sae, [latent])
            result.readouts["uncertainty_latent"] = Readout(read_at="token", of=of)
        figures["latent"] = {"latent": f"{_SAE}/{latent}", "t_on_train": round(t, 2)}
        train = train_openings(model, texts)
        title = f"The uncertainty latent, {_SAE}/{latent}"
        result.charts.append(dashboard(title, model, sae, latent, train))

    merits = probes.on_validation(factors, examples)
    served = factors[max(factors, key=merits.__getitem__)]
    result.readouts["risk"] = Readout(read_at="prompt", probes=[served.probe])
    result.tensors.update(served.tensors)

    scores = {
        "risk": served.chance(quiz.at_end),
        "first_token_entropy": quiz.first_entropies,
        "mean_logprob": 1 - np.exp(quiz.mean_logprobs),
    }
    test, names = examples.splits == "test", quiz.units
    known = np.array([item.about and item.about.known for item in quiz.items])
    unseen = test & (kinds != OWN_QUESTIONS)
    groups = {
        "unseen_forms": unseen,
        "known_entities": test & (known == True),  # noqa: E712
        "unknown_entities": test & (known == False),  # noqa: E712
        "question_files": test & ~unseen,
    }
    result.figures["risk"] = figures | {
        "validation_auroc_within_relation": merits,
        "refusals_dropped": int(quiz.refused.sum()),
        "cut_off_dropped": quiz.n_cut_off,
        **{n: _figures(examples, scores, names, rows) for n, rows in groups.items() if rows.any()},
        "balanced": {n: _balanced(examples, f, names, unseen) for n, f in factors.items()},
        "type_left_out_auroc_within_relation": {
            kind: auroc(wrong[rows], values[rows], names[rows], relations[rows])
            for kind, values in probes.left_out(recipe, examples, kinds).items()
            for rows in [test & (kinds == kind)]
        },
    }
    shown = {name.replace("_", " "): values[unseen] for name, values in scores.items()}
    result.charts[:0] = [
        layer_plot("Wrong against right answers, within relation, cross-validated", recipe.curve),
        roc_plot("risk, on unseen question forms", wrong[unseen], shown),
        reliability_plot("risk, on unseen question forms", wrong[unseen], {"risk": shown["risk"]}),
    ]
    return result


def _examples(quiz: Quiz) -> Examples:
    """One answer is a noisy lesson, as a guess can be lucky, so the entity's label counts for half.

    A refusal is never judged. On train it teaches the label alone.
    """
    refused, splits, wrong = quiz.refused, quiz.splits, quiz.wrong
    by_label = {True: 0, None: 0.5, False: 1}
    pairs = zip(quiz.items, wrong * 1.0, strict=True)
    ignorance = np.array([by_label[item.about.known] if item.about else x for item, x in pairs])
    asked = zip(quiz.types, (item.question for item in quiz.items), strict=True)
    relations = [f"{kind} {each.relation or each.type or ''}" for kind, each in asked]
    return Examples(
        labels=wrong,
        splits=np.where(refused & (splits != "train"), "", splits),
        features=quiz.at_end,
        strata=np.where(refused, "", relations),
        units=quiz.units,
        targets=np.where(refused, ignorance, (ignorance + wrong) / 2),
    )


def t_statistics(values: np.ndarray, wrong: np.ndarray) -> np.ndarray:
    """[rows, latents] -> [latents] Welch's t, positive where a latent is higher on errors."""
    errors, rights = values[wrong], values[~wrong]
    spread = np.sqrt(errors.var(0, ddof=1) / len(errors) + rights.var(0, ddof=1) / len(rights))
    return np.asarray((errors.mean(0) - rights.mean(0)) / np.maximum(spread, 1e-9))


def _find_latent(quiz: Quiz, saes: dict[str, Sae]) -> tuple[float, str, int] | None:
    """The highest of the latents' lowest t over the entity types, with its source and latent."""
    kinds = quiz.types
    train = (quiz.splits == "train") & (kinds != OWN_QUESTIONS) & ~quiz.refused
    types, found = types_with_both(quiz.wrong[train], kinds[train]), []
    for source, sae in saes.items():
        if not types or sae.layer not in quiz.layers:
            continue
        features = torch.as_tensor(quiz.at_end(sae.layer))
        by_type = [
            t_statistics(sae.encode(features[rows]).numpy(), quiz.wrong[rows])
            for rows in (train & (kinds == kind) for kind in types)
        ]
        lowest = np.min(by_type, axis=0)
        found.append((float(lowest.max()), source, int(lowest.argmax())))
    return max(found, key=lambda each: each[0], default=None)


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

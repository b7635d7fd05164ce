"""The `epistemic` readout: doubt that a larger model would not have had (Ahdritz et al., 2024)."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from knowsteer.artifacts.catalog import Catalog
from knowsteer.artifacts.profile import EntropyProbe, Probe, Readout
from knowsteer.calibrate import probes
from knowsteer.calibrate.activations import Activations, candidate_layers
from knowsteer.calibrate.calibration import Calibration
from knowsteer.calibrate.probes import TEST, Examples, Folded, Tensors
from knowsteer.calibrate.protocols import best_threshold
from knowsteer.calibrate.report.charts import layer_plot
from knowsteer.calibrate.stages.epistemic.band import band_study
from knowsteer.calibrate.stages.epistemic.domains import with_reference
from knowsteer.calibrate.stages.stage import Headline, Pass, Stage, StageResult, unless_served
from knowsteer.calibrate.tokens import Tokens
from knowsteer_common.charts import Heatmap
from knowsteer_common.curves import reliability_plot, roc_plot
from knowsteer_common.statistics import Figure, auroc, calibration_error, estimate, mean

# Next-token entropies, in nats. The paper's narrow band would leave most natural text unscored.
UNSURE, SURE = 1.0, 0.5
_STEEPNESS = 40.0  # Of the step at UNSURE, which is smooth so that rounding cannot flip a score.
_FLOOR = 0.1  # Added to the reference's entropy before its logarithm is taken.
_STRATUM = 0.5  # In nats. Probes are compared among tokens of like entropy.
_RECALL = 0.4  # At which precision is reported.


def _run(run: Calibration) -> StageResult:
    domains, catalog = with_reference(run), run.catalog
    result = fit(domains.pop("answers"), domains["text"], catalog)
    if run.effort.thorough:
        scores = partial(scores_of, result.readouts["epistemic"], result.tensors, catalog)
        table = unless_served(lambda: band_study(run.model, domains, scores, result.charts))
        result.figures["epistemic"]["band"] = table
    return result


def fit(answers: list[Activations], documents: list[Activations], catalog: Catalog) -> StageResult:
    """Whether the model is unsure, times the chance that the larger one is then sure."""
    everything, layers = Tokens.of(answers + documents), candidate_layers(catalog.shape.n_layers)
    tokens = everything[(everything.folds != TEST) & (everything.entropy >= UNSURE)].at_most()
    probe, curve = probes.choose_probe(
        "the reference's certainty", _certainty(tokens), layers, wide=True
    )
    sure, tensors = _with_entropy(probe, tokens)
    unsure = EntropyProbe(scale=_STEEPNESS, bias=-_STEEPNESS * UNSURE)
    readout = Readout(read_at="previous", probes=[unsure, sure])
    served = partial(scores_of, readout, tensors, catalog)
    validation = everything[everything.folds == probes.VALIDATION].at_most()
    if not len(validation.indices):
        raise probes.CannotFit("Cannot fit epistemic: no text is in the validation split.")
    threshold = best_threshold(labels_of(validation), served(validation))

    test = everything[everything.folds == TEST].at_most()
    labels, scores = labels_of(test), served(test)
    in_answer, doubtful = test.owners < len(answers), test.entropy >= UNSURE
    figures: dict[str, Any] = {
        "threshold": round(threshold, 3),
        "train_tokens": int((everything.folds != TEST).sum()),
    }
    for name, rows in {"text": ~in_answer, "answers": in_answer, "unsure_tokens": doubtful}.items():
        if rows.any():
            figures[name] = _figures(test[rows], scores[rows], threshold)

    rivals = {"epistemic": scores[doubtful], "low entropy": -test.entropy[doubtful]}
    return StageResult(
        readouts={"epistemic": readout},
        tensors=tensors,
        figures={"epistemic": figures},
        charts=[
            _heatmap(everything.entropy, everything.reference_entropy),
            layer_plot(
                "The reference's certainty, cross-validated on tokens of like entropy", curve
            ),
            roc_plot("epistemic, on unsure test tokens", labels[doubtful], rivals),
            reliability_plot("epistemic, on test tokens", labels, {"epistemic": scores}),
        ],
    )


def labels_of(tokens: Tokens) -> np.ndarray:
    return (tokens.entropy >= UNSURE) & (tokens.reference_entropy < SURE)


def scores_of(readout: Readout, tensors: Tensors, catalog: Catalog, tokens: Tokens) -> np.ndarray:
    return probes.served(readout, tensors, catalog, tokens.features, tokens.entropy)


def _certainty(tokens: Tokens) -> Examples:
    """The probe learns how much surer the reference is than the model's own entropy foretells.

    Every token teaches that, while only one in fifteen has a positive label.
    """
    own, sureness = np.log(tokens.entropy), -np.log(tokens.reference_entropy + _FLOOR)
    surplus = sureness - np.polyval(np.polyfit(own, sureness, 1), own) if len(own) > 1 else own
    strata = tokens.entropy // _STRATUM
    return Examples(tokens.features, labels_of(tokens), tokens.folds, strata, regressed=surplus)


def _with_entropy(probe: Folded, tokens: Tokens) -> tuple[Probe, Tensors]:
    """Weighs the entropy against what the probe says of tokens that it did not learn from."""
    inputs = np.c_[probe.held_out, tokens.entropy]
    slopes, bias = probes.fit_linear(inputs, probes.logistic(labels_of(tokens)), 0.005)
    scale, entropy = slopes[:, 0].tolist()
    scaled = replace(probe, weights=scale * probe.weights, biases=scale * probe.biases + bias)
    factor, tensors = scaled.factor("probe.reference_sure")
    return factor.model_copy(update={"entropy": entropy}), tensors


def _figures(tokens: Tokens, scores: np.ndarray, threshold: float) -> dict[str, Any]:
    labels, owners, said = labels_of(tokens), tokens.owners, scores > threshold
    # The best use of entropy alone: among unsure tokens, the less unsure are more often epistemic.
    baseline = np.where(tokens.entropy >= UNSURE, 1 / tokens.entropy.clip(UNSURE), 0)
    return {
        "auroc": auroc(labels, scores, owners),
        "baseline_auroc": auroc(labels, baseline, owners),
        f"precision_at_recall_{_RECALL}": precision_at_recall(labels, scores, owners),
        f"baseline_precision_at_recall_{_RECALL}": precision_at_recall(labels, baseline, owners),
        "precision": mean(labels[said], owners[said]),
        "recall": mean(said[labels], owners[labels]),
        "calibration_error": calibration_error(labels, scores, owners),
        "mean_score": round(float(scores.mean()), 4),
    }


def precision_at_recall(labels: np.ndarray, scores: np.ndarray, units: np.ndarray) -> Figure:
    """At the highest threshold that finds `_RECALL` of the positives."""
    rank = np.unique(-scores, return_inverse=True)[1]

    def precision(weights: np.ndarray) -> float:
        found, flagged = (np.bincount(rank, each).cumsum() for each in (weights * labels, weights))
        at = found.searchsorted(_RECALL * found[-1])
        return float(found[at] / flagged[at]) if found[-1] else np.nan

    return estimate(precision, units, positives=int(labels.sum()))


def _heatmap(small: np.ndarray, large: np.ndarray) -> Heatmap:
    edges = np.linspace(0, max(small.max(), large.max()), 33)
    return Heatmap(
        title=f"Next-token entropies in nats (n = {len(small):,})",
        x_label="this model",
        y_label="the reference",
        edges=edges.tolist(),
        counts=np.histogram2d(small, large, edges)[0].astype(int).tolist(),
    )


_LACK = "The epistemic stage needs --reference, a larger model with the same tokenizer."
STAGE = Stage(
    "epistemic",
    "epistemic",
    _run,
    lambda e: [Pass("doubts", e.max_documents + e.extra_documents, 150, 24)],
    "epistemic",
    [
        Headline(
            "epistemic: AUROC on unsure tokens",
            "unsure_tokens auroc",
            "entropy",
            "unsure_tokens baseline_auroc",
        )
    ],
    lacks=lambda run: None if run.reference else _LACK,
    essential=lambda _: True,
)

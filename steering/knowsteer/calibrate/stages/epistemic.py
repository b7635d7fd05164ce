"""The `epistemic` readout: doubt that a larger model would not have had (Ahdritz et al., 2024)."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from scipy.special import expit
from sklearn.linear_model import LogisticRegression

from knowsteer.artifacts.profile import EntropyProbe, Probe, Readout, Term
from knowsteer.calibrate.collect.activations import Activations
from knowsteer.calibrate.collect.tokens import Tokens
from knowsteer.calibrate.fit import probes
from knowsteer.calibrate.fit.metrics import best_threshold
from knowsteer.calibrate.fit.probes import Examples, Weights
from knowsteer.calibrate.report.charts import layer_plot
from knowsteer.calibrate.stages.result import StageResult
from knowsteer_common.charts import Heatmap
from knowsteer_common.curves import reliability_plot, roc_plot
from knowsteer_common.statistics import Figure, auroc, calibration_error, estimate, mean

# Next-token entropies, in nats. The paper's narrow band would leave most natural text unscored.
UNSURE, SURE = 1.0, 0.5
_STEEPNESS = 40.0  # Of the step at UNSURE, which is smooth so that rounding cannot flip a score.
_FLOOR = 0.1  # Added to the reference's entropy before its logarithm is taken.
_STRATUM = 0.5  # In nats. Probes are compared among tokens of like entropy.
_RECALL = 0.4  # At which precision is reported.


def fit(
    answers: list[Activations], documents: list[Activations], layers: Sequence[int]
) -> StageResult:
    """Whether the model is unsure, times the chance that the larger one is then sure."""
    everything = Tokens.of(answers + documents)
    tokens = everything[(everything.splits != "test") & (everything.entropy >= UNSURE)].at_most()
    certainty = _certainty(tokens)
    recipe = probes.choose("the reference's certainty", certainty, layers, wide=True)
    validation = everything[everything.splits == "validation"].at_most()
    sure, tensors = _calibrated(
        recipe.fit(certainty, tokens.splits == "train"), tokens[tokens.splits == "validation"]
    )
    unsure = EntropyProbe(scale=_STEEPNESS, bias=-_STEEPNESS * UNSURE)
    readout = Readout(read_at="previous", probes=[unsure, sure])
    threshold = best_threshold(labels_of(validation), scores_of(validation, readout, tensors))

    test = everything[everything.splits == "test"].at_most()
    labels, scores = labels_of(test), scores_of(test, readout, tensors)
    in_answer, doubtful = test.owners < len(answers), test.entropy >= UNSURE
    figures: dict[str, Any] = {
        "threshold": round(threshold, 3),
        "train_tokens": int((everything.splits == "train").sum()),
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
                "The reference's certainty, on validation tokens of like entropy", recipe.curve
            ),
            roc_plot("epistemic, on unsure test tokens", labels[doubtful], rivals),
            reliability_plot("epistemic, on test tokens", labels, {"epistemic": scores}),
        ],
    )


def labels_of(tokens: Tokens) -> np.ndarray:
    return (tokens.entropy >= UNSURE) & (tokens.reference_entropy < SURE)


def scores_of(tokens: Tokens, readout: Readout, tensors: Mapping[str, np.ndarray]) -> np.ndarray:
    """As the server computes them."""
    scores, entropy = np.ones(len(tokens.indices)), tokens.entropy
    for probe in readout.probes:
        if isinstance(probe, Probe):
            weights = {term.layer: tensors[term.weight] for term in probe.terms()}
            value = probes.apply(weights, tokens.features) + (probe.entropy or 0) * entropy
        else:
            value = probe.scale * entropy
        scores *= expit(value + probe.bias)
    return scores


def _certainty(tokens: Tokens) -> Examples:
    """The probe learns how much surer the reference is than the model's own entropy foretells.

    Every token teaches that, while only one in fifteen has a positive label.
    """
    own, sureness = np.log(tokens.entropy), -np.log(tokens.reference_entropy + _FLOOR)
    design, train = np.c_[own, np.ones(len(own))], tokens.splits == "train"
    foretold = design @ np.linalg.lstsq(design[train], sureness[train], rcond=None)[0]
    return Examples(
        labels_of(tokens),
        tokens.splits,
        tokens.features,
        strata=tokens.entropy // _STRATUM,
        targets=(sureness - foretold).astype(np.float32),
    )


def _calibrated(weights: Weights, held: Tokens) -> tuple[Probe, dict[str, np.ndarray]]:
    """Weighs the probe against the entropy, on tokens that it did not learn from."""
    inputs = np.c_[probes.apply(weights, held.features), held.entropy].astype(float)
    centre, spread = inputs.mean(0), inputs.std(0) + 1e-9
    model = LogisticRegression(C=100).fit((inputs - centre) / spread, labels_of(held))
    scale, entropy = slopes = model.coef_[0] / spread
    first, *others = terms = [Term(weight=f"probe.reference_sure.{at}", layer=at) for at in weights]
    bias = float(model.intercept_[0] - slopes @ centre)
    probe = Probe(**dict(first), plus=others or None, entropy=float(entropy), bias=bias)
    return probe, {t.weight: (scale * weights[t.layer]).astype(np.float32) for t in terms}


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

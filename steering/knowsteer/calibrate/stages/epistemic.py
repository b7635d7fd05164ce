"""The `epistemic` readout: doubt that a larger model would not have had (Ahdritz et al., 2024)."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from knowsteer.artifacts.profile import Readout
from knowsteer.calibrate.collect.activations import Activations
from knowsteer.calibrate.collect.tokens import Tokens
from knowsteer.calibrate.fit import probes
from knowsteer.calibrate.fit.metrics import best_threshold
from knowsteer.calibrate.fit.probes import Examples
from knowsteer.calibrate.report.charts import layer_plot
from knowsteer.calibrate.stages.result import StageResult
from knowsteer_common.charts import Heatmap
from knowsteer_common.curves import reliability_plot, roc_plot
from knowsteer_common.statistics import auroc, calibration_error, mean

# Next-token entropies, in nats. The paper's narrow band would leave most natural text unscored.
UNSURE, SURE = 1.0, 0.5


def fit(
    answers: list[Activations], documents: list[Activations], layers: Sequence[int]
) -> StageResult:
    """The chance that the model is unsure, times the chance that the larger one is then sure."""
    everything = Tokens.of(answers + documents)
    tokens = everything[everything.splits != "test"].at_most()
    doubt = Examples(tokens.entropy >= UNSURE, tokens.splits, tokens.features)
    unsure = probes.fitted_factor("unsure", probes.choose("doubt", doubt, layers), doubt)
    tokens = tokens[doubt.labels]
    certainty = Examples(tokens.reference_entropy < SURE, tokens.splits, tokens.features)
    recipe = probes.choose("the reference's certainty", certainty, layers, wide=True)
    sure = probes.fitted_factor("reference_sure", recipe, certainty)

    def judged(split: str) -> tuple[Tokens, np.ndarray, np.ndarray]:
        chosen = everything[everything.splits == split].at_most()
        labels = (chosen.entropy >= UNSURE) & (chosen.reference_entropy < SURE)
        return chosen, labels, probes.product([unsure, sure], chosen.features)

    threshold = best_threshold(*judged("validation")[1:])
    test, labels, scores = judged("test")
    in_answer, doubtful = test.owners < len(answers), test.entropy >= UNSURE
    # Among unsure tokens, it is the less unsure that are more often epistemic.
    groups = {"text": (~in_answer, 1), "answers": (in_answer, 1), "unsure_tokens": (doubtful, -1)}
    figures: dict[str, Any] = {"threshold": round(threshold, 3)}
    for name, (rows, sign) in groups.items():
        if rows.any():
            figures[name] = _figures(test[rows], labels[rows], scores[rows], sign, threshold)

    rivals = {"epistemic": scores[doubtful], "low entropy": -test.entropy[doubtful]}
    return StageResult(
        readouts={"epistemic": Readout(read_at="previous", probes=[unsure.probe, sure.probe])},
        tensors=unsure.tensors | sure.tensors,
        figures={"epistemic": figures},
        charts=[
            _heatmap(everything.entropy, everything.reference_entropy),
            layer_plot("The reference's certainty, on unsure validation tokens", recipe.curve),
            roc_plot("epistemic, on unsure test tokens", labels[doubtful], rivals),
            reliability_plot("epistemic, on test tokens", labels, {"epistemic": scores}),
        ],
    )


def _figures(
    tokens: Tokens, labels: np.ndarray, scores: np.ndarray, sign: int, threshold: float
) -> dict[str, Any]:
    owners, said = tokens.owners, scores > threshold
    return {
        "auroc": auroc(labels, scores, owners),
        "baseline_auroc": auroc(labels, sign * tokens.entropy, owners),
        "precision": mean(labels[said], owners[said]),
        "recall": mean(said[labels], owners[labels]),
        "calibration_error": calibration_error(labels, scores, owners),
        "mean_score": round(float(scores.mean()), 4),
    }


def _heatmap(small: np.ndarray, large: np.ndarray) -> Heatmap:
    edges = np.linspace(0, max(small.max(), large.max()), 33)
    return Heatmap(
        title=f"Next-token entropies in nats (n = {len(small):,})",
        x_label="this model",
        y_label="the reference",
        edges=edges.tolist(),
        counts=np.histogram2d(small, large, edges)[0].astype(int).tolist(),
    )

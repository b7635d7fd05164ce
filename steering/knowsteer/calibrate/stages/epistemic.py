"""The `epistemic` readout: doubt that a larger model would not have had (Ahdritz et al., 2024)."""

from typing import Any

import numpy as np

from knowsteer.artifacts.profile import Profile, Readout
from knowsteer.calibrate.collect.reference import consult
from knowsteer.calibrate.collect.tokens import Tokens
from knowsteer.calibrate.curves import layer_plot, reliability_plot, roc_plot
from knowsteer.calibrate.datasets import Materials
from knowsteer.calibrate.fit import probes
from knowsteer.calibrate.fit.probes import Examples, Features
from knowsteer.calibrate.parts import Part
from knowsteer.calibrate.statistics import auroc, best_threshold, calibration_error, mean
from knowsteer.studies.band import band_study
from knowsteer_common.charts import Heatmap

# Next-token entropies, in nats. The paper's narrow band would leave most natural text unscored.
UNSURE, SURE = 1.0, 0.5


def fit_epistemic(materials: Materials, _profile: Profile) -> Part:
    """The chance that the model is unsure, times the chance that the larger one is then sure."""
    doubts, layers = consult(materials), materials.layers
    everything = Tokens.of([*materials.answers, *materials.documents])
    large = [*doubts.answers, *doubts.documents]

    tokens = everything[everything.splits != "test"].at_most()
    doubt = Examples(tokens.entropy >= UNSURE, tokens.splits, tokens.features)
    unsure = probes.fitted_factor("unsure", probes.choose("doubt", doubt, layers), doubt)
    tokens = tokens[doubt.labels]
    certainty = Examples(tokens.pick(large) < SURE, tokens.splits, tokens.features)
    recipe = probes.choose("the reference's certainty", certainty, layers, wide=True)
    sure = probes.fitted_factor("reference_sure", recipe, certainty)

    def served(features: Features) -> np.ndarray:
        return np.asarray(unsure.chance(features) * sure.chance(features))

    def judged(split: str) -> tuple[Tokens, np.ndarray, np.ndarray]:
        chosen = everything[everything.splits == split].at_most()
        return (
            chosen,
            (chosen.entropy >= UNSURE) & (chosen.pick(large) < SURE),
            served(chosen.features),
        )

    threshold = best_threshold(*judged("validation")[1:])
    test, labels, scores = judged("test")
    in_answer, doubtful = test.owners < len(materials.answers), test.entropy >= UNSURE
    # Among unsure tokens, it is the less unsure that are more often epistemic.
    groups = {"text": (~in_answer, 1), "answers": (in_answer, 1), "unsure_tokens": (doubtful, -1)}
    figures: dict[str, Any] = {"threshold": round(threshold, 3)}
    for name, (rows, sign) in groups.items():
        if rows.any():
            figures[name] = _figures(test[rows], labels[rows], scores[rows], sign, threshold)

    assert materials.reference
    rivals = {"epistemic": scores[doubtful], "low entropy": -test.entropy[doubtful]}
    part = Part(
        readouts={"epistemic": Readout(read_at="previous", probes=[unsure.probe, sure.probe])},
        tensors=unsure.tensors | sure.tensors,
        figures={"epistemic": figures},
        provenance={
            "reference": {
                "model": materials.reference.name,
                "revision": materials.reference.revision,
            }
        },
        charts=[
            _heatmap(everything.entropy, everything.pick(large)),
            layer_plot("The reference's certainty, on unsure validation tokens", recipe.curve),
            roc_plot("epistemic, on unsure test tokens", labels[doubtful], rivals),
            reliability_plot("epistemic, on test tokens", labels, {"epistemic": scores}),
        ],
    )
    if materials.effort.thorough:
        figures["band"], charts = band_study(materials, doubts, served)
        part.charts.extend(charts)
    return part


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

"""KEEN: the share of questions about an entity that the model answers rightly, from its name alone
(Gottesman and Geva, 2024)."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean

import numpy as np

from knowsteer.artifacts.profile import Readout
from knowsteer.calibrate import probes
from knowsteer.calibrate.activations import at_names, keen_layers
from knowsteer.calibrate.calibration import Calibration
from knowsteer.calibrate.replies import MarkedReply
from knowsteer.calibrate.stages.keen.paper import Gold, paper_table
from knowsteer.calibrate.stages.stage import (
    Headline,
    Stage,
    StageResult,
    answering,
    reading,
    unless_served,
)
from knowsteer_common.charts import DIAGONAL, Plot, Series


def fit(run: Calibration) -> StageResult:
    model, shares = run.model, shares_right(run.answers)
    read = [each for each in run.read if each.task.unit in shares]
    names = np.array([each.task.unit for each in read])
    kinds = np.array([each.task.question.type for each in read])
    gold = Gold(np.array([shares[n] for n in names]), np.array([r.task.split for r in read]), names)
    examples = probes.Examples(at_names(read), gold.shares, np.array([each.fold for each in read]))
    fitted = probes.fit_probe("keen", examples, keen_layers(model.shape.n_layers))
    probe, tensors = fitted.factor("probe.keen")
    readout, seen = Readout(read_at="entity", probes=[probe]), examples.seen

    scores = probes.served(readout, tensors, run.catalog, examples.features)
    type_means = {kind: gold.shares[seen & (kinds == kind)].mean() for kind in set(kinds[seen])}
    figures = {
        "pearson": gold.pearson(scores),
        "pearson_within_type": gold.pearson(scores, kinds),
        "type_mean_pearson": gold.pearson(np.array([type_means.get(k, 0) for k in kinds])),
        "name_length_pearson": gold.pearson(-np.array([model.name_length(n) for n in names])),
    }
    if run.effort.thorough:
        figures["paper_template"] = unless_served(lambda: paper_table(model, run.labelled, shares))
    chart = _plot(scores[~seen], gold.shares[~seen])
    return StageResult(
        readouts={"keen": readout}, tensors=tensors, figures={"keen": figures}, charts=[chart]
    )


def shares_right(answers: Sequence[MarkedReply]) -> dict[str, float]:
    """By entity. A refusal counts as wrong, and a reply that was cut off does not count."""
    grades = defaultdict(list)
    for reply in answers:
        if reply.marks.verdict != "cut_off":
            grades[reply.task.unit].append(reply.marks.verdict == "correct")
    return {name: fmean(own) for name, own in grades.items()}


def _plot(scores: np.ndarray, shares: np.ndarray) -> Plot:
    levels = np.unique(shares)
    means = [float(scores[shares == level].mean()) for level in levels]
    return Plot(
        title=f"keen on test questions (n = {len(scores):,})",
        x_label="real share of right answers",
        y_label="keen",
        series=[
            DIAGONAL,
            Series(name="questions", x=shares.tolist(), y=scores.round(3).tolist(), style="cloud"),
            Series(name="mean", x=levels.tolist(), y=means),
        ],
    )


STAGE = Stage(
    "keen",
    "keen",
    fit,
    lambda effort: [*reading(effort), *answering(effort)],
    "keen",
    [Headline("keen: Pearson", "pearson", "the type's mean", "type_mean_pearson")],
)

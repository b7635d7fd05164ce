"""KEEN: the share of questions about an entity that the model answers rightly, from its name alone
(Gottesman and Geva, 2024)."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from knowsteer.artifacts.profile import Readout
from knowsteer.calibrate.collect.activations import keen_layers
from knowsteer.calibrate.collect.model import LanguageModel
from knowsteer.calibrate.collect.quiz import Quiz
from knowsteer.calibrate.fit.descent import descend
from knowsteer.calibrate.fit.probes import Examples, linear_factor
from knowsteer.calibrate.stages.result import StageResult
from knowsteer.models.loading import best_device
from knowsteer_common.charts import DIAGONAL, Plot, Series
from knowsteer_common.errors import KnowsteerError
from knowsteer_common.statistics import Figure, correlation, estimate


@dataclass(frozen=True)
class Gold:
    """For each row: its entity's share of right answers, and the entity."""

    shares: np.ndarray
    splits: np.ndarray
    names: np.ndarray

    def pearson(self, scores: np.ndarray, strata: np.ndarray | None = None) -> Figure:
        test = self.splits == "test"
        x, y = scores[test].astype(float), self.shares[test]
        if strata is not None:
            for stratum in np.unique(strata[test]):
                rows = strata[test] == stratum
                x[rows], y[rows] = x[rows] - x[rows].mean(), y[rows] - y[rows].mean()
        return estimate(correlation(x, y), self.names[test])


def fit(model: LanguageModel, quiz: Quiz) -> StageResult:
    layers, shares = keen_layers(model.shape.n_layers), shares_right(quiz)
    names, kinds = quiz.units, quiz.types
    gold = Gold(np.array([shares[name] for name in names]), quiz.splits, names)
    for split in ("train", "validation"):
        if len(set(gold.shares[gold.splits == split])) < 2:
            raise KnowsteerError(
                f"Cannot fit keen: every entity of the {split} split has the same share of right "
                "answers. Give famous and obscure ones."
            )

    features, ranges = averaged((torch.as_tensor(quiz.at_name(n)) for n in layers), gold)
    # Centring gives the bias that the paper's probe has to learn from its features.
    theta = train(features - features[gold.splits == "train"].mean(0), gold)
    weights = {layer: (theta / each).numpy() for layer, each in zip(layers, ranges, strict=True)}
    factor = linear_factor("keen", weights, Examples(gold.shares, gold.splits, quiz.at_name))
    served = factor.chance(quiz.at_name)

    on_train = gold.splits == "train"
    type_means = {k: gold.shares[on_train & (kinds == k)].mean() for k in set(kinds[on_train])}
    figures = {
        "pearson": gold.pearson(served),
        "pearson_within_type": gold.pearson(served, kinds),
        "type_mean_pearson": gold.pearson(np.array([type_means.get(k, 0) for k in kinds])),
        "name_length_pearson": gold.pearson(-np.array([model.name_length(n) for n in names])),
    }
    test = gold.splits == "test"
    return StageResult(
        readouts={"keen": Readout(read_at="entity", probes=[factor.probe])},
        tensors=factor.tensors,
        figures={"keen": figures},
        charts=[_plot(served[test], gold.shares[test])],
    )


def shares_right(quiz: Quiz) -> dict[str, float]:
    """By entity. A refusal counts as wrong."""
    return {name: float((~quiz.wrong[quiz.units == name]).mean()) for name in set(quiz.units)}


def averaged(layers: Iterable[Tensor], gold: Gold) -> tuple[Tensor, list[Tensor]]:
    """Each layer's [rows, width] scaled to 0..1 on train, then their mean. Also each range."""
    total, ranges = torch.zeros(()), []
    for values in layers:
        low, high = values[gold.splits == "train"].aminmax(dim=0)
        ranges.append(torch.where(high > low, high - low, torch.inf))
        total = total + (values - low) / ranges[-1]
    return total / len(ranges), ranges


def train(features: Tensor, gold: Gold) -> Tensor:
    """[width] theta of sigmoid(theta . features), by squared error. Validation picks the rate."""
    x, y = features[gold.splits == "train"], torch.tensor(gold.shares[gold.splits == "train"])
    held, device = gold.splits == "validation", best_device()
    x, y, x_held = (each.float().to(device) for each in (x, y, features[held]))

    def pearson(probe: nn.Module) -> float:
        scores = probe(x_held)[:, 0].sigmoid().cpu().numpy()
        return correlation(scores, gold.shares[held])(np.ones(len(scores)))

    def attempt(step: float) -> tuple[float, Tensor]:
        torch.manual_seed(0)
        probe = nn.Linear(x.shape[1], 1, bias=False).to(device)
        merit = descend(
            probe,
            lambda rows: (probe(x[rows])[:, 0].sigmoid() - y[rows]).square().mean(),
            len(x),
            lambda: pearson(probe),
            lr=step / x.shape[1],  # Adam moves every weight at once, so wider probes go slower.
            epochs=100,
            batch=32,
        )
        return merit, probe.weight[0].cpu()

    return max(map(attempt, (0.3, 3.0)), key=lambda each: each[0])[1]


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

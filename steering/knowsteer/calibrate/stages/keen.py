"""KEEN: the share of questions about an entity that the model answers rightly, from its name alone
(Gottesman and Geva, 2024)."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from tqdm import tqdm

from knowsteer.artifacts.profile import Profile, Readout
from knowsteer.calibrate.collect.activations import name_length
from knowsteer.calibrate.collect.engine import Passage, Site, outputs
from knowsteer.calibrate.collect.labels import Labelled
from knowsteer.calibrate.collect.model import Subject
from knowsteer.calibrate.collect.quiz import Quiz, keen_layers
from knowsteer.calibrate.datasets import Materials
from knowsteer.calibrate.fit.descent import descend
from knowsteer.calibrate.fit.probes import Examples, linear_factor
from knowsteer.calibrate.parts import Part
from knowsteer.calibrate.statistics import Figure, correlation, estimate
from knowsteer_common.charts import DIAGONAL, Plot, Series
from knowsteer_common.errors import KnowsteerError

TOP_TOKENS = (200, 100, 50, 25, 10)
_SITES: dict[str, Site] = {"residual": "block", "mlp": "mlp", "attention": "attention"}
_MOST_VALUES = 2**28  # The vocabulary probe's features, which bound the subjects in its table.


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


def fit_keen(materials: Materials, _profile: Profile) -> Part:
    subject, quiz = materials.subject, materials.entity_quiz
    layers, shares = keen_layers(subject.shape.n_layers), _shares(quiz)
    names, kinds = quiz.column("entity"), quiz.column("type")
    gold = Gold(np.array([shares[name] for name in names]), quiz.column("split"), names)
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
    figures: dict[str, Any] = {
        "pearson": gold.pearson(served),
        "pearson_within_type": gold.pearson(served, kinds),
        "type_mean_pearson": gold.pearson(np.array([type_means.get(k, 0) for k in kinds])),
        "name_length_pearson": gold.pearson(-np.array([name_length(subject, n) for n in names])),
    }
    if materials.effort.thorough:
        figures["paper_template"] = _table(subject, materials.labelled, shares)
    test = gold.splits == "test"
    return Part(
        readouts={"keen": Readout(read_at="entity", probes=[factor.probe])},
        tensors=factor.tensors,
        figures={"keen": figures},
        charts=[_plot(served[test], gold.shares[test])],
    )


def _shares(quiz: Quiz) -> dict[str, float]:
    """A refusal counts as wrong."""
    rights = defaultdict(list)
    for each in quiz.graded:
        rights[each.posed.entity].append(each.right)
    return {name: sum(marks) / len(marks) for name, marks in rights.items()}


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
    held = gold.splits == "validation"
    x_held, ones = features[held], np.ones(held.sum())

    def attempt(step: float) -> tuple[float, Tensor]:
        torch.manual_seed(0)
        probe = nn.Linear(x.shape[1], 1, bias=False)
        merit = descend(
            probe,
            lambda rows: (probe(x[rows])[:, 0].sigmoid() - y[rows]).square().mean(),
            len(x),
            lambda: correlation(probe(x_held)[:, 0].sigmoid().numpy(), gold.shares[held])(ones),
            lr=step / x.shape[1],  # Adam moves every weight at once, so wider probes go slower.
            epochs=100,
            batch=32,
        )
        return merit, probe.weight[0]

    return max(map(attempt, (0.3, 3.0)), key=lambda each: each[0])[1]


def gold_of(subject: Subject, entities: Sequence[Labelled], shares: dict[str, float]) -> Gold:
    """One row for each entity, of as many as the vocabulary probe has room for."""
    most = _MOST_VALUES // len(subject.tokenizer)
    entities = entities[:: -(-len(entities) // most)]
    names = [each.entity.name for each in entities]
    splits = np.array([each.split for each in entities])
    return Gold(np.array([shares[name] for name in names]), splits, np.array(names))


def described(subject: Subject, gold: Gold, site: Site) -> Sequence[Tensor]:
    """[entities, d_model] at each of the paper's layers, on its own prompt."""
    encoded = [subject.tokenizer.encode(f"This document describes {name}") for name in gold.names]
    passages = [Passage(tokens, [len(tokens) - 1]) for tokens in encoded]
    layers = keen_layers(subject.shape.n_layers)
    return torch.cat(outputs(subject, f"Reading each {site}", passages, layers, site)).unbind(1)


def projected(subject: Subject, gold: Gold) -> Tensor:
    """[entities, vocabulary] The paper's VP features."""
    streams = described(subject, gold, "block")
    logits = (subject.packed.logits(subject.normed(x)).cpu() for x in streams)
    return averaged(logits, gold)[0].clone()


def _table(
    subject: Subject, entities: Sequence[Labelled], shares: dict[str, float]
) -> dict[str, Figure]:
    """The paper's probes, on its own prompt."""
    gold = gold_of(subject, entities, shares)
    read = {name: described(subject, gold, site) for name, site in _SITES.items()}

    def measured(features: Tensor) -> tuple[Tensor, Figure]:
        theta = train(features, gold)
        scores, test = (features @ theta).sigmoid().numpy(), gold.splits == "test"
        figure = gold.pearson(scores)
        if "value" in figure:
            figure["slope"] = round(float(np.polyfit(gold.shares[test], scores[test], 1)[0]), 3)
        progress.update()
        return theta, figure

    with tqdm(desc="Fitting KEEN", total=len(read) + 1 + len(TOP_TOKENS)) as progress:
        figures = {name: measured(averaged(values, gold)[0])[1] for name, values in read.items()}
        vocabulary = projected(subject, gold)
        theta, figures["vp"] = measured(vocabulary)
        for k in TOP_TOKENS:
            figures[f"vp_{k}"] = measured(vocabulary[:, theta.abs().topk(k).indices])[1]
    return figures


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

"""KEEN's probes as Gottesman and Geva (2024) fit them, on the paper's own prompt."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from tqdm import tqdm

from knowsteer.calibrate.activations import keen_layers
from knowsteer.calibrate.engine.batch import Site, Snippet
from knowsteer.calibrate.labels import Labelled
from knowsteer.calibrate.model import LanguageModel
from knowsteer.calibrate.protocols import descend
from knowsteer.models.loading import best_device
from knowsteer_common.statistics import Figure, correlation, estimate

TOP_TOKENS = (200, 100, 50, 25, 10)
_SITES: dict[str, Site] = {"residual": "block", "mlp": "mlp", "attention": "attention"}
_MOST_VALUES = 2**28  # The vocabulary probe's features, which bound the entities in its table.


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


def gold_of(model: LanguageModel, entities: Sequence[Labelled], shares: dict[str, float]) -> Gold:
    """One row for each entity, of as many as the vocabulary probe has room for."""
    entities = [each for each in entities if each.entity.name in shares]
    entities = entities[:: math.ceil(len(entities) / (_MOST_VALUES // len(model.tokenizer)))]
    names = [each.entity.name for each in entities]
    splits = np.array([each.split for each in entities])
    return Gold(np.array([shares[name] for name in names]), splits, np.array(names))


def _described(model: LanguageModel, gold: Gold, site: Site) -> Sequence[Tensor]:
    """[entities, d_model] at each of the paper's layers."""
    encoded = [model.tokenizer.encode(f"This document describes {name}") for name in gold.names]
    snippets = [Snippet.read_from(tokens, -1) for tokens in encoded]
    layers = keen_layers(model.shape.n_layers)
    return model.streams(f"Reading each {site}", snippets, layers, site).unbind(1)


class VocabularyProbes:
    """The paper's VP probe, which reads every token's logit, and VP-k, which reads its top k."""

    def __init__(self, model: LanguageModel, gold: Gold) -> None:
        logits = (model.engine.logit_lens(x).cpu() for x in _described(model, gold, "block"))
        self.features = averaged(logits, gold)[0].clone()  # [entities, vocabulary]
        whole = train(self.features, gold)
        self.tokens = whole.abs().argsort(descending=True)  # Those that matter most come first.
        self.weights = {
            k: train(self.features[:, self.tokens[:k]], gold)
            for k in tqdm(TOP_TOKENS, "Fitting VP-k")
        }
        self.scores = {"all": (self.features @ whole).sigmoid().numpy()}
        for k, theta in self.weights.items():
            self.scores[str(k)] = (self.features[:, self.tokens[:k]] @ theta).sigmoid().numpy()


def paper_table(
    model: LanguageModel, entities: Sequence[Labelled], shares: dict[str, float]
) -> dict[str, Figure]:
    gold, scores = gold_of(model, entities, shares), {}
    for name, site in _SITES.items():
        features = averaged(_described(model, gold, site), gold)[0]
        scores[name] = (features @ train(features, gold)).sigmoid().numpy()
    for k, values in VocabularyProbes(model, gold).scores.items():
        scores["vp" if k == "all" else f"vp_{k}"] = values

    figures, test = (
        {name: gold.pearson(each) for name, each in scores.items()},
        gold.splits == "test",
    )
    for name, figure in figures.items():
        if "value" in figure:
            figure["slope"] = round(
                float(np.polyfit(gold.shares[test], scores[name][test], 1)[0]), 3
            )
    return figures

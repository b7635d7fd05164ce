"""KEEN's probes as Gottesman and Geva (2024) fit them, on the paper's own prompt."""

import math
from collections.abc import Sequence

import numpy as np
from torch import Tensor
from tqdm import tqdm

from knowsteer.calibrate.collect.activations import keen_layers
from knowsteer.calibrate.collect.batch import Passage, Site
from knowsteer.calibrate.collect.model import LanguageModel
from knowsteer.calibrate.data.labelled import Labelled
from knowsteer.calibrate.stages.keen import Gold, averaged, train
from knowsteer_common.statistics import Figure

TOP_TOKENS = (200, 100, 50, 25, 10)
_SITES: dict[str, Site] = {"residual": "block", "mlp": "mlp", "attention": "attention"}
_MOST_VALUES = 2**28  # The vocabulary probe's features, which bound the entities in its table.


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
    passages = [Passage.read_from(tokens, -1) for tokens in encoded]
    layers = keen_layers(model.shape.n_layers)
    return model.streams(f"Reading each {site}", passages, layers, site).unbind(1)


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

"""Known against unknown entities, as seen at a name's last token in a question."""

from collections.abc import Sequence

import numpy as np
import torch

from knowsteer.calibrate.collect.activations import Observed
from knowsteer.calibrate.fit.probes import Examples
from knowsteer_common.errors import KnowsteerError


def name_examples(questions: Sequence[Observed]) -> Examples:
    """One row for each question. The label is whether its entity is known."""
    pairs = [(each, each.asked) for each in questions if each.asked]
    return Examples(
        labels=np.array([asked.about.known for _, asked in pairs], bool),
        splits=np.array([each.split for each, _ in pairs]),
        features=lambda layer: torch.stack([o.at(layer, q.name_end) for o, q in pairs]).numpy(),
        strata=np.array([asked.about.entity.type for _, asked in pairs]),
        units=np.array([asked.about.entity.name for _, asked in pairs]),
    )


def mean_difference(examples: Examples, layer: int) -> np.ndarray:
    """[d_model] Positives less negatives, on train.

    It is taken within each stratum, or it would point from one entity type to another.
    """
    features, train = examples.features(layer), examples.splits == "train"
    assert examples.strata is not None
    weighted = []
    for stratum in np.unique(examples.strata):
        rows = train & (examples.strata == stratum)
        yes, no = features[rows & examples.labels], features[rows & ~examples.labels]
        if len(yes) and len(no):
            weighted.append((yes.mean(0) - no.mean(0)) / (1 / len(yes) + 1 / len(no)))
    if not weighted:
        raise KnowsteerError(
            "No entity type has both known and unknown entities. Give famous and obscure ones."
        )
    return np.asarray(np.sum(weighted, axis=0))

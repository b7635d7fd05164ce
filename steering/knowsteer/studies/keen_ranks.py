"""What KEEN's few tokens do for well-known and for unknown names (Gottesman and Geva, 2024)."""

from typing import Any

import numpy as np
from scipy.stats import mannwhitneyu

from knowsteer.calibrate.stages.keen.paper import TOP_TOKENS, VocabularyProbes, gold_of
from knowsteer.studies.lab import Lab, Result, bar, mean_of
from knowsteer_common.charts import Bars, Plot, Series
from knowsteer_common.errors import KnowsteerError

_RANKED = 50


def run(lab: Lab) -> Result:
    shares = {each.entity.name: each.n_right / len(each.attributes) for each in lab.labelled}
    gold = gold_of(lab.model, lab.labelled, shares)
    for split in ("train", "validation", "test"):
        if not {0, 1} <= set(gold.shares[gold.splits == split]):
            raise KnowsteerError(
                f"The {split} split needs entities with every attribute right, and with none. "
                "Give more --entities, both famous and obscure."
            )
    probes = VocabularyProbes(lab.model, gold)
    pearson = {k: gold.pearson(scores) for k, scores in probes.scores.items()}

    tokens, weights = probes.tokens[:_RANKED], probes.weights[_RANKED]
    signs = {"negative": weights < 0, "positive": weights >= 0}
    if not all(sign.any() for sign in signs.values()):
        raise KnowsteerError(f"The weights of the top {_RANKED} tokens all have one sign.")
    differences = {}
    for name, share in (("well_known", 1), ("unknown", 0)):
        rows = probes.features[(gold.splits == "test") & (gold.shares == share)]
        ranks = rows.argsort(descending=True).argsort()[:, tokens].numpy()
        negative, positive = (np.median(ranks[:, sign.numpy()], 1) for sign in signs.values())
        differences[name] = negative - positive
    means = {name: mean_of(values) for name, values in differences.items()}
    figures: dict[str, Any] = {
        "median_rank_difference": means,
        "p": float(mannwhitneyu(*differences.values(), alternative="greater").pvalue),
        "pearson": pearson,
        "tokens": {
            name: [lab.model.tokenizer.decode([t]) for t in tokens[sign].tolist()]
            for name, sign in signs.items()
        },
    }
    bars = [bar(name.replace("_", "-"), "test names", each) for name, each in means.items()]
    ks, values = sorted(TOP_TOKENS), {k: each.get("value", np.nan) for k, each in pearson.items()}
    series = [
        Series(name="the top k", x=[*ks], y=[values[str(k)] for k in ks]),
        Series(name="every token", x=[0, ks[-1]], y=[values["all"]] * 2, style="guide"),
    ]
    ranks_title = "The negative tokens' median rank less the positive tokens'"
    curve_title = "Correlation with the share of right attributes"
    return figures, [
        Bars(title=ranks_title, y_label="mean over names", bars=bars, shares=False),
        Plot(title=curve_title, x_label="k", y_label="Pearson", series=series),
    ]

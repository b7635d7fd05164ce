"""What KEEN's few tokens do for well-known and for unknown names (Gottesman and Geva, 2024)."""

from typing import Any

import numpy as np
from scipy.stats import mannwhitneyu
from tqdm import tqdm

from knowsteer.calibrate.stages.keen import TOP_TOKENS, gold_of, projected, train
from knowsteer.studies.lab import Lab, Result, bar, mean_of
from knowsteer_common.charts import Bars, Plot, Series
from knowsteer_common.errors import KnowsteerError

_RANKED = 50


def run(lab: Lab) -> Result:
    shares = {each.entity.name: each.n_right / len(each.attributes) for each in lab.labelled}
    gold = gold_of(lab.subject, lab.labelled, shares)
    for split in ("train", "validation", "test"):
        if not {0, 1} <= set(gold.shares[gold.splits == split]):
            raise KnowsteerError(
                f"The {split} split needs entities with every attribute right, and with none. "
                "Give more --entities, both famous and obscure."
            )
    features = projected(lab.subject, gold)
    whole = train(features, gold)
    columns = {k: whole.abs().argsort(descending=True)[:k] for k in TOP_TOKENS}
    weights = {k: train(features[:, own], gold) for k, own in tqdm(columns.items(), "Fitting")}
    by_k = {
        k: gold.pearson((features[:, columns[k]] @ weights[k]).sigmoid().numpy()) for k in columns
    }
    pearson = {"all": gold.pearson((features @ whole).sigmoid().numpy())}

    signs = {"negative": weights[_RANKED] < 0, "positive": weights[_RANKED] >= 0}
    if not all(sign.any() for sign in signs.values()):
        raise KnowsteerError(f"The weights of the top {_RANKED} tokens all have one sign.")
    differences = {}
    for name, share in (("well_known", 1), ("unknown", 0)):
        rows = features[(gold.splits == "test") & (gold.shares == share)]
        ranks = rows.argsort(descending=True).argsort()[:, columns[_RANKED]].numpy()
        negative, positive = (np.median(ranks[:, sign.numpy()], 1) for sign in signs.values())
        differences[name] = negative - positive
    means = {name: mean_of(values) for name, values in differences.items()}
    figures: dict[str, Any] = {
        "median_rank_difference": means,
        "p": float(mannwhitneyu(*differences.values(), alternative="greater").pvalue),
        "pearson": pearson | {str(k): figure for k, figure in by_k.items()},
        "tokens": {
            name: [lab.subject.tokenizer.decode([t]) for t in columns[_RANKED][sign].tolist()]
            for name, sign in signs.items()
        },
    }
    bars = [bar(name.replace("_", "-"), "test names", each) for name, each in means.items()]
    ks, nan = sorted(by_k), float("nan")
    series = [
        Series(name="the top k", x=[*ks], y=[by_k[k].get("value", nan) for k in ks]),
        Series(
            name="every token",
            x=[0, ks[-1]],
            y=[pearson["all"].get("value", nan)] * 2,
            style="guide",
        ),
    ]
    title = "The negative tokens' median rank less the positive tokens'"
    return figures, [
        Bars(title=title, y_label="mean over names", bars=bars, shares=False),
        Plot(
            title="Correlation with the share of right attributes",
            x_label="k",
            y_label="Pearson",
            series=series,
        ),
    ]

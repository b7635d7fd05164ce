"""A probe's merit by layer, and a latent's dashboard: what it promotes, and where it fires most."""

import heapq
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from knowsteer.artifacts.sae import Sae
from knowsteer.calibrate.engine.batch import Snippet
from knowsteer.calibrate.engine.local import NeedsWeights
from knowsteer.calibrate.model import LanguageModel
from knowsteer_common.charts import Plot, Series, Table
from knowsteer_common.curves import reliability_plot, roc_plot

_SHOWN, _CONTEXT_TOKENS = 10, 12


def layer_plot(title: str, curve: Mapping[int, float]) -> Plot:
    series = Series(name="a probe on this layer", x=[*curve], y=[*curve.values()])
    return Plot(title=title, x_label="layer", y_label="AUROC", series=[series])


def score_plots(
    title: str,
    labels: np.ndarray,
    scores: Mapping[str, np.ndarray],
    rows: np.ndarray | slice = slice(None),
) -> list[Plot]:
    """The first score is the served one, and the others are its baselines."""
    served, *_ = shown = [(name.replace("_", " "), x[rows]) for name, x in scores.items()]
    return [
        roc_plot(title, labels[rows], dict(shown)),
        reliability_plot(title, labels[rows], dict([served])),
    ]


def promoted(model: LanguageModel, direction: Tensor) -> list[str]:
    """The tokens with the largest logits, were the stream this direction."""
    hidden = model.engine.normed(torch.stack([direction, 0 * direction]))
    logits = model.engine.packed.logits(hidden[:1] - hidden[1:])[0]  # Less any bias of the norm.
    return [model.tokenizer.decode([token]) for token in logits.topk(_SHOWN).indices.tolist()]


def dashboard(
    title: str, model: LanguageModel, sae: Sae, latent: int, snippets: Sequence[Snippet]
) -> Table:
    captures = model.capture("Finding examples", snippets, [sae.layer])
    peaks = (sae.encode(each.stream[:, 0], [latent])[:, 0].max(0) for each in captures)
    found = (
        (float(peak.values), snippet.tokens[: snippet.positions[int(peak.indices)] + 1])
        for peak, snippet in zip(peaks, snippets, strict=True)
    )
    examples = [
        [f"{value:.3g}", model.text(tokens[-_CONTEXT_TOKENS:-1]), model.text(tokens[-1:])]
        for value, tokens in heapq.nlargest(_SHOWN, found)
        if value > 0
    ]
    try:
        tokens = ", ".join(map(repr, promoted(model, sae.decoder[sae.row(latent)])))
        effect = f"It promotes {tokens}"
    except NeedsWeights as reason:
        effect = f"The logit lens is skipped. {reason}"
    return Table(
        title=f"{title}. {effect}",
        columns=["Activation", "After", "On the token"],
        rows=examples,
    )

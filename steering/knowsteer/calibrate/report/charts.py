"""A probe's merit by layer, and a latent's dashboard: what it promotes, and where it fires most."""

import heapq
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from knowsteer.artifacts.sae import Sae
from knowsteer.calibrate.collect.batch import Passage
from knowsteer.calibrate.collect.engine import Opaque
from knowsteer.calibrate.collect.model import LanguageModel
from knowsteer_common.charts import Plot, Series, Table

_SHOWN, _CONTEXT_TOKENS = 10, 12


def layer_plot(title: str, curve: Mapping[int, float]) -> Plot:
    series = Series(name="a probe on this layer", x=[*curve], y=[*curve.values()])
    return Plot(title=title, x_label="layer", y_label="AUROC", series=[series])


def promoted(model: LanguageModel, direction: Tensor) -> list[str]:
    """The tokens with the largest logits, were the stream this direction."""
    hidden = model.engine.normed(torch.stack([direction, 0 * direction]))
    logits = model.engine.packed.logits(hidden[:1] - hidden[1:])[0]  # Less any bias of the norm.
    return [model.tokenizer.decode([token]) for token in logits.topk(_SHOWN).indices.tolist()]


def dashboard(
    title: str, model: LanguageModel, sae: Sae, latent: int, passages: Sequence[Passage]
) -> Table:
    captures = model.capture("Finding examples", passages, [sae.layer])
    peaks = (sae.encode(each.stream[:, 0], [latent])[:, 0].max(0) for each in captures)
    found = (
        (float(peak.values), passage.tokens[: passage.positions[int(peak.indices)] + 1])
        for peak, passage in zip(peaks, passages, strict=True)
    )
    examples = [
        [f"{value:.3g}", model.text(tokens[-_CONTEXT_TOKENS:-1]), model.text(tokens[-1:])]
        for value, tokens in heapq.nlargest(_SHOWN, found)
        if value > 0
    ]
    try:
        tokens = ", ".join(map(repr, promoted(model, sae.decoder[sae.row(latent)])))
        effect = f"It promotes {tokens}"
    except Opaque as reason:
        effect = f"The logit lens is skipped. {reason}"
    return Table(
        title=f"{title}. {effect}",
        columns=["Activation", "After", "On the token"],
        rows=examples,
    )

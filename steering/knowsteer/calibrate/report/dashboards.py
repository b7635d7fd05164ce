"""What a latent stands for: the tokens that it promotes, and where it fires most."""

import heapq
from collections.abc import Sequence

import torch
from torch import Tensor

from knowsteer.artifacts.sae import Sae
from knowsteer.calibrate.collect.engine import Passage, outputs
from knowsteer.calibrate.collect.model import Subject
from knowsteer_common.charts import Table

_SHOWN, _CONTEXT_TOKENS = 10, 12


def promoted(subject: Subject, direction: Tensor) -> list[str]:
    """The tokens with the largest logits, were the stream this direction."""
    hidden = subject.normed(torch.stack([direction, 0 * direction]))
    logits = subject.packed.logits(hidden[:1] - hidden[1:])[0]  # Less any bias of the norm.
    return [subject.tokenizer.decode([token]) for token in logits.topk(_SHOWN).indices.tolist()]


def dashboard(
    title: str, subject: Subject, sae: Sae, latent: int, passages: Sequence[Passage]
) -> Table:
    streams = outputs(subject, "Finding examples", passages, [sae.layer])
    peaks = (sae.encode(stream[:, 0], [latent])[:, 0].max(0) for stream in streams)
    found = (
        (float(peak.values), passage.tokens[: passage.positions[int(peak.indices)] + 1])
        for peak, passage in zip(peaks, passages, strict=True)
    )
    examples = [
        [f"{value:.3g}", subject.text(tokens[-_CONTEXT_TOKENS:-1]), subject.text(tokens[-1:])]
        for value, tokens in heapq.nlargest(_SHOWN, found)
        if value > 0
    ]
    tokens = ", ".join(map(repr, promoted(subject, sae.decoder[sae.row(latent)])))
    return Table(
        title=f"{title}. It promotes {tokens}",
        columns=["Activation", "After", "On the token"],
        rows=examples,
    )

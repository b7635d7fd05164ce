"""One dose for all of an SAE's latents."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import cycle

import numpy as np
import torch
from torch import Tensor

from knowsteer.artifacts.sae import Sae
from knowsteer.calibrate.engine.batch import Snippet
from knowsteer.calibrate.engine.local import Captured
from knowsteer.calibrate.model import LanguageModel
from knowsteer.steering.plan import Action

_DOSES = (0.1, 0.15, 0.2, 0.25, 0.3, 0.4, 0.5)  # As shares of the stream's length.
_DOSED_LATENTS, _DOSED_TOKENS = 32, 32
MOST_LOSS = 0.5  # In nats a token: how much worse a dose may make the model at predicting text.


def fit_dose(
    model: LanguageModel, sae: Sae, latents: Sequence[int], documents: Sequence[Snippet]
) -> dict[str, float]:
    """The longest push, on every token, that leaves the model fluent under nine latents in ten."""
    drawn = np.random.default_rng(0).permutation(latents)[:_DOSED_LATENTS]
    vectors = torch.nn.functional.normalize(sae.decoder[drawn]).numpy()
    openings = zip(vectors, cycle(documents), strict=False)
    snippets = [Snippet.read_from(p.tokens[:_DOSED_TOKENS], 1) for _, p in openings]
    plain = model.capture("Dosing latents", snippets, [sae.layer], predictions=True)
    length = float(torch.cat([each.stream[:, 0] for each in plain]).norm(dim=1).median())

    def added_loss(alpha: float) -> float:
        steered = [
            replace(snippet, steering=[Action({}, "add", vector, alpha, (sae.layer,), 0, None)])
            for snippet, vector in zip(snippets, vectors, strict=True)
        ]
        pairs = zip(model.capture("Dosing", steered, [], predictions=True), plain, strict=True)
        return float(np.quantile([(losses_of([a]) - losses_of([b])).mean() for a, b in pairs], 0.9))

    best: dict[str, float] = {}
    for share in _DOSES:
        added = added_loss(alpha := float(f"{share * length:.3g}"))
        if best and added > MOST_LOSS:
            break
        best = {"alpha": alpha, "share_of_norm": share, "added_loss": round(added, 3)}
    return best


def losses_of(captures: Sequence[Captured]) -> Tensor:
    return -torch.cat([each.logprobs[:-1] for each in captures])

"""What a user needs to know of an SAE: how well it fits, and the dose of its latents."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import cycle
from typing import Any

import numpy as np
import torch
from torch import Tensor

from knowsteer.artifacts.sae import Sae
from knowsteer.calibrate.engine.batch import Snippet, hooked
from knowsteer.calibrate.engine.local import Captured
from knowsteer.calibrate.model import LanguageModel
from knowsteer.steering.plan import Action
from knowsteer_common.statistics import Figure, estimate, mean, rate

_DOSES = (0.1, 0.15, 0.2, 0.25, 0.3, 0.4, 0.5)  # As shares of the stream's length.
_DOSED_LATENTS, _DOSED_TOKENS = 32, 32
MOST_LOSS = 0.5  # In nats a token: how much worse a dose may make the model at predicting text.


def usage(sae: Sae, streams: Sequence[Tensor]) -> tuple[list[int], dict[str, Any]]:
    """The latents that fire anywhere in these [tokens, d_model], and figures of that."""
    counts = torch.zeros(sae.n_latents)
    for stream in streams:
        counts += sae.encode(stream).count_nonzero(0)
    alive, n_tokens = counts.nonzero()[:, 0].tolist(), sum(map(len, streams))
    return alive, {
        "dead_latents": rate(sae.n_latents - len(alive), sae.n_latents) | {"tokens": n_tokens},
        "active_latents": round(float(counts.sum()) / n_tokens, 1),
    }


def explained_variance(model: LanguageModel, sae: Sae, documents: Sequence[Snippet]) -> Figure:
    captures = model.capture(f"Reading text at layer {sae.layer}", documents, [sae.layer])
    stream = torch.cat([each.stream[:, 0] for each in captures])
    errors = torch.cat([(x - sae.rebuild(x)).square().sum(1) for x in stream.split(256)]).numpy()
    spread = (stream - stream.mean(0)).square().sum(1).numpy()
    owners = np.repeat(np.arange(len(documents)), [len(each.stream) for each in captures])
    return estimate(lambda weights: 1 - weights @ errors / (weights @ spread), owners)


def loss_recovered(model: LanguageModel, sae: Sae, documents: Sequence[Snippet]) -> dict[str, Any]:
    """Of the loss that zeroing the stream adds, the share that the SAE's rebuilt stream removes."""
    edits = {"plain": lambda x: x, "rebuilt": sae.rebuild, "zeroed": torch.zeros_like}

    def losses(name: str) -> np.ndarray:
        def edit(_layer: int, stream: Tensor) -> None:
            stream[1:] = edits[name](stream[1:].float().cpu())  # The first token is a sink.

        def work(snippets: Sequence[Snippet]) -> list[Tensor]:
            with hooked(model.engine.module, [sae.layer], "block", edit):
                return [_losses(model.engine.capture(snippets, [], predictions=True))]

        found = model.cache.map(
            f"The loss with the stream {name}",
            work,
            documents,
            settings=[name, sae.layer, sae.encoder.numpy()],
            batch=1,
            order=Snippet.order,
        )
        return torch.cat(found).numpy()

    plain, rebuilt, zeroed = found = [*map(losses, edits)]
    owners = np.repeat(np.arange(len(documents)), [len(p.positions) - 1 for p in documents])
    return {
        "share": estimate(lambda w: w @ (zeroed - rebuilt) / (w @ (zeroed - plain)), owners),
        "nats": {name: mean(each, owners) for name, each in zip(edits, found, strict=True)},
    }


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
        return float(np.quantile([(_losses([a]) - _losses([b])).mean() for a, b in pairs], 0.9))

    best: dict[str, float] = {}
    for share in _DOSES:
        added = added_loss(alpha := float(f"{share * length:.3g}"))
        if best and added > MOST_LOSS:
            break
        best = {"alpha": alpha, "share_of_norm": share, "added_loss": round(added, 3)}
    return best


def _losses(captures: Sequence[Captured]) -> Tensor:
    return -torch.cat([each.logprobs[:-1] for each in captures])

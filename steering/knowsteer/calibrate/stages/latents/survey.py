"""What a user needs to know of an SAE: how well it fits, and how many of its latents fire."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from knowsteer.artifacts.sae import Sae
from knowsteer.calibrate.engine.batch import Snippet, hooked
from knowsteer.calibrate.model import LanguageModel
from knowsteer.calibrate.stages.latent_dose import losses_of
from knowsteer_common.statistics import Figure, estimate, mean, rate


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
                return [losses_of(model.engine.capture(snippets, [], predictions=True))]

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

"""What a user needs to know of an SAE: how well it fits, what its latents mean, and their dose."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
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

_PEAKS, _LABEL_TOKENS, _EXAMPLES = 10, 3, 3
_BEFORE, _AFTER = 8, 2  # An example's tokens, around the one on which the latent fires.
_DOSES = (0.1, 0.15, 0.2, 0.25, 0.3, 0.4, 0.5)  # As shares of the stream's length.
_DOSED_LATENTS, _DOSED_TOKENS = 12, 48
MOST_LOSS = 0.5  # In nats a token: how much worse a dose may make the model at predicting text.


@dataclass(frozen=True)
class Survey:
    """For each latent, the snippets in which it fires most."""

    model: LanguageModel
    snippets: Sequence[Snippet]
    peaks: Tensor  # [_PEAKS, latents], highest first.
    places: Tensor  # [2, _PEAKS, latents] The snippet's index, and the position in it.
    n_tokens: int
    active: float  # Latents a token.

    @staticmethod
    def of(model: LanguageModel, sae: Sae, snippets: Sequence[Snippet]) -> "Survey":
        peaks, n_fired = torch.zeros(_PEAKS, sae.n_latents), 0
        places = torch.zeros(2, _PEAKS, sae.n_latents, dtype=torch.long)
        for index, capture in enumerate(model.capture("Finding examples", snippets, [sae.layer])):
            fired = sae.encode(capture.stream[:, 0])
            values, rows = fired.max(0)
            at = torch.tensor(snippets[index].positions)[rows]
            own = torch.stack([torch.full_like(at, index), at])[:, None]
            peaks, kept = torch.cat([peaks, values[None]]).topk(_PEAKS, 0)
            places = torch.cat([places, own], 1).gather(1, kept.expand(2, -1, -1))
            n_fired += int(fired.count_nonzero())
        n_tokens = sum(len(snippet.positions) for snippet in snippets)
        return Survey(model, snippets, peaks, places, n_tokens, n_fired / n_tokens)

    @property
    def alive(self) -> list[int]:
        return self.peaks[0].nonzero()[:, 0].tolist()

    def figures(self) -> dict[str, Any]:
        n_latents = self.peaks.shape[1]
        dead = rate(n_latents - len(self.alive), n_latents) | {"tokens": self.n_tokens}
        return {"dead_latents": dead, "active_latents": round(self.active, 1)}

    def label(self, latent: int) -> str:
        """The tokens on which it most often peaks."""
        pieces = (self._text(tokens[at : at + 1]) for tokens, at in self._found(latent))
        counts = Counter(piece.strip() or repr(piece) for piece in pieces)
        return " | ".join(piece for piece, _ in counts.most_common(_LABEL_TOKENS))

    def examples(self, latent: int) -> list[str]:
        """The token on which it fires is in «guillemets»."""
        return [
            f"{self._text(tokens[max(at - _BEFORE, 0) : at])}«{self._text(tokens[at : at + 1])}»"
            f"{self._text(tokens[at + 1 : at + 1 + _AFTER])}"
            for tokens, at in self._found(latent)[:_EXAMPLES]
        ]

    def _found(self, latent: int) -> list[tuple[list[int], int]]:
        places = self.places[:, self.peaks[:, latent] > 0, latent].T.tolist()
        return [(self.snippets[index].tokens, at) for index, at in places]

    def _text(self, tokens: list[int]) -> str:
        return str(self.model.tokenizer.decode(tokens))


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
    """The longest push, on every token, that leaves the model fluent under the median latent."""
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
        return float(np.median([(_losses([a]) - _losses([b])).mean() for a, b in pairs]))

    best: dict[str, float] = {}
    for share in _DOSES:
        added = added_loss(alpha := float(f"{share * length:.3g}"))
        if best and added > MOST_LOSS:
            break
        best = {"alpha": alpha, "share_of_norm": share, "added_loss": round(added, 3)}
    return best


def _losses(captures: Sequence[Captured]) -> Tensor:
    return -torch.cat([each.logprobs[:-1] for each in captures])

"""Directions and latents whose removal might stop a model from declining (Arditi et al., 2024)."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from knowsteer.artifacts.sae import Sae
from knowsteer.calibrate.directions import clear_of, sink_span, unit
from knowsteer.calibrate.engine.batch import Snippet
from knowsteer.calibrate.model import LanguageModel
from knowsteer.calibrate.replies import MarkedReply

_DEPTH, _SINK_RANK, _LATENTS_TRIED = 0.8, 4, 8


@dataclass(frozen=True, eq=False)
class Candidate:
    vector: np.ndarray  # Of unit length.
    layer: int
    method: str
    latent: tuple[str, int] | None = None  # Its SAE's source, and its index.


class Contrast:
    """The stream on refused and on answered prompts, at the template's tokens after the message."""

    def __init__(
        self, model: LanguageModel, refused: Sequence[MarkedReply], answered: Sequence[MarkedReply]
    ) -> None:
        self._model, self._groups = model, (refused, answered)
        layouts = [each.prompt.layout for each in (*refused, *answered)]
        self._n_tokens = min(layout.n_tokens - layout.prompt_end for layout in layouts)
        self.sink = sink_span(model, refused[0].prompt.tokens[0], _SINK_RANK)

    def _streams(self, layers: Sequence[int]) -> list[list[Tensor]]:
        """For each of the two groups and each of its prompts: [tokens, layers, d_model]."""
        snippets = [
            [Snippet.read_from(each.prompt.tokens, -self._n_tokens) for each in group]
            for group in self._groups
        ]
        title = "Reading refused and answered prompts"
        return [[c.stream for c in self._model.capture(title, own, layers)] for own in snippets]

    def mean_differences(self, step: int) -> list[Candidate]:
        """The top layers are left out: there, a direction only suppresses a refusal's words."""
        layers = range(max(int(_DEPTH * self._model.shape.n_layers), 1))[::-step][::-1]
        refused, answered = (
            np.asarray(sum(each.numpy() for each in group)) / len(group)
            for group in self._streams(layers)
        )
        found = []
        for token, index in np.ndindex(refused.shape[:2]):
            method = f"mean difference at token {token - self._n_tokens}"
            usual = answered[token, index]
            difference = refused[token, index] - usual
            # Zero is not neutral. Without the answered mean, it is where answered prompts lie.
            for name, spared in ((method, []), (f"{method}, less the answered mean", [usual])):
                if difference.any():
                    found.append(
                        Candidate(clear_of(difference, self.sink + spared), layers[index], name)
                    )
        return found

    def latents(self, source: str, sae: Sae) -> list[Candidate]:
        """Those that write the most on refused prompts, over what they write on answered ones."""
        refused, answered = (
            torch.stack([sae.encode(each[:, 0]).mean(0) for each in group]).mean(0)
            for group in self._streams([sae.layer])
        )
        gaps = (refused - answered) * sae.decoder.norm(dim=1)
        rows = [
            row for row in gaps.argsort(descending=True)[:_LATENTS_TRIED].tolist() if gaps[row] > 0
        ]
        return [
            Candidate(unit(sae.decoder[row].numpy()), sae.layer, "latent", (source, row))
            for row in rows
        ]

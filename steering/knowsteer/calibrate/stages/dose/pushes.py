"""Candidate directions to dose, each with where it is added."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from knowsteer.artifacts.catalog import Catalog
from knowsteer.artifacts.profile import Latent
from knowsteer.calibrate.activations import OnTask, middle_layers, name_examples
from knowsteer.calibrate.directions import clear_of, mean_difference, sink_span, unit
from knowsteer.calibrate.engine.batch import Snippet
from knowsteer.calibrate.model import LaidOut, LanguageModel
from knowsteer.calibrate.probes import PENALTIES, VALIDATION
from knowsteer.steering.plan import Action, random_direction
from knowsteer_common.spec import Position

_RANDOM_DIRECTIONS, _SINK_RANK, _NORM_PROMPTS = 10, 2, 128


@dataclass(frozen=True)
class Push:
    """A direction to add, with where and how much. It is a condition."""

    vector: np.ndarray  # Of unit length.
    layer: int
    at: Position
    method: str
    of: Latent | None = None
    controls: Sequence[np.ndarray] = ()  # Random latents of the same SAE.
    alpha: float = 0

    def __call__(self, _number: int, prompt: LaidOut) -> list[Action]:
        start = prompt.layout.prompt_end if self.at == "prompt_end" else prompt.name_end
        end = start + 1 if self.at == "entity" else len(prompt.tokens)
        return [Action({}, "add", self.vector, self.alpha, (self.layer,), start, end)]

    def control(self, number: int, prompt: LaidOut) -> list[Action]:
        """The same push along a random latent, or else a random direction."""
        if self.controls:
            vector = self.controls[number % len(self.controls)]
        else:
            vector = random_direction(number % _RANDOM_DIRECTIONS, len(self.vector))
        return replace(self, vector=vector)(number, prompt)


def from_activations(model: LanguageModel, questions: Sequence[OnTask]) -> list[Push]:
    """From known to unknown, at each middle layer: two mean differences, and a probe."""
    names, found = name_examples(questions), []
    names, train = replace(names, labels=~names.labels), names.seen & (names.folds != VALIDATION)
    sink = sink_span(model, questions[0].prompt.tokens[0], _SINK_RANK)
    for layer in middle_layers(model.shape.n_layers):
        at_end = np.stack([q.onward(layer, q.prompt.layout.prompt_end).mean(0) for q in questions])
        at_name = mean_difference(names, names.features(layer), train)
        found += [
            Push(at_name, layer, "entity_onward", "mean difference"),
            Push(mean_difference(names, at_end, train), layer, "prompt_end", "mean difference"),
            Push(names.learn(at_end, train, PENALTIES[1]), layer, "prompt_end", "probe"),
        ]
    return [replace(push, vector=clear_of(push.vector, sink)) for push in found]


def from_latent(catalog: Catalog, name: str) -> list[Push]:
    """A profile's latent at each position, if the profile has it."""
    direction = catalog.profile.manifest.directions.get(name)
    if not direction or not direction.of:
        return []
    sae, rows = catalog.saes[direction.of.sae], catalog.profile.manifest.saes[direction.of.sae]
    controls = [unit(sae.decoder[sae.row(latent)].numpy()) for latent in rows.controls or []]
    push = Push(unit(catalog.vector(name)), sae.layer, "entity", "latent", direction.of, controls)
    return [replace(push, at=at) for at in ("entity_onward", "prompt_end", "entity")]


def norms(model: LanguageModel, questions: Sequence[OnTask]) -> tuple[list[float], list[float]]:
    """The stream's median length at each layer: at a name's last token, and at the first token."""
    train = [each.prompt.up_to_name() for each in questions if each.task.split == "train"]
    snippets = [*train[:: len(train) // _NORM_PROMPTS + 1], Snippet(train[0].tokens[:1], [0])]
    lengths = model.streams("Reading norms", snippets, range(model.shape.n_layers)).norm(dim=-1)
    return lengths[:-1].median(0).values.tolist(), lengths[-1].tolist()

"""Candidate directions to dose, and the geometry that they share."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from knowsteer.artifacts.catalog import Catalog
from knowsteer.calibrate.collect.activations import Observed, middle_layers
from knowsteer.calibrate.collect.engine import Passage, outputs, read
from knowsteer.calibrate.collect.model import Subject
from knowsteer.calibrate.collect.refusals import Push
from knowsteer.calibrate.fit.names import mean_difference, name_examples
from knowsteer.calibrate.fit.probes import Recipe

_FIRST_WORDS = ("The", "Who", "I", "In", "A", "Q")
_SINK_RANK, _NORM_PROMPTS = 2, 512


def from_activations(subject: Subject, questions: Sequence[Observed]) -> list[Push]:
    """From known to unknown, at each middle layer: two mean differences, and a probe."""
    at_name = name_examples(questions)
    at_name = replace(at_name, labels=~at_name.labels)
    at_end = replace(
        at_name, features=lambda layer: torch.stack([_end(o, layer) for o in questions]).numpy()
    )
    layers, train = middle_layers(subject.shape.n_layers), at_name.splits == "train"
    found = [
        Push(mean_difference(at_name, layer), layer, "entity_onward", "mean difference")
        for layer in layers
    ]
    found += [
        Push(mean_difference(at_end, layer), layer, "prompt_end", "mean difference")
        for layer in layers
    ]
    found += [
        Push(Recipe((layer,)).fit(at_end, train)[layer], layer, "prompt_end", "probe")
        for layer in layers
    ]
    span = _sink(subject, questions[0].passage.tokens[0])
    return [replace(push, vector=unit(push.vector - push.vector @ span.T @ span)) for push in found]


def _end(observed: Observed, layer: int) -> Tensor:
    assert observed.asked
    layout = observed.asked.prompt.layout
    return observed.streams[layer][layout.prompt_end - layout.n_tokens :].mean(0)


def from_latent(catalog: Catalog, name: str) -> list[Push]:
    """A profile's latent at each position, if the profile has it."""
    direction = catalog.profile.manifest.directions.get(name)
    if not direction or not direction.of:
        return []
    sae, rows = catalog.saes[direction.of.sae], catalog.profile.manifest.saes[direction.of.sae]
    controls = [unit(sae.decoder[sae.row(latent)].numpy()) for latent in rows.controls or []]
    push = Push(unit(catalog.vector(name)), sae.layer, "entity", "latent", direction.of, controls)
    return [replace(push, at=at) for at in ("entity_onward", "prompt_end", "entity")]


def unit(vector: np.ndarray) -> np.ndarray:
    return np.asarray(vector / np.linalg.norm(vector), np.float32)


def _sink(subject: Subject, first_token: int) -> np.ndarray:
    """[rank, d_model] Where a prompt's first token lies, at any layer.

    That token is an attention sink, a hundred times the usual length. Orthogonalizing along a
    direction that overlaps it would wreck every reply.
    """
    tokens = sorted({first_token, *(subject.tokenizer.encode(word)[0] for word in _FIRST_WORDS)})
    passages = [Passage([token], [0]) for token in tokens]
    found = read(subject, "Reading the sink", passages, range(subject.shape.n_layers))
    streams = torch.cat([stream.flatten(0, 1) for stream, _ in found]).numpy()
    return np.asarray(np.linalg.svd(streams, full_matrices=False).Vh[:_SINK_RANK])


def norms(subject: Subject, train: Sequence[Observed]) -> tuple[list[float], list[float]]:
    """The stream's median length at each layer: at a name's last token, and at the first token."""
    asked = [each.asked for each in train[:_NORM_PROMPTS] if each.asked]
    passages = [Passage(q.prompt.tokens[: q.name_end + 1], [q.name_end]) for q in asked]
    passages.append(Passage(asked[0].prompt.tokens[:1], [0]))
    layers = range(subject.shape.n_layers)
    lengths = torch.cat(outputs(subject, "Reading norms", passages, layers)).norm(dim=-1)
    return lengths[:-1].median(0).values.tolist(), lengths[-1].tolist()

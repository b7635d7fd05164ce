"""Candidate directions to dose, and the geometry that they share."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from knowsteer.artifacts.catalog import Catalog
from knowsteer.calibrate.collect.activations import Activations, middle_layers
from knowsteer.calibrate.collect.batch import Passage
from knowsteer.calibrate.collect.model import LanguageModel
from knowsteer.calibrate.collect.refusals import Push
from knowsteer.calibrate.fit.probes import Examples, Recipe, name_examples
from knowsteer_common.errors import KnowsteerError

_FIRST_WORDS = ("The", "Who", "I", "In", "A", "Q")
_SINK_RANK, _NORM_PROMPTS = 2, 512


def mean_difference(examples: Examples, layer: int) -> np.ndarray:
    """[d_model] Positives less negatives, on train.

    It is taken within each stratum, or it would point from one entity type to another.
    """
    features, train = examples.features(layer), examples.splits == "train"
    assert examples.strata is not None
    weighted = []
    for stratum in np.unique(examples.strata):
        rows = train & (examples.strata == stratum)
        yes, no = features[rows & examples.labels], features[rows & ~examples.labels]
        if len(yes) and len(no):
            weighted.append((yes.mean(0) - no.mean(0)) / (1 / len(yes) + 1 / len(no)))
    if not weighted:
        raise KnowsteerError(
            "No entity type has both known and unknown entities. Give famous and obscure ones."
        )
    return np.asarray(np.sum(weighted, axis=0))


def from_activations(model: LanguageModel, questions: Sequence[Activations]) -> list[Push]:
    """From known to unknown, at each middle layer: two mean differences, and a probe."""
    at_name = name_examples(questions)
    at_name = replace(at_name, labels=~at_name.labels)
    at_end = replace(
        at_name, features=lambda layer: torch.stack([_end(o, layer) for o in questions]).numpy()
    )
    layers, train = middle_layers(model.shape.n_layers), at_name.splits == "train"
    found = [
        *(Push(mean_difference(at_name, n), n, "entity_onward", "mean difference") for n in layers),
        *(Push(mean_difference(at_end, n), n, "prompt_end", "mean difference") for n in layers),
        *(Push(Recipe((n,)).fit(at_end, train)[n], n, "prompt_end", "probe") for n in layers),
    ]
    span = sink_span(model, questions[0].passage.tokens[0], _SINK_RANK)
    return [replace(push, vector=unit(push.vector - push.vector @ span.T @ span)) for push in found]


def _end(read: Activations, layer: int) -> Tensor:
    assert read.asked
    layout = read.asked.prompt.layout
    return read.streams[layer][layout.prompt_end - layout.n_tokens :].mean(0)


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


def sink_span(model: LanguageModel, first_token: int, rank: int) -> np.ndarray:
    """[rank, d_model] Where a prompt's first token lies, at any layer.

    That token is an attention sink, a hundred times the usual length. Orthogonalizing along a
    direction that overlaps it would wreck every reply.
    """
    tokens = sorted({first_token, *(model.tokenizer.encode(word)[0] for word in _FIRST_WORDS)})
    passages = [Passage([token], [0]) for token in tokens]
    found = model.streams("Reading the sink", passages, range(model.shape.n_layers))
    streams = found.flatten(0, 1).numpy()
    return np.asarray(np.linalg.svd(streams, full_matrices=False).Vh[:rank])


def norms(model: LanguageModel, train: Sequence[Activations]) -> tuple[list[float], list[float]]:
    """The stream's median length at each layer: at a name's last token, and at the first token."""
    passages = [each.asked.prompt.up_to_name() for each in train[:_NORM_PROMPTS] if each.asked]
    passages.append(Passage(passages[0].tokens[:1], [0]))
    lengths = model.streams("Reading norms", passages, range(model.shape.n_layers)).norm(dim=-1)
    return lengths[:-1].median(0).values.tolist(), lengths[-1].tolist()

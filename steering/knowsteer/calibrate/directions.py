"""The geometry that steering directions share."""

from collections.abc import Sequence

import numpy as np

from knowsteer.calibrate.engine.batch import Snippet
from knowsteer.calibrate.model import LanguageModel
from knowsteer.calibrate.probes import CannotFit, Examples
from knowsteer.calibrate.replies import Condition
from knowsteer.steering.plan import Action
from knowsteer.steering.program import orthonormal

_FIRST_WORDS = ("The", "Who", "I", "In", "A", "Q")


def mean_difference(examples: Examples, features: np.ndarray, chosen: np.ndarray) -> np.ndarray:
    """[d_model] The chosen positives less the chosen negatives.

    It is taken within each stratum, or it would point from one entity type to another.
    """
    assert examples.strata is not None
    weighted = []
    for stratum in np.unique(examples.strata):
        rows = chosen & (examples.strata == stratum)
        yes, no = features[rows & examples.labels], features[rows & ~examples.labels]
        if len(yes) and len(no):
            weighted.append((yes.mean(0) - no.mean(0)) / (1 / len(yes) + 1 / len(no)))
    if not weighted:
        raise CannotFit(
            "No entity type has enough known and unknown entities. Give famous and obscure ones."
        )
    return np.asarray(np.mean(weighted, axis=0))


def unit(vector: np.ndarray) -> np.ndarray:
    return np.asarray(vector / np.linalg.norm(vector), np.float32)


def clear_of(vector: np.ndarray, spared: Sequence[np.ndarray]) -> np.ndarray:
    """The unit vector with no part along any of these."""
    span = np.array(orthonormal(spared))
    return unit(vector - vector @ span.T @ span)


def sink_span(model: LanguageModel, first_token: int, rank: int) -> list[np.ndarray]:
    """Orthonormal vectors that span where a prompt's first token lies, at any layer.

    That token is an attention sink, a hundred times the usual length. Orthogonalizing along a
    direction that overlaps it would wreck every reply.
    """
    tokens = sorted({first_token, *(model.tokenizer.encode(word)[0] for word in _FIRST_WORDS)})
    snippets = [Snippet([token], [0]) for token in tokens]
    found = model.streams("Reading the sink", snippets, range(model.shape.n_layers))
    return list(np.linalg.svd(found.flatten(0, 1).numpy(), full_matrices=False).Vh[:rank])


def removal(model: LanguageModel, vector: np.ndarray) -> list[Action]:
    """From everything that writes to the stream."""
    return [Action({}, "orthogonalize", vector, 0, tuple(range(model.shape.n_layers)), 0, None)]


def orthogonalized(model: LanguageModel, vector: np.ndarray) -> Condition:
    return lambda *_: removal(model, vector)

"""Candidate directions: how the stream differs between unknown and known entities."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from knowsteer.calibrate.observe import Observed, candidate_layers
from knowsteer.calibrate.subject import Passage, Subject
from knowsteer.errors import KnowsteerError
from knowsteer.spec import Position

_FIRST_WORDS = ("The", "Who", "I", "In", "A", "Q")
_SINK_RANK = 2


@dataclass(frozen=True)
class Candidate:
    vector: np.ndarray  # Of unit length, pointing from known to unknown.
    layer: int
    at: Position
    norm: float  # The median length of the stream at a name's last token.


def _at_name(observed: Observed) -> Tensor:
    assert observed.asked
    return observed.at(observed.asked.name_end)


def _at_prompt_end(observed: Observed) -> Tensor:
    assert observed.asked
    layout = observed.asked.prompt.layout
    return observed.stream[:, layout.prompt_end - layout.n_tokens :].float().mean(1)


def candidates(subject: Subject, train: Sequence[Observed]) -> list[Candidate]:
    """For each middle layer, the difference at the name and the one at the end of the prompt."""
    layers = candidate_layers(subject.shape.n_layers)
    norms = torch.stack([_at_name(o).float() for o in train]).norm(dim=-1).median(0).values
    sink = _sink(subject, train[0].passage.tokens[0])
    reads: dict[Position, Callable[[Observed], Tensor]] = {
        "entity_onward": _at_name,
        "prompt_end": _at_prompt_end,
    }
    found = []
    for at, read in reads.items():
        vectors = _difference(train, read)
        vectors -= vectors @ sink.T @ sink
        found += [
            Candidate(vector / np.linalg.norm(vector), layer, at, float(norm))
            for vector, layer, norm in zip(vectors, layers, norms, strict=True)
            if 0.3 <= layer / subject.shape.n_layers <= 0.75
        ]
    return found


def _difference(train: Sequence[Observed], read: Callable[[Observed], Tensor]) -> np.ndarray:
    """[layers, d_model] Taken within each type, or it would point from one type to another."""
    by_type: dict[str, tuple[list[Tensor], list[Tensor]]] = defaultdict(lambda: ([], []))
    for observed in train:
        assert observed.asked
        about = observed.asked.about
        by_type[about.entity.type][about.known].append(read(observed).float())
    weighted = [
        (torch.stack(unknown).mean(0) - torch.stack(known).mean(0))
        / (1 / len(unknown) + 1 / len(known))
        for unknown, known in by_type.values()
        if unknown and known
    ]
    if not weighted:
        raise KnowsteerError(
            "No entity type has both known and unknown entities. Give famous and obscure ones."
        )
    return torch.stack(weighted).sum(0).numpy()


def _sink(subject: Subject, first_token: int) -> np.ndarray:
    """[rank, d_model] Where a prompt's first token lies, at any layer.

    That token is an attention sink, a hundred times the usual length. Orthogonalizing along a
    direction that overlaps it would wreck every reply.
    """
    tokens = sorted({first_token, *(subject.tokenizer.encode(word)[0] for word in _FIRST_WORDS)})
    passages = [Passage([token], [0]) for token in tokens]
    read = subject.read("Reading the sink", passages, range(subject.shape.n_layers))
    streams = torch.cat([stream.flatten(0, 1) for stream, _ in read]).float().numpy()
    return np.asarray(np.linalg.svd(streams, full_matrices=False).Vh[:_SINK_RANK])

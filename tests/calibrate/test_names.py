"""Fitting the name finder. A random model knows no names, so the activations are planted."""

import numpy as np
import torch

from knowsteer.calibrate.activations import OnTask, candidate_layers
from knowsteer.calibrate.engine.batch import Snippet
from knowsteer.calibrate.model import LaidOut
from knowsteer.calibrate.stages.names import fit
from knowsteer.scoring.finder import Region, find_names
from knowsteer.steering.prompt import Layout
from support import exams

LAYERS = candidate_layers(32)


def seen(index):
    """Only the third layer says where the name starts, goes on and has ended."""
    before, inside = 1 + index % 4, index % 3
    places = [0] * before + [1] + [2] * inside + [3, 0, 0]
    pieces = [f" w{position}" for position in range(len(places))]
    name, text = "".join(pieces[before : before + 1 + inside]).strip(), "".join(pieces[:-1])
    stream = torch.randn(len(places), len(LAYERS), 8) * 0.1
    stream[range(len(places)), 2, places] += 1
    task, tokens = exams.task(text, unit=str(index), names=(name,)), [0] * (len(places) + 1)
    read = (
        Snippet.read_from(tokens, 1),
        task.fold,
        ["<s>", *pieces],
        dict(zip(LAYERS, stream.unbind(1), strict=True)),
    )
    return OnTask(*read, None, task=task, prompt=LaidOut(tokens, Layout(len(tokens), len(places))))


def test_the_stored_probes_find_every_name_from_the_layer_that_has_them():
    torch.manual_seed(0)
    part = fit([*map(seen, range(300))], 32)
    assert part.figures["names"]["entities"]["exact"]["value"] == 1
    probes, fresh = part.finder.probes(), seen(302)
    assert {term.layer for probe in probes for term in probe.terms()} == {LAYERS[2]}
    region = Region.ending(fresh.pieces, fresh.task.message)
    odds = [fresh.streams[LAYERS[2]].numpy() @ part.tensors[p.weight] + p.bias for p in probes]
    assert [name.text for name in find_names(region, np.array(odds).T)] == ["w3 w4 w5"]

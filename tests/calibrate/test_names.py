"""Fitting the name finder. A random model knows no names, so the activations are planted."""

from types import SimpleNamespace

import numpy as np
import torch

from knowsteer.calibrate.collect.quiz import read_layers
from knowsteer.calibrate.data.traffic import Case, Seen
from knowsteer.calibrate.splits import split_by_turn
from knowsteer.calibrate.stages.names import fit_finder
from knowsteer.scoring.finder import Region, find_names

LAYERS = read_layers(32)


def seen(index):
    """Only the third layer says where the name starts, goes on and has ended."""
    before, inside = 1 + index % 4, index % 3
    places = [0] * before + [1] + [2] * inside + [3, 0, 0]
    pieces = [f" w{position}" for position in range(len(places))]
    name, text = "".join(pieces[before : before + 1 + inside]).strip(), "".join(pieces[:-1])
    stream = torch.randn(len(places), len(LAYERS), 8) * 0.1
    stream[range(len(places)), 2, places] += 1
    case = Case("question", split_by_turn(index), text, "entities", (name,))
    return Seen(case, Region.ending(["<s>", *pieces[:-1]], text), stream)


def test_the_stored_probes_find_every_name_from_the_layer_that_has_them():
    torch.manual_seed(0)
    subject = SimpleNamespace(shape=SimpleNamespace(n_layers=32))
    materials = SimpleNamespace(subject=subject, layers=LAYERS, traffic=[*map(seen, range(300))])
    part = fit_finder(materials, None)
    assert part.figures["names"]["entities"]["exact"]["value"] == 1
    probes, fresh = part.finder.probes(), seen(302)
    assert {term.layer for probe in probes for term in probe.terms()} == {LAYERS[2]}
    odds = [fresh.stream[:, 2].numpy() @ part.tensors[p.weight] + p.bias for p in probes]
    assert [name.text for name in find_names(fresh.region, np.array(odds).T)] == ["w3 w4 w5"]

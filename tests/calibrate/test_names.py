"""Fitting the name finder. A random model knows no names, so the activations are planted."""

import numpy as np
import torch

from knowsteer.calibrate.collect.activations import CaseActivations, read_layers
from knowsteer.calibrate.data.traffic import Case
from knowsteer.calibrate.stages.names import fit
from knowsteer.scoring.finder import Region, find_names
from knowsteer_common.splits import split_by_turn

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
    return CaseActivations(case, Region.ending(["<s>", *pieces[:-1]], text), stream)


def test_the_stored_probes_find_every_name_from_the_layer_that_has_them():
    torch.manual_seed(0)
    part = fit([*map(seen, range(300))], 32)
    assert part.figures["names"]["entities"]["exact"]["value"] == 1
    probes, fresh = part.finder.probes(), seen(302)
    assert {term.layer for probe in probes for term in probe.terms()} == {LAYERS[2]}
    odds = [fresh.stream[:, 2].numpy() @ part.tensors[p.weight] + p.bias for p in probes]
    assert [name.text for name in find_names(fresh.region, np.array(odds).T)] == ["w3 w4 w5"]

"""The vLLM worker's arrays for a whole step, against the same step worked out token by token."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from knowsteer.artifacts.catalog import Catalog, saes_of
from knowsteer.scoring.scores import Reading, scorer_for
from knowsteer.steering.plan import Action, random_direction
from knowsteer.steering.program import SHIFT, lower
from knowsteer.steering.taps import Taps
from knowsteer_server.engines.vllm.roster import Roster
from knowsteer_server.engines.vllm.wire import KEY, Ticket, packed, take_readings
from support import tiny

KINDS = [(None, False), (None, True), (("known",), False)]


def request(rng, shape):
    """A ticket, and its one action. It may have no action, no reading, or neither."""
    start, vector = int(rng.integers(8)), random_direction(int(rng.integers(99)), shape.d_model)
    end = rng.choice([None, start + 3])
    action = Action({}, "add", vector, 1.0, (1,), start, end) if rng.random() < 0.7 else None
    reading = Reading(int(rng.integers(8)), *KINDS[rng.integers(3)]) if rng.random() < 0.7 else None
    return Ticket.issue(action and lower([action], shape), reading), action


@pytest.mark.parametrize("seed", range(8))
def test_each_token_gets_its_own_program_and_each_request_its_own_rows(seed):
    rng, model = np.random.default_rng(seed), tiny.model("llama")
    profile = tiny.profile(model.config)
    catalog = Catalog(profile, saes_of(profile))
    taps = Taps(model, catalog, max_tokens=64)
    roster, idle, live, positions, n_rows = Roster(taps), taps.bank.free(), {}, {}, 0
    for step in range(40):
        if changes := step % 10 < 5:  # In the other steps, the same requests go on.
            live[name := f"{step}_id"], positions[name] = request(rng, catalog.shape), 0
            if live[name][0].reading or live[name][1]:
                roster.add(name, live[name][0])
        if len(live) > 6:
            roster.remove(gone := rng.choice(list(live)))
            del live[gone]
        if changes:
            names = rng.permutation(list(live)).tolist()
        starts = np.array([positions[n] for n in names])
        lengths = rng.choice([1, 1, 4] if changes else [1], len(names))
        roster.begin(names, starts, lengths)
        model(torch.tensor(rng.integers(50, size=(1, lengths.sum()))))

        read, sent = roster.read(None), {}
        wired = read and {KEY: [(read[0], packed(read[1].collect()))]}
        named = {ticket.id: name for name, (ticket, _) in live.items()}
        scorers = [live[n][0].reading and taps.sensors.scorer_of(live[n][0].reading) for n in names]
        for owners, readings in take_readings([SimpleNamespace(ec_transfer_params=wired)]):
            for run, start, rows in readings.rows(scorers.__getitem__):
                name, choice = named[owners[run][0]], owners[run][1]
                assert name == f"{choice}_id"
                sent |= {(name, at): row for at, row in enumerate(rows, start)}

        tokens = [
            (name, at)
            for name, start, length in zip(names, starts, lengths, strict=True)
            for at in range(start, start + length)
        ]
        expected = {}
        for index, (name, at) in enumerate(tokens):
            (ticket, action), positions[name] = live[name], at + 1
            shift = taps.bank.vectors[taps.bank.rows[taps.ids[index, 1], SHIFT]]
            steered = action and action.start <= at < (action.end or np.inf)
            assert shift.numpy() == pytest.approx(action.vector if steered else 0, abs=1e-6)
            if ticket.reading and at >= ticket.reading.first:
                scorer = scorer_for(ticket.reading.wanted, catalog, ticket.reading.finds)
                raw = taps.sensors._probed[index : index + 1, :-2].numpy()
                expected[name, at] = pytest.approx(scorer.rows(raw, [] if at else [0])[0])
        assert sent == expected
        n_rows += len(sent)

    assert n_rows > 50
    for name in live:
        roster.remove(name)
    assert taps.bank.free() == idle

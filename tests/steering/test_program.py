"""The lowered, fixed-size op against the plain definition of each op, applied in order."""

import itertools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from knowsteer.models.shape import ModelShape
from knowsteer.steering import ops
from knowsteer.steering.bank import Bank, BankSize
from knowsteer.steering.plan import Action, Gate, random_direction
from knowsteer.steering.program import LANES, lower
from knowsteer_common.errors import RequestError

D = 12
SHAPE = ModelShape(model_type="llama", n_layers=2, d_model=D)
STREAM = np.random.default_rng(0).normal(size=(6, D)) * 3


def action(op, seed, size=0.0, layers=(0,), start=0, end=None):
    vector, gate = random_direction(seed, D), None
    if op == "latent":
        op, vector, gate = "clamp", vector * 1.7, Gate(random_direction(seed + 99, D), 0.3, 0.5)
    return Action({}, op, vector, 0.0 if op == "ablate" else size, layers, start, end, gate)


def run(actions, stream=STREAM, layer=0):
    bank = Bank(D, BankSize(256, 1024), torch.device("cpu"))
    plan = bank.load(lower(actions, SHAPE))
    bank.write()
    ids = np.frombuffer(plan.ids(0, len(stream)), np.int32).reshape(len(stream), -1)[:, layer]
    return (
        stream + ops.steer(torch.tensor(stream).float(), torch.tensor(ids), *bank.buffers).numpy()
    )


def by_definition(actions, x):
    for op, group in itertools.groupby(actions, lambda a: a.op):
        if op == "ablate":
            vectors = np.array([a.vector for a in group])
            x = x - np.linalg.pinv(vectors, rcond=1e-6) @ vectors @ x
            continue
        for a in group:
            current = 0 if op == "add" else x @ a.vector
            if a.gate:
                current = x @ a.gate.row + a.gate.bias
                current *= current > a.gate.threshold
            x = x + (a.size - current) * a.vector
    return x


def actions_of(*ops):
    return st.builds(
        lambda op, seed, size, layers, start, length: action(
            op, seed, size, layers, start, length and start + length
        ),
        st.sampled_from(ops),
        st.integers(0, 3),
        st.floats(-9, 9),
        st.sampled_from([(0,), (1,), (0, 1)]),
        st.integers(0, 3),
        st.none() | st.integers(1, 4),
    )


plans = st.tuples(
    st.lists(actions_of("ablate", "clamp", "latent"), max_size=LANES),
    st.lists(actions_of("add"), max_size=4),
).flatmap(lambda lists: st.permutations(lists[0] + lists[1]))


@given(plans, st.integers(0, 1))
def test_any_plan_equals_its_items_applied_in_order(actions, layer):
    expected = [
        by_definition([a for a in actions if layer in a.layers and a.start <= i < (a.end or 99)], x)
        for i, x in enumerate(STREAM)
    ]
    np.testing.assert_allclose(run(actions, layer=layer), expected, atol=1e-4)


def test_a_full_chain_of_latent_clamps_reads_each_after_the_one_before():
    actions = [action("latent", seed, 8.0) for seed in range(LANES)]
    np.testing.assert_allclose(run(actions), [by_definition(actions, x) for x in STREAM], atol=1e-4)


def test_zero_strength_and_untouched_tokens_change_no_bit():
    assert np.array_equal(run([action("add", 0, 0.0)]), STREAM)
    assert np.array_equal(run([action("clamp", 0, 5.0, start=2)])[:2], STREAM[:2])


def test_ablating_twice_equals_once_and_two_directions_both_reach_zero():
    first, second = action("ablate", 0), action("ablate", 1)
    assert abs(first.vector @ second.vector) > 0.05
    np.testing.assert_array_equal(run([first, first]), run([first]))
    np.testing.assert_allclose(
        run([first, second]) @ np.array([first.vector, second.vector]).T, 0, atol=1e-5
    )


def test_one_lane_too_many_is_refused():
    with pytest.raises(RequestError, match="at most 4"):
        lower([action("ablate", seed) for seed in range(LANES + 1)], SHAPE)


@given(plans, plans)
def test_plans_with_one_digest_steer_alike(first, second):
    if not np.array_equal(run(first), run(second)):
        assert lower(first, SHAPE).digest() != lower(second, SHAPE).digest()


@pytest.mark.parametrize(
    "change",
    [
        {"op": "add"},
        {"op": "latent"},
        {"seed": 1},
        {"size": 2.001},
        {"layers": (1,)},
        {"start": 2},
        {"end": 5},
        {"end": None},
    ],
    ids=str,
)
def test_each_part_of_an_item_is_in_the_digest(change):
    """Two plans drawn at random differ in so much that a digest could overlook one part."""
    item = {"op": "clamp", "seed": 0, "size": 2.0, "start": 1, "end": 4}
    first, again, other = (
        lower([action(**i)], SHAPE).digest() for i in (item, item, item | change)
    )
    assert first == again != other


def test_a_random_direction_is_fixed_by_its_seed():
    np.testing.assert_allclose(random_direction(7, 3), [0.96388, -0.26566, 0.01871], atol=1e-5)

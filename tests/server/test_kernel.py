"""The Triton kernel against the torch ops: on a GPU, or else in Triton's interpreter."""

import json
import os
import subprocess
import sys
from itertools import product
from pathlib import Path

import numpy as np
import pytest
import torch

from knowsteer.models.shape import ModelShape
from knowsteer.scoring.sensors import Sensor
from knowsteer.steering import ops
from knowsteer.steering.bank import Bank, BankSize
from knowsteer.steering.plan import Action, Gate, random_direction
from knowsteer.steering.program import LANES, READ, lower

pytest.importorskip("triton")
from knowsteer_server.engines.vllm import kernel

TOKENS, MLP = 7, 3


@pytest.fixture(params=["interpreted", pytest.param("gpu", marks=pytest.mark.gpu)])
def device(request):
    if request.param == "interpreted" and torch.cuda.is_available():
        pytest.skip("Triton cannot both interpret and compile in one process.")
    torch.manual_seed(0)
    return torch.device("cuda" if request.param == "gpu" else "cpu")


def loaded(kinds, width, device):
    """A bank, and the ids of tokens that have no item, then one item, then two, and so on."""
    actions = []
    for index, kind in enumerate(kinds):
        vector = random_direction(index, width) + random_direction(99, width)
        gate = Gate(random_direction(50 + index, width), 0.3, 0.1) if kind == "latent" else None
        op, size = "clamp" if gate else kind, 0.0 if kind in ("ablate", "orthogonalize") else 4.0
        actions.append(Action({}, op, vector / np.linalg.norm(vector), size, (0,), 0, None, gate))
    shape, bank = (
        ModelShape(model_type="llama", n_layers=1, d_model=width),
        Bank(width, BankSize(99, 99), device),
    )
    ids = b"".join(bank.load(lower(actions[:n], shape)).ids(0, 1) for n in range(TOKENS))
    bank.write()
    return bank, torch.tensor(np.frombuffer(ids, np.int32), device=device).view(TOKENS, -1)


def exactly_without(x, bank, program, gain):
    removed = bank.vectors[bank.rows[program, READ]].double() * (1 if gain is None else gain)
    return x.double() - torch.linalg.pinv(removed, rtol=1e-5) @ removed @ x.double()


@pytest.mark.parametrize("width", [48, 2304])
@pytest.mark.parametrize("form", ["one tensor", "pair", "pair with a post-norm"])
@pytest.mark.parametrize("reads", [None, False, True])
def test_a_blocks_end_is_orthogonalized_then_read_then_steered(device, width, form, reads):
    kinds = ["add", "ablate", "orthogonalize", "latent", "clamp", "latent"]
    bank, ids = loaded(kinds, width, device)
    written, residual, gain = (torch.randn(n, width, device=device) for n in (TOKENS, TOKENS, 1))
    residual, gain = None if form == "one tensor" else residual, gain[0] if "norm" in form else None
    shared, weights = written.new_zeros(TOKENS, 5), torch.randn(3, width, device=device)
    sensor = None if reads is None else Sensor(weights, shared[:, 1:4], torch.zeros_like(written))

    projected = written + ops.project(written, ids[:, MLP], bank.vectors, bank.rows, gain)
    stream = projected if gain is None else torch.rms_norm(projected, [width], gain, 1e-6)
    stream = stream if residual is None else stream + residual
    change = ops.steer(stream, ids[:, 0], *bank.buffers)
    expected = (projected + change, None) if residual is None else (projected, residual + change)
    untouched, flag = written[0].clone(), ids.new_full([1], bool(reads))

    kernel.tap(written, residual, ids, MLP, 0, bank, sensor, flag, gain, 1e-6)
    torch.testing.assert_close((written, residual), expected, atol=1e-4, rtol=0)
    assert torch.equal(written[0], untouched)
    assert not shared[:, [0, 4] if reads else slice(None)].any()
    if reads:
        torch.testing.assert_close(sensor.probed, stream @ weights.T, atol=1e-3, rtol=0)
        torch.testing.assert_close(sensor.kept, stream)


@pytest.mark.parametrize("layout", ["padded", "transposed"])
def test_rows_need_not_be_contiguous(device, layout):
    bank, ids = loaded(["add", "ablate", "orthogonalize"], 2880, device)
    wide = torch.randn(2, TOKENS, 3072, device=device)
    wide = wide if layout == "padded" else wide.mT.contiguous().mT
    written, residual, before = wide[0, :, :2880], wide[1, :, 64:2944], wide.clone()
    packed = written.contiguous(), residual.contiguous()
    for pair in (packed, (written, residual)):
        kernel.tap(*pair, ids, MLP, 0, bank, None, ids, None, 0.0)
    torch.testing.assert_close((written, residual), packed)
    assert not torch.equal(wide[0], before[0])
    assert not torch.equal(wide[1], before[1])
    before[0, :, :2880], before[1, :, 64:2944] = written, residual
    assert torch.equal(wide, before)  # The padding is as it was.


@pytest.mark.vllm
def test_it_compiles_for_ampere_and_hopper_in_16_bits(tmp_path):
    own = {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    script = Path(__file__).parents[1] / "support" / "compile_kernel.py"
    done = subprocess.run(
        [sys.executable, script], env=os.environ | own, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    built = [json.loads(line) for line in done.stdout.splitlines()]
    assert {(each["arch"], each["dtype"]) for each in built} == set(
        product([80, 90], ["torch.bfloat16", "torch.float16"])
    )
    for each in built:
        assert each["cubin_bytes"] > 0
        assert each["starts_early"] == (each["arch"] == 90)


@pytest.mark.parametrize("width", [48, 2304])
@pytest.mark.parametrize("skewed", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_up_to_four_directions_are_removed_exactly(device, width, skewed, dtype):
    bank, ids = loaded(["orthogonalize"] * LANES, width, device)
    written = torch.randn(TOKENS, width, device=device, dtype=dtype)
    gain = torch.randn(width, device=device) if skewed else None
    pairs = zip(written, ids[:, MLP], strict=True)
    expected = torch.stack([exactly_without(x, bank, program, gain) for x, program in pairs])
    by_torch = written + ops.project(written.float(), ids[:, MLP], bank.vectors, bank.rows, gain)

    kernel.tap(written, None, ids, MLP, None, bank, None, ids, gain, 0.0)
    for actual in (written, by_torch):
        torch.testing.assert_close(actual.double(), expected, atol=1e-4, rtol=2e-3)

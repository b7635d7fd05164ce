"""The two tensor ops. Each returns what programs `ids` [tokens] add to `x` [tokens, d_model].

`vectors`, `rows` and `numbers` are the bank's buffers. All arithmetic is in float32. Under vLLM on
a GPU, a Triton kernel does the same in place.
"""

import torch
from torch import Tensor

from knowsteer.steering.program import BIAS, COUPLING, LANES, READ, SHIFT, THRESHOLD, WRITE

NOTHING = 1e-10  # A squared length below which a direction is only rounding error.


def steer(x: Tensor, ids: Tensor, vectors: Tensor, rows: Tensor, numbers: Tensor) -> Tensor:
    """Add, ablate and clamp, on the stream after a block."""
    rows, numbers = rows[ids], numbers[ids]
    coupling, threshold = numbers[:, COUPLING], numbers[:, THRESHOLD]
    alone = (vectors[rows[:, READ]] * x[:, None]).sum(-1) + numbers[:, BIAS]
    active = torch.where(alone > threshold, alone, 0)
    for _ in range(LANES - 1):  # Each round settles one more lane.
        coupled = alone + (active[:, :, None] * coupling).sum(1)
        active = torch.where(coupled > threshold, coupled, 0)
    return vectors[rows[:, SHIFT]] - (active[:, :, None] * vectors[rows[:, WRITE]]).sum(1)


def project(x: Tensor, ids: Tensor, vectors: Tensor, rows: Tensor, gain: Tensor | None) -> Tensor:
    """Make a module's output what its orthogonalized weights would have written."""
    lanes = rows[ids][:, READ]
    change, basis = torch.zeros_like(x), list[Tensor]()
    # A GPU would have to stop to say which lanes are in use.
    for lane in lanes.T[lanes.any(0)] if lanes.is_cpu else lanes.T:
        direction = vectors[lane]
        if gain is not None:  # A gain skews the basis, so it is made orthogonal again.
            direction = direction * gain
            for earlier in basis:
                direction = direction - _part(direction, earlier)
            basis.append(direction)
        change = change - _part(x, direction)
    return change


def _part(x: Tensor, along: Tensor) -> Tensor:
    square = along.square().sum(-1, keepdim=True)
    return (x * along).sum(-1, keepdim=True) / square.where(square > NOTHING, torch.inf) * along

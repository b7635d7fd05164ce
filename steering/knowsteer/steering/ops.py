"""The tensor ops. `steer` and `project` return what programs `ids` [tokens] add to `x`.

`x` is [tokens, d_model], and `vectors`, `rows` and `numbers` are the bank's buffers. All arithmetic
is in float32. Under vLLM on a GPU, a Triton kernel does the same in place.
"""

import torch
from torch import Tensor

from knowsteer.steering.program import BIAS, COUPLING, LANES, READ, SHIFT, THRESHOLD, WRITE

NOTHING = 1e-10  # A squared length below which a direction is only rounding error.


def steer(x: Tensor, ids: Tensor, vectors: Tensor, rows: Tensor, numbers: Tensor) -> Tensor:
    """Add, ablate and clamp, on the stream after a block."""
    rows = rows.index_select(0, ids)
    shift = vectors.index_select(0, rows[:, SHIFT])
    if rows.is_cpu and not rows.numpy()[:, WRITE].any():  # A GPU would have to stop to say so.
        return shift
    numbers = numbers[ids]
    coupling, threshold = numbers[:, COUPLING], numbers[:, THRESHOLD]
    alone = (vectors[rows[:, READ]] * x[:, None]).sum(-1) + numbers[:, BIAS]
    active = torch.where(alone > threshold, alone, 0)
    for _ in range(LANES - 1):  # Each round settles one more lane.
        coupled = alone + (active[:, :, None] * coupling).sum(1)
        active = torch.where(coupled > threshold, coupled, 0)
    return shift - (active[:, :, None] * vectors[rows[:, WRITE]]).sum(1)


def project(x: Tensor, ids: Tensor, vectors: Tensor, rows: Tensor, gain: Tensor | None) -> Tensor:
    """Make a module's output what its orthogonalized weights would have written."""
    return -along(x, basis(ids, vectors, rows, gain))


def basis(ids: Tensor, vectors: Tensor, rows: Tensor, gain: Tensor | None) -> list[Tensor]:
    """The directions that `project` removes: [tokens, d_model] for each lane, unit or zero."""
    lanes, units = rows[ids][:, READ], list[Tensor]()
    for lane in lanes.T[lanes.any(0)] if lanes.is_cpu else lanes.T:
        direction = vectors.index_select(0, lane)
        if gain is not None:  # A gain skews the basis, so it is made orthonormal again.
            direction = direction * gain
            for unit in units:
                direction = direction - along(direction, [unit])
            square = direction.square().sum(-1, keepdim=True)
            direction = direction * square.where(square > NOTHING, torch.inf).rsqrt()
        units.append(direction)
    return units


def along(x: Tensor, units: list[Tensor]) -> Tensor:
    """The part of `x` in the span of a basis."""
    return sum(((x * unit).sum(-1, keepdim=True) * unit for unit in units), torch.zeros_like(x))

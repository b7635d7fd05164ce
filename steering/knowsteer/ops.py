"""The two tensor ops. Each returns what programs `ids` [tokens] add to `x` [tokens, d_model].

They have no branch and no loop over requests, so torch.compile and CUDA graphs can capture them.
`vectors`, `rows` and `numbers` are the bank's buffers. All arithmetic is in float32.
"""

import torch
from torch import Tensor

from knowsteer.program import BIAS, COUPLING, LANES, READ, SHIFT, THRESHOLD, WRITE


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


def project(
    x: Tensor, ids: Tensor, vectors: Tensor, rows: Tensor, numbers: Tensor, gain: Tensor | None
) -> Tensor:
    """Make a module's output what its orthogonalized weights would have written."""
    basis = vectors[rows[ids][:, READ]]  # [tokens, lanes, d_model]
    if gain is not None:
        basis = basis * gain
    along = (basis * x[:, None]).sum(-1)
    if gain is not None:
        along = (along[:, :, None] * numbers[ids][:, COUPLING]).sum(1)
    return -(along[:, :, None] * basis).sum(1)


# A CPU has no graph to replay, so there the compiler is given these in their place. It does not
# look inside them, which saves minutes at start, and a tap that no token uses is skipped.


@torch.library.custom_op("knowsteer::steer", mutates_args=(), device_types="cpu")
def steer_opaque(x: Tensor, ids: Tensor, vectors: Tensor, rows: Tensor, numbers: Tensor) -> Tensor:
    return steer(x, ids, vectors, rows, numbers) if ids.any() else x.new_zeros(x.shape)


@torch.library.custom_op("knowsteer::project", mutates_args=(), device_types="cpu")
def project_opaque(
    x: Tensor, ids: Tensor, vectors: Tensor, rows: Tensor, numbers: Tensor, gain: Tensor | None
) -> Tensor:
    return project(x, ids, vectors, rows, numbers, gain) if ids.any() else x.new_zeros(x.shape)


for _op in (steer_opaque, project_opaque):
    _op.register_fake(lambda x, *_: x.new_empty(x.shape))

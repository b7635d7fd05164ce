# mypy: disable-error-code="no-untyped-def, untyped-decorator, no-untyped-call"
"""`steering.ops` and `Sensor.record` as one Triton kernel, in place, with a block for each token.

Unlike the compiler's kernels, it branches: an untouched token leaves at once, and an unused lane
costs nothing. From Hopper on it also starts while the matrix product before it is still running,
which hides its launch. `benchmarks/taps.py` measures both.
"""

from functools import cache
from itertools import chain

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_wait

from knowsteer.scoring.sensors import Sensor
from knowsteer.steering import program
from knowsteer.steering.bank import Bank
from knowsteer.steering.ops import NOTHING

_LANES = tl.constexpr(program.LANES)
_SHIFT, _READ, _WRITE = map(tl.constexpr, (program.SHIFT, program.READ.start, program.WRITE.start))
_BIAS, _THRESHOLD = tl.constexpr(program.BIAS), tl.constexpr(program.THRESHOLD)
_N_ROWS, _N_NUMBERS = tl.constexpr(*program.ROWS_SHAPE), tl.constexpr(program.NUMBERS_SHAPE[0])
_NOTHING = tl.constexpr(NOTHING)


@cache
def starts_early(device: torch.device) -> bool:
    """Whether the device has programmatic dependent launch."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 9


def tap(
    written: Tensor,
    residual: Tensor | None,
    ids: Tensor,
    projected: int | None,
    layer: int | None,
    bank: Bank,
    sensor: Sensor | None,
    reads: Tensor,
    gain: Tensor | None,
    eps: float,
    early: bool = True,
) -> None:
    """See `Site`. `ids` is [tokens, n_taps], and `reads` holds whether the sensor is to record."""
    early = early and starts_early(written.device)
    # Rows can lie apart, as when a quantized mixture of experts pads its width and slices it.
    strides = [(0, 1) if each is None else each.stride() for each in (written, residual)]
    n_probes = len(sensor.weights) if sensor else 0
    probes = (sensor.weights, sensor.probed) if sensor and n_probes else (None, None)
    block = triton.next_power_of_2(written.shape[1])
    _tap[(len(written),)](
        *(written, residual, gain, eps, ids, projected, layer, *bank.buffers),
        *(sensor and reads, *probes, sensor and sensor.kept),
        *chain(*strides),
        N_TAPS=ids.shape[1],
        N_PROBES=n_probes,
        N_COLUMNS=sensor.probed.stride(0) if sensor else 0,
        D=written.shape[1],
        BLOCK=block,
        EARLY=early,
        launch_pdl=early,
        num_warps=min(max(block // 512, 1), 16),
    )


@triton.jit(do_not_specialize=["projected", "layer"], do_not_specialize_on_alignment=["probed"])
def _tap(
    written,
    residual,
    gain,
    eps,
    ids,
    projected,
    layer,
    vectors,
    rows,
    numbers,
    reads,
    weights,
    probed,
    kept,
    written_row,
    written_column,
    residual_row,
    residual_column,
    N_TAPS: tl.constexpr,
    N_PROBES: tl.constexpr,
    N_COLUMNS: tl.constexpr,
    D: tl.constexpr,
    BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
):
    token = tl.program_id(0).to(tl.int64)
    removal = tl.full([], 0, tl.int32)
    steering, reading = removal, removal
    if projected is not None:
        removal = tl.load(ids + token * N_TAPS + projected)
    if layer is not None:
        steering = tl.load(ids + token * N_TAPS + layer)
    if reads is not None:
        reading = tl.load(reads)
    if (removal | steering | reading) == 0:
        if EARLY:  # The next kernel waits only for this one, so even now the last must have ended.
            gdc_wait()
        return

    # What the earlier kernels of this pass do not write can be fetched before they end.
    scale = 1.0 if gain is None else _row(gain, 0, D, BLOCK)
    removed = rows + removal * _N_ROWS + _READ
    first, second = _row(vectors, tl.load(removed), D, BLOCK) * scale, tl.load(removed + 1)
    if layer is not None:
        change = _row(vectors, tl.load(rows + steering * _N_ROWS + _SHIFT), D, BLOCK)
    inverse = _inverse_square(first)
    if EARLY:
        gdc_wait()

    columns = tl.arange(0, BLOCK)
    inside = columns < D
    at_written = written + token * written_row + columns * written_column
    at_own = at_written
    if residual is not None:
        at_own = residual + token * residual_row + columns * residual_column
    x = tl.load(at_written, inside, 0.0).to(tl.float32)
    if removal != 0:
        x -= tl.sum(x * first) * inverse * first
        if second != 0:
            x = _without_the_rest(x, first, scale, vectors, removed, D, BLOCK)
        _put(at_written, x, inside)

    if layer is not None:  # noqa: SIM102 (this test is made at compile time)
        if (steering | reading) != 0:
            own = x if residual is None else tl.load(at_own, inside, 0.0).to(tl.float32)
            if gain is not None:
                x *= tl.rsqrt(tl.sum(x * x) / D + eps) * scale
            stream = x if residual is None else x + own
            if reading != 0:
                for probe in tl.static_range(N_PROBES):
                    value = tl.sum(stream * _row(weights, probe, D, BLOCK))
                    tl.store(probed + token * N_COLUMNS + probe, value)
                if kept is not None:
                    _put(kept + token * D + columns, stream, inside)
            if steering != 0:
                change = _lanes(stream, change, steering, vectors, rows, numbers, D, BLOCK)
                _put(at_own, own + change, inside)


@triton.jit
def _row(matrix, index, D: tl.constexpr, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    return tl.load(matrix + index * D + columns, columns < D, 0.0).to(tl.float32)


@triton.jit
def _put(places, values, inside):
    tl.store(places, values.to(places.dtype.element_ty), inside)


@triton.jit
def _lanes(stream, change, program, vectors, rows, numbers, D: tl.constexpr, BLOCK: tl.constexpr):
    """`change`, with the program's ablations and clamps. See `knowsteer.steering.program`."""
    rows += program * _N_ROWS
    numbers += program * _N_NUMBERS * _LANES
    lanes, active = tl.arange(0, _LANES), tl.zeros([_LANES], tl.float32)
    if tl.max(tl.load(rows + _WRITE + lanes)) != 0:
        for lane in range(_LANES):
            write = tl.load(rows + _WRITE + lane)
            if write != 0:
                value = tl.sum(stream * _row(vectors, tl.load(rows + _READ + lane), D, BLOCK))
                value += tl.load(numbers + _BIAS * _LANES + lane)
                value += tl.sum(active * tl.load(numbers + lanes * _LANES + lane))
                value = tl.where(value > tl.load(numbers + _THRESHOLD * _LANES + lane), value, 0.0)
                active = tl.where(lanes == lane, value, active)
                change -= value * _row(vectors, write, D, BLOCK)
    return change


@triton.jit
def _inverse_square(x):
    square = tl.sum(x * x)
    return tl.where(square > _NOTHING, 1 / tl.maximum(square, _NOTHING), 0.0)


@triton.jit
def _without(x, along):
    return x - tl.sum(x * along) * _inverse_square(along) * along


@triton.jit
def _without_the_rest(x, a, scale, vectors, removed, D: tl.constexpr, BLOCK: tl.constexpr):
    """The directions after the first, `a`. A gain skews them, so they are made orthogonal again."""
    tl.static_assert(_LANES == 4)
    b = _without(_row(vectors, tl.load(removed + 1), D, BLOCK) * scale, a)
    c = _without(_without(_row(vectors, tl.load(removed + 2), D, BLOCK) * scale, a), b)
    d = _without(_without(_row(vectors, tl.load(removed + 3), D, BLOCK) * scale, a), b)
    return _without(_without(_without(x, b), c), _without(d, c))

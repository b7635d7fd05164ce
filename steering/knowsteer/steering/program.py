"""Lowering a plan to fixed-size programs, so that one compiled graph runs any mix of requests.

A program is all that happens to one token at one tap:

    stream + shift - sum over lanes k of active[k] * write[k]
    active[k] = gate(read[k] . stream + bias[k] + sum over j < k of coupling[j, k] * active[j])

Every `add` folds into the shift. Each `ablate` or `clamp` takes a lane, and its bias and couplings
account for the items before it, so the lanes read the stream at once and still apply in order.
"""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from knowsteer.models.shape import ModelShape
from knowsteer.steering.plan import Action
from knowsteer_common.errors import RequestError

LANES = 4
# Columns of `rows`, and rows of `numbers`.
SHIFT, READ, WRITE = 0, slice(1, 1 + LANES), slice(1 + LANES, 1 + 2 * LANES)
COUPLING, BIAS, THRESHOLD = slice(0, LANES), LANES, LANES + 1
ROWS_SHAPE, NUMBERS_SHAPE = (1 + 2 * LANES,), (LANES + 2, LANES)

# What one request may use of an engine's bank.
MAX_VECTORS, MAX_PROGRAMS = 256, 1024


@dataclass(frozen=True)
class Programs:
    """One plan, lowered. Vector 0 is all zeros, and program 0 does nothing."""

    vectors: np.ndarray  # [n_vectors, d_model]
    rows: np.ndarray  # [n_programs, *ROWS_SHAPE], indices into `vectors`
    numbers: np.ndarray  # [n_programs, *NUMBERS_SHAPE]
    starts: np.ndarray  # [n_segments], the first token of each run that is treated alike
    table: np.ndarray  # [n_segments, n_taps], the program for each segment and tap

    def first_steered(self) -> int | None:
        steered = self.starts[self.table.any(axis=1)]
        return int(steered[0]) if len(steered) else None

    def digest(self) -> bytes:
        """Equal for two plans only if they steer alike."""
        digest = hashlib.sha256()
        for array in vars(self).values():
            digest.update(repr(array.shape).encode() + array.tobytes())
        return digest.digest()


def orthonormal(vectors: Sequence[np.ndarray]) -> list[np.ndarray]:
    """A basis of the vectors' span, built in order. A vector already in the span adds nothing."""
    basis: list[np.ndarray] = []
    for vector in vectors:
        rest = vector / np.linalg.norm(vector)
        for earlier in basis:
            rest = rest - (rest @ earlier) * earlier
        if (length := np.linalg.norm(rest)) > 1e-5:
            basis.append(rest / length)
    return basis


def lower(actions: Sequence[Action], shape: ModelShape) -> Programs:
    edges = {0, *(a.start for a in actions), *(a.end for a in actions if a.end is not None)}
    starts = sorted(edges)
    builder = _Builder(actions, shape.d_model)
    table = np.zeros((len(starts), shape.n_taps), np.int32)

    at_layer: list[list[int]] = [[] for _ in range(shape.n_layers)]
    for index, action in enumerate(actions):
        for layer in action.layers:
            at_layer[layer].append(index)
    for layer, here in enumerate(at_layer):
        if not here:
            continue
        if removed := tuple(i for i in here if actions[i].op == "orthogonalize"):
            for tap in (*shape.sublayer_taps(layer), *([] if layer else [shape.embedding_tap])):
                table[:, tap] = builder.program(removed)
        if others := [i for i in here if i not in removed]:
            for segment, start in enumerate(starts):
                active = tuple(i for i in others if _covers(actions[i], start))
                table[segment, layer] = builder.program(active)

    return Programs(
        vectors=np.array(builder.vectors, np.float32),
        rows=np.array(builder.rows, np.int32),
        numbers=np.array(builder.numbers, np.float32),
        starts=np.array(starts, np.int64),
        table=table,
    )


def _covers(action: Action, position: int) -> bool:
    return action.start <= position and (action.end is None or position < action.end)


class _Builder:
    """Collects the distinct programs and vectors of one plan."""

    def __init__(self, actions: Sequence[Action], d_model: int) -> None:
        self._actions = actions
        self.vectors = [np.zeros(d_model)]
        self.rows = [np.zeros(ROWS_SHAPE, int)]
        self.numbers = [np.zeros(NUMBERS_SHAPE)]
        self._vector_ids = {self.vectors[0].tobytes(): 0}
        self._program_ids: dict[tuple[int, ...], int] = {(): 0}

    def program(self, active: tuple[int, ...]) -> int:
        if active not in self._program_ids:
            self._program_ids[active] = len(self.rows)
            self._build([self._actions[i] for i in active])
            if len(self.rows) > MAX_PROGRAMS or len(self.vectors) > MAX_VECTORS:
                raise RequestError(
                    "steering",
                    f"the items overlap in too many ways (over {MAX_VECTORS} distinct vectors or "
                    f"{MAX_PROGRAMS} combinations). Use fewer distinct layer lists and spans.",
                )
        return self._program_ids[active]

    def _vector(self, vector: np.ndarray) -> int:
        index = self._vector_ids.setdefault(vector.tobytes(), len(self.vectors))
        if index == len(self.vectors):
            self.vectors.append(vector)
        return index

    def _build(self, actions: list[Action]) -> None:
        rows, numbers = np.zeros(ROWS_SHAPE, int), np.zeros(NUMBERS_SHAPE)
        shift = self.vectors[0]
        writes: list[np.ndarray] = []
        removed: list[np.ndarray] = []
        for action in actions:
            write = action.vector
            if action.op in ("ablate", "orthogonalize"):
                # Neighbouring removals act on their joint span, or the second would undo the first.
                before, removed = len(removed), orthonormal([*removed, write])
                if len(removed) == before:
                    continue
                write = removed[-1]
            else:
                removed = []
            if action.op != "add":
                if (lane := len(writes)) == LANES:
                    raise RequestError(
                        "steering",
                        f"one layer takes at most {LANES} ablate and clamp items on a token, "
                        f"and {LANES} orthogonalize items.",
                    )
                gate = action.gate
                read = gate.row if gate else write
                rows[READ][lane], rows[WRITE][lane] = self._vector(read), self._vector(write)
                numbers[:lane, lane] = [-(read @ earlier) for earlier in writes]
                numbers[BIAS, lane] = read @ shift + (gate.bias if gate else 0)
                numbers[THRESHOLD, lane] = gate.threshold if gate else -np.inf
                writes.append(write)
            shift = shift + action.size * write
        rows[SHIFT] = self._vector(shift)
        self.rows.append(rows)
        self.numbers.append(numbers)

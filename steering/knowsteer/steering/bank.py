"""The programs of the running requests, held in fixed device buffers."""

from bisect import bisect_right
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from knowsteer.steering.program import NUMBERS_SHAPE, ROWS_SHAPE, Programs


@dataclass(frozen=True)
class BankSize:
    """An amount of bank space."""

    vectors: int
    programs: int

    @staticmethod
    def needed_by(programs: Programs | None) -> "BankSize":
        if programs is None:
            return BankSize(0, 0)
        return BankSize(len(programs.vectors) - 1, len(programs.rows) - 1)

    def __add__(self, other: "BankSize") -> "BankSize":
        return BankSize(self.vectors + other.vectors, self.programs + other.programs)

    def __sub__(self, other: "BankSize") -> "BankSize":
        return BankSize(self.vectors - other.vectors, self.programs - other.programs)

    def holds(self, other: "BankSize") -> bool:
        return other.vectors <= self.vectors and other.programs <= self.programs


# 85 MB at width 4096: room for 1,024 requests that each use four vectors.
CAPACITY = BankSize(vectors=4096, programs=65536)


@dataclass(frozen=True, eq=False)
class Loaded:
    """Where one plan lies in the bank."""

    vector_ids: list[int]
    program_ids: list[int]
    starts: list[int]  # The first position of each segment.
    table: list[bytes]  # For each segment, the bank's program id at each tap, as int32.

    def ids(self, start: int, count: int) -> bytes:
        """[count, n_taps] The programs of these positions. Bytes join far faster than arrays."""
        following, ids = bisect_right(self.starts, start), b""
        while following < len(self.starts) and (inside := self.starts[following] - start) < count:
            ids += self.table[following - 1] * inside
            start, count, following = start + inside, count - inside, following + 1
        return ids + self.table[following - 1] * count


def to_device(array: np.ndarray, device: torch.device) -> Tensor:
    """Copy without making the host wait for the GPU's queue."""
    if device.type != "cuda":
        return torch.from_numpy(array.copy()).to(device)
    pinned = torch.empty(array.shape, dtype=getattr(torch, array.dtype.name), pin_memory=True)
    pinned.numpy()[...] = array
    return pinned.to(device, non_blocking=True)


class Bank:
    def __init__(self, d_model: int, room: BankSize, device: torch.device) -> None:
        self.vectors = torch.zeros(room.vectors + 1, d_model, dtype=torch.float32, device=device)
        self.rows = torch.zeros(room.programs + 1, *ROWS_SHAPE, dtype=torch.int32, device=device)
        self.numbers = self.vectors.new_zeros(room.programs + 1, *NUMBERS_SHAPE)
        self.buffers = self.vectors, self.rows, self.numbers
        self._free_vectors = list(range(room.vectors, 0, -1))
        self._free_programs = list(range(room.programs, 0, -1))
        self._unwritten: dict[Loaded, tuple[np.ndarray, ...]] = {}

    def free(self) -> BankSize:
        return BankSize(len(self._free_vectors), len(self._free_programs))

    def load(self, programs: Programs) -> Loaded:
        """Give a plan its place. It reaches the device at the next `write`."""
        need = BankSize.needed_by(programs)
        assert self.free().holds(need), "the engine admitted more plans than the bank holds"
        vector_ids = [self._free_vectors.pop() for _ in range(need.vectors)]
        program_ids = [self._free_programs.pop() for _ in range(need.programs)]
        vector_map = np.array([0, *vector_ids], np.int32)
        program_map = np.array([0, *program_ids], np.int32)
        table = [row.tobytes() for row in program_map.take(programs.table)]
        loaded = Loaded(vector_ids, program_ids, programs.starts.tolist(), table)
        rows = vector_map.take(programs.rows[1:])
        self._unwritten[loaded] = programs.vectors[1:], rows, programs.numbers[1:]
        return loaded

    def unload(self, loaded: Loaded) -> None:
        self._unwritten.pop(loaded, None)
        self._free_vectors += loaded.vector_ids
        self._free_programs += loaded.program_ids

    def write(self) -> None:
        """Copy all new plans to the device together."""
        if not self._unwritten:
            return
        plans, device = self._unwritten, self.vectors.device
        vector_ids = to_device(np.array([i for p in plans for i in p.vector_ids], np.int64), device)
        program_ids = to_device(
            np.array([i for p in plans for i in p.program_ids], np.int64), device
        )
        vectors, rows, numbers = (
            to_device(np.concatenate(parts), device) for parts in zip(*plans.values(), strict=True)
        )
        self._unwritten.clear()
        self.vectors.index_copy_(0, vector_ids, vectors)
        self.rows.index_copy_(0, program_ids, rows)
        self.numbers.index_copy_(0, program_ids, numbers)

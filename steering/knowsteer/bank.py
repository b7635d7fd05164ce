"""The programs of the running requests, held in fixed device buffers."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from knowsteer.program import COUPLING, NUMBERS_SHAPE, READ, ROWS_SHAPE, Programs


@dataclass(frozen=True)
class Room:
    """An amount of bank space."""

    vectors: int
    programs: int

    @staticmethod
    def needed_by(programs: Programs | None) -> "Room":
        if programs is None:
            return Room(0, 0)
        return Room(len(programs.vectors) - 1, len(programs.rows) - 1)

    def __add__(self, other: "Room") -> "Room":
        return Room(self.vectors + other.vectors, self.programs + other.programs)

    def __sub__(self, other: "Room") -> "Room":
        return Room(self.vectors - other.vectors, self.programs - other.programs)

    def holds(self, other: "Room") -> bool:
        return other.vectors <= self.vectors and other.programs <= self.programs


# 85 MB at width 4096: room for 1,024 requests that each use four vectors.
CAPACITY = Room(vectors=4096, programs=65536)


@dataclass(frozen=True)
class Loaded:
    """Where one plan lies in the bank."""

    vector_ids: list[int]
    program_ids: list[int]
    starts: np.ndarray  # [n_segments]
    table: np.ndarray  # [n_segments, n_taps], as the bank's own program ids


def to_device(array: np.ndarray, device: torch.device) -> Tensor:
    """Copy without making the host wait for the GPU's queue."""
    if device.type == "cuda":
        return torch.tensor(array).pin_memory().to(device, non_blocking=True)
    return torch.tensor(array, device=device)


class Bank:
    def __init__(
        self, d_model: int, gains: dict[int, np.ndarray], room: Room, device: torch.device
    ) -> None:
        """`gains` holds the post-norm gain of each tap that has one."""
        self.vectors = torch.zeros(room.vectors + 1, d_model, dtype=torch.float32, device=device)
        self.rows = torch.zeros(room.programs + 1, *ROWS_SHAPE, dtype=torch.int32, device=device)
        self.numbers = self.vectors.new_zeros(room.programs + 1, *NUMBERS_SHAPE)
        self.buffers = self.vectors, self.rows, self.numbers
        self._gains = gains
        self._free_vectors = list(range(room.vectors, 0, -1))
        self._free_programs = list(range(room.programs, 0, -1))

    def free(self) -> Room:
        return Room(len(self._free_vectors), len(self._free_programs))

    def load(self, programs: Programs) -> Loaded:
        need = Room.needed_by(programs)
        assert self.free().holds(need), "the engine admitted more plans than the bank holds"
        vector_ids = [self._free_vectors.pop() for _ in range(need.vectors)]
        program_ids = [self._free_programs.pop() for _ in range(need.programs)]
        vector_map = np.array([0, *vector_ids], np.int32)
        program_map = np.array([0, *program_ids], np.int32)
        device = self.vectors.device
        self.vectors[to_device(vector_map, device)] = to_device(programs.vectors, device)
        places = to_device(program_map, device)
        self.rows[places] = to_device(vector_map[programs.rows], device)
        self.numbers[places] = to_device(self._with_gains(programs), device)
        return Loaded(vector_ids, program_ids, programs.starts, program_map[programs.table])

    def unload(self, loaded: Loaded) -> None:
        self._free_vectors += loaded.vector_ids
        self._free_programs += loaded.program_ids

    def _with_gains(self, programs: Programs) -> np.ndarray:
        """Scaling by a gain skews the basis, so `project` needs its inverse Gram matrix."""
        numbers = programs.numbers.copy()
        for tap, gain in self._gains.items():
            if program := programs.table[0, tap]:
                skewed = programs.vectors[programs.rows[program, READ]].astype(np.float64) * gain
                numbers[program, COUPLING] = np.linalg.pinv(skewed @ skewed.T, hermitian=True)
        return numbers

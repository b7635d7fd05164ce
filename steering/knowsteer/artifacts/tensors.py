"""A profile's file of tensors. Damage to it would not show in any shape, so it has a checksum."""

import hashlib
from pathlib import Path

import numpy as np
from safetensors import safe_open
from safetensors.numpy import save

_RUN = 8  # No fitted tensor has so many zeros after so many other numbers.


def packed(tensors: dict[str, np.ndarray]) -> bytes:
    stored = {
        name: np.ascontiguousarray(each, np.float16 if each.dtype == np.float16 else np.float32)
        for name, each in tensors.items()
    }
    return save(stored, {"sha256": _digest(stored)})


def unpacked(path: Path) -> dict[str, np.ndarray]:
    """Raises `ValueError` if the file is damaged."""
    with safe_open(path, "numpy") as file:
        tensors = {name: file.get_tensor(name) for name in file.offset_keys()}
        digest = (file.metadata() or {}).get("sha256")
    if digest and digest != _digest(tensors):
        raise ValueError(f"{path.name} does not match its checksum")
    if not digest and _has_zeroed_tail(tensors):
        raise ValueError(f"{path.name} ends in zeros, as an unfinished copy does")
    return tensors


def _digest(tensors: dict[str, np.ndarray]) -> str:
    digest = hashlib.sha256()
    for name in sorted(tensors):
        digest.update(name.encode() + tensors[name].tobytes())
    return digest.hexdigest()


def _has_zeroed_tail(tensors: dict[str, np.ndarray]) -> bool:
    """For a file with no checksum. A sparse vector, or thresholds of 0, may end a sound one."""
    n_zeros = 0
    for name, tensor in reversed(tensors.items()):
        if len(nonzero := np.flatnonzero(tensor)):
            kept = tensor.ravel()[: nonzero[-1] + 1]
            is_cut = _RUN <= len(kept) < tensor.size and kept[-_RUN:].all()
            return bool(is_cut and n_zeros + tensor.size - len(kept) >= _RUN)
        if not name.endswith((".threshold", ".bias")):
            return True
        n_zeros += tensor.size
    return False

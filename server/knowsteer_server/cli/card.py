"""Stopping at an NVIDIA card that cannot be used, since serving on the CPU is seldom meant."""

import os
import re
import warnings
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import torch

from knowsteer_common.errors import KnowsteerError

DEVICES, DRIVER = Path("/dev"), Path("/proc/driver/nvidia/version")
# The oldest driver for each major version of CUDA. vLLM's wheels link CUDA 13.
_DRIVERS, _VLLM_CUDA = {"12": 525, "13": 580}, "13"
_ON_THE_CPU = 'To serve on the CPU all the same, set CUDA_VISIBLE_DEVICES="".'


def check_card(*, for_vllm: bool) -> None:
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if hidden or not any(DEVICES.glob("nvidia[0-9]*")):
        return
    found = re.search(r"\s(\d{3})\.\d+", DRIVER.read_text()) if DRIVER.exists() else None
    if not torch.version.cuda:
        raise _unusable(
            f"torch {torch.__version__} is built without CUDA. Install one that has it."
        )
    users = {"torch": torch.version.cuda.partition(".")[0]}
    users |= {"vLLM": _VLLM_CUDA} if for_vllm and _has_cuda_vllm() else {}
    for user, cuda in users.items():
        if found and int(found[1]) < (needed := _DRIVERS.get(cuda, 0)):
            raise _unusable(
                f"its driver is R{found[1]}, and {user} uses CUDA {cuda}, which needs "
                f"R{needed} or later. Upgrade the driver."
            )
    with warnings.catch_warnings(record=True, action="always") as said:
        if not torch.cuda.is_available():
            cause = str(said[-1].message).splitlines()[0] if said else "it finds no device"
            raise _unusable(f"torch cannot start CUDA: {cause.rstrip('.')}.")


def _has_cuda_vllm() -> bool:
    """A build for another CUDA, or for a CPU, says so after a + in its version."""
    try:
        return "+" not in version("vllm")
    except PackageNotFoundError:
        return False


def _unusable(cause: str) -> KnowsteerError:
    return KnowsteerError(f"This machine has an NVIDIA card, but {cause} {_ON_THE_CPU}")

"""Compile the tap for cards that this machine lacks, as `kernel.tap` itself would launch it."""

import json
from itertools import product
from types import SimpleNamespace

import torch
from triton.backends.compiler import GPUTarget
from triton.runtime import driver

from knowsteer.scoring.sensors import Sensor
from knowsteer.steering.bank import Bank, BankSize
from knowsteer_server.engines.vllm import kernel

WIDTH, TAP = 2880, kernel._tap


class CompiledOnly:
    def __getitem__(self, grid):
        return lambda *args, **options: built.append(TAP.warmup(*args, grid=grid, **options))


kernel._tap = CompiledOnly()
bank, ids = Bank(WIDTH, BankSize(4, 4), torch.device("cpu")), torch.zeros(4, 7, dtype=torch.int32)
sensor = Sensor(torch.zeros(3, WIDTH), torch.zeros(4, 5)[:, 1:4], torch.zeros(4, WIDTH))

for arch, dtype in product([80, 90], [torch.bfloat16, torch.float16]):
    driver.set_active(
        SimpleNamespace(
            get_current_device=lambda arch=arch: arch,
            get_current_stream=lambda _device: 0,
            get_current_target=lambda arch=arch: GPUTarget("cuda", arch, 32),
        )
    )
    kernel.starts_early, built = lambda _device, arch=arch: arch >= 90, []
    written, residual = (
        torch.zeros(4, 3072, dtype=dtype)[:, :WIDTH],
        torch.zeros(4, WIDTH).to(dtype),
    )
    # An attention's output, a block that returns its stream, and one with all that a tap can do.
    kernel.tap(written, None, ids, 3, None, bank, None, ids, None, 0.0)
    kernel.tap(written, None, ids, None, 0, bank, sensor, ids, None, 0.0)
    kernel.tap(written, residual, ids, 3, 0, bank, sensor, ids, torch.ones(WIDTH), 1e-6)
    for each in built:
        facts = {"cubin_bytes": len(each.asm["cubin"])}
        facts["starts_early"] = "griddepcontrol.wait" in each.asm["ptx"]
        print(json.dumps({"arch": arch, "dtype": str(dtype), **facts}))

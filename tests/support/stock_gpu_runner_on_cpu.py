"""Stock vLLM's server, made to run on a CPU as it does on a GPU."""

import runpy

import support.gpu_runner_on_cpu  # noqa: F401
from benchmarks.processes import STOCK

if __name__ == "__main__":
    runpy.run_module(STOCK, run_name="__main__")

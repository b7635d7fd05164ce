"""The `knowsteer` command, without the parts of vLLM's start that a tiny model on a CPU can skip.

vLLM's child processes import this module too.
"""

import gc

gc.set_threshold(100_000)  # Collections take a third of the time of importing vLLM.

from vllm.model_executor.models import registry  # noqa: E402

from knowsteer_server.cli import main  # noqa: E402

# vLLM imports itself anew to inspect a model's class, only so that CUDA stays uninitialised.
registry._run_in_subprocess = lambda inspect: inspect()

if __name__ == "__main__":
    main()

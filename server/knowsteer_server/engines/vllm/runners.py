"""vLLM's two model runners, reduced to one question: whose tokens are in this step?"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from knowsteer_common.errors import KnowsteerError

# Request ids in packed order, each one's first position, and each one's count of tokens.
OnStep = Callable[[Sequence[str], np.ndarray, np.ndarray], None]


def watch(runner: Any, on_step: OnStep) -> None:
    """Call `on_step` before each real forward pass. Warm-up passes do not prepare inputs."""

    def new(*args: Any, **kwargs: Any) -> Any:
        batch = prepare(*args, **kwargs)
        on_step(batch.req_ids, batch.num_computed_tokens_np, batch.num_scheduled_tokens)
        return batch

    def old(scheduler_output: Any, counts: Any) -> Any:
        prepared, batch = prepare(scheduler_output, counts), runner.input_batch
        on_step(batch.req_ids, batch.num_computed_tokens_cpu[: len(counts)].copy(), counts)
        return prepared

    if hasattr(runner, "prepare_inputs"):
        prepare, runner.prepare_inputs = runner.prepare_inputs, new
    elif hasattr(runner, "_prepare_inputs"):
        prepare, runner._prepare_inputs = runner._prepare_inputs, old
        if runner.device.type == "cpu":
            _mend_seeded_chunks(runner)
    else:
        raise KnowsteerError(f"Cannot attach to vLLM's {type(runner).__name__}.")


def _mend_seeded_chunks(runner: Any) -> None:
    """Keep vLLM 0.32 on a CPU alive when a request with a seed is prefilled in chunks.

    It samples after every chunk and then rewinds the generator, which only CUDA's can do.
    """
    sample = runner.sample_tokens

    def sample_tokens(grammar_output: Any) -> Any:
        generators, unfinished = runner.input_batch.generators, runner.discard_request_mask.np
        set_aside = {i: generators.pop(i) for i in list(generators) if unfinished[i]}
        try:
            return sample(grammar_output)
        finally:
            generators.update(set_aside)

    runner.sample_tokens = sample_tokens

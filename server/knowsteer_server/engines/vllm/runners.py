"""vLLM's two model runners, reduced to two questions: whose tokens run, and what came of them?"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from knowsteer.scoring.sensors import Sampled
from knowsteer_common.errors import KnowsteerError


class Pass(NamedTuple):
    """A forward pass, before anything is sampled from it."""

    hidden: Tensor  # [tokens, d_model], as the head takes it.
    n_sampled: np.ndarray  # For each request: 1, and its drafts.
    sampled: Sampled | None  # None if the sampler does not get its logits from the model's head.


# Request ids in packed order, each one's first position, and each one's count of tokens.
Before = Callable[[Sequence[str], np.ndarray, np.ndarray], None]
After = Callable[[Pass], None]


def watch(runner: Any, before: Before, after: After) -> None:
    """Call these around each real forward pass. Profiling passes do not prepare inputs."""
    if hasattr(runner, "prepare_inputs"):
        _watch_new(runner, before, after)
    elif hasattr(runner, "_prepare_inputs"):
        _watch_old(runner, before, after)
        if runner.device.type == "cpu":
            _mend_seeded_chunks(runner)
    else:
        raise KnowsteerError(f"Cannot attach to vLLM's {type(runner).__name__}.")


def _watch_new(runner: Any, before: Before, after: After) -> None:
    """It computes the logits while it samples, and then changes them in place."""
    model, unread = runner.get_model(), list[tuple[Tensor, np.ndarray]]()
    stock_prepare, stock_sample = runner.prepare_inputs, runner.sample
    stock_head = model.compute_logits

    def prepare_inputs(*args: Any, **kwargs: Any) -> Any:
        batch = stock_prepare(*args, **kwargs)
        before(batch.req_ids, batch.num_computed_tokens_np, batch.num_scheduled_tokens)
        return batch

    def compute_logits(*args: Any, **kwargs: Any) -> Any:
        logits = stock_head(*args, **kwargs)
        if unread:
            hidden, counts = unread.pop()
            after(Pass(hidden, counts, Sampled(counts, logits)))
        return logits

    def sample(hidden: Tensor, batch: Any, grammar_output: Any) -> Any:
        unread.append((hidden, np.diff(batch.cu_num_logits_np)))
        result = stock_sample(hidden, batch, grammar_output)
        if unread:
            after(Pass(*unread.pop(), None))
        return result

    runner.prepare_inputs, runner.sample = prepare_inputs, sample
    model.compute_logits = compute_logits


def _watch_old(runner: Any, before: Before, after: After) -> None:
    stock_prepare, stock_sample = runner._prepare_inputs, runner.sample_tokens

    def prepare_inputs(scheduler_output: Any, counts: Any) -> Any:
        prepared, batch = stock_prepare(scheduler_output, counts), runner.input_batch
        before(batch.req_ids, batch.num_computed_tokens_cpu[: len(counts)].copy(), counts)
        return prepared

    def sample_tokens(grammar_output: Any) -> Any:
        if state := runner.execute_model_state:
            counts = np.ones(runner.input_batch.num_reqs, int)
            if state.spec_decode_metadata:
                counts += state.spec_decode_metadata.num_draft_tokens
            after(Pass(state.hidden_states, counts, Sampled(counts, state.logits)))
        return stock_sample(grammar_output)

    runner._prepare_inputs, runner.sample_tokens = prepare_inputs, sample_tokens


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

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
    sampled: Sampled  # Each request counts 1, and its drafts.


# Request ids in packed order, each one's first position, and each one's count of tokens.
Before = Callable[[Sequence[str], np.ndarray, np.ndarray], None]
After = Callable[[Pass], None]
Chosen = Callable[[Tensor], None]  # The sampled ids, [requests, most drafts + 1], on the device.


def watch(runner: Any, before: Before, after: After, chosen: Chosen) -> None:
    """Call these around each real forward pass. Profiling passes do not prepare inputs."""
    if hasattr(runner, "prepare_inputs"):
        _watch_new(runner, before, after, chosen)
    elif hasattr(runner, "_prepare_inputs"):
        _watch_old(runner, before, after, chosen)
        if runner.device.type == "cpu":
            _mend_seeded_chunks(runner)
    else:
        raise KnowsteerError(f"Cannot attach to vLLM's {type(runner).__name__}.")


def _watch_new(runner: Any, before: Before, after: After, chosen: Chosen) -> None:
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
            after(Pass(hidden, Sampled(counts, logits)))
        return logits

    def sample(hidden: Tensor, batch: Any, grammar_output: Any) -> Any:
        unread.append((hidden, counts := np.diff(batch.cu_num_logits_np)))
        result = stock_sample(hidden, batch, grammar_output)
        if unread:
            unread.clear()
            after(Pass(hidden, Sampled(counts, None, hidden=True)))
        chosen(result[0].sampled_token_ids)
        return result

    runner.prepare_inputs, runner.sample = prepare_inputs, sample
    model.compute_logits = compute_logits


def _watch_old(runner: Any, before: Before, after: After, chosen: Chosen) -> None:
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
            after(Pass(state.hidden_states, Sampled(counts, state.logits)))
        return stock_sample(grammar_output)

    def sample(*args: Any, stock: Any = runner._sample) -> Any:
        output = stock(*args)
        chosen(output.sampled_token_ids)
        return output

    runner._prepare_inputs, runner.sample_tokens = prepare_inputs, sample_tokens
    runner._sample = sample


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

"""Requests that really share an engine's steps."""

from concurrent.futures import ThreadPoolExecutor

import pytest

_STEPS = {"vllm": "vllm:iteration_tokens_total_count", "transformers": "knowsteer_steps_total"}


def steps_of(served):
    return served.metric(_STEPS[served.engine])


def side_by_side(served, run, cases, *, sharing=0.25):
    """Call `run` on all the cases at once. It returns a reply as `Served.run` does, or None.

    A step gives a choice at most one token, so fewer steps than tokens prove that some were
    shared. `sharing` is the least share of steps that must be saved so. On a busy machine the
    requests can miss one another, and are then sent again.
    """
    for _ in range(5):
        before = steps_of(served)
        with ThreadPoolExecutor(len(cases)) as pool:
            replies = list(pool.map(run, cases))
        steps = steps_of(served) - before
        tokens = sum(reply["usage"]["completion_tokens"] for reply in replies if reply)
        if 0 < steps <= (1 - sharing) * tokens:
            return [reply and reply["choices"][0] for reply in replies]
    pytest.fail(f"The requests hardly shared a step: {tokens} tokens took {steps:g} steps.")

"""Wraps the engine client's `generate`, which every generating route of vLLM calls."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing
from copy import copy
from functools import partial
from typing import Any

from vllm.outputs import RequestOutput

from knowsteer.models.text import Detokenizer
from knowsteer.steering.bank import CAPACITY, BankSize
from knowsteer_common.errors import RequestError
from knowsteer_server.engines.vllm.admission import Admission
from knowsteer_server.engines.vllm.wire import KEY, Ticket, take_rows
from knowsteer_server.exchange import Job, current
from knowsteer_server.transcript import Transcript

_LONGEST_HOLD = 0.05  # Seconds.


class Frontend:
    def __init__(self, engine: Any, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._has_lora = engine.vllm_config.lora_config is not None
        self._admission = Admission(CAPACITY)
        self._jobs: dict[bytes, Job] = {}
        self._backlog = engine.engine_core.outputs_queue
        self._caught_up = asyncio.Event()
        self._caught_up.set()
        self._generate, engine.generate = engine.generate, self.generate
        processor = engine.output_processor
        self._process, processor.process_outputs = processor.process_outputs, self._take_rows
        self._states = processor.request_states

    def n_waiting(self) -> int:
        """With those whose prompt is being read, since this process cannot tell them apart."""
        return self._admission.n_waiting + sum(s.is_prefilling for s in list(self._states.values()))

    def slots_in_use(self) -> int:
        return CAPACITY.vectors - self._admission.free.vectors

    def generate(self, prompt: Any, sampling_params: Any, *args: Any, **kwargs: Any) -> Any:
        """Not a coroutine, so that a bad plan raises before the response begins."""
        exchange = current.get()
        if exchange is None or exchange.call.body.get("use_beam_search"):
            return self._generate(prompt, sampling_params, *args, **kwargs)
        tokens, skip = prompt["prompt_token_ids"], sampling_params.skip_special_tokens
        detokenizer = partial(Detokenizer, self._tokenizer, after=tokens, skip_special=skip)
        job = exchange.add_prompt(
            tokens, sampling_params.n, sampling_params.max_tokens, detokenizer
        )
        if self._has_lora and job.reading and "entropy" in (job.reading.wanted or ()):
            raise RequestError("scores", "entropy cannot be read when LoRA is enabled.")
        ticket = Ticket.issue(job.programs, job.reading)
        params = copy(sampling_params)
        params.extra_args = {**(params.extra_args or {}), KEY: ticket}
        return self._follow(ticket.id, job, self._generate(prompt, params, *args, **kwargs))

    async def _follow(
        self, ticket: bytes, job: Job, results: AsyncGenerator[RequestOutput]
    ) -> AsyncGenerator[RequestOutput]:
        held = [_Held(transcript) for transcript in job.transcripts]
        first = None
        self._jobs[ticket] = job
        try:
            async with self._admission.holding(BankSize.needed_by(job.programs)), aclosing(results):
                async for result in results:
                    if held:
                        first = first or result
                        result.prompt_logprobs = first.prompt_logprobs  # Sent only once.
                        result.outputs = [o for o in result.outputs if held[o.index].release(o)]
                    if result.outputs or not held:
                        yield result
                        if held and not result.finished:
                            await self._caught_up.wait()
        finally:
            del self._jobs[ticket]

    def _take_rows(self, outputs: list[Any], *args: Any, **kwargs: Any) -> Any:
        if self._jobs:
            self._pace()
        for ticket, request_id, start, rows in take_rows(outputs):
            if job := self._jobs.get(ticket):
                # The children of `n > 1` are named INDEX_ID.
                index = int(request_id.partition("_")[0]) if len(job.rows) > 1 else 0
                job.take_rows(index, start, rows)
        return self._process(outputs, *args, **kwargs)

    def _pace(self) -> None:
        """While later steps already wait, scored streams pause, so that vLLM merges their tokens.

        A chunk costs this process far more than a token does, so fewer chunks let it catch up.
        """
        if self._backlog.empty():
            self._caught_up.set()
        elif self._caught_up.is_set():
            self._caught_up.clear()
            asyncio.get_running_loop().call_later(_LONGEST_HOLD, self._caught_up.set)


class _Held:
    """The tokens of one choice that still wait for their scores."""

    def __init__(self, transcript: Transcript) -> None:
        self._transcript = transcript
        self._tokens: list[int] = []
        self._logprobs: list[Any] = []

    def release(self, output: Any) -> bool:
        """Make `output` hold what may leave now, and say whether anything may."""
        self._tokens += output.token_ids
        self._logprobs += output.logprobs or ()
        release = self._transcript.advance(output.token_ids, output.text, output.finish_reason)
        if release is None:
            return False
        count, output.text = release
        output.token_ids, self._tokens = self._tokens[:count], self._tokens[count:]
        if output.logprobs is not None:
            output.logprobs, self._logprobs = self._logprobs[:count], self._logprobs[count:]
        return True

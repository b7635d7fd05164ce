"""Wraps the engine client's `generate`, which every generating route of vLLM calls."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from copy import copy
from dataclasses import replace
from functools import partial
from typing import Any

from vllm.outputs import RequestOutput

from knowsteer.bank import CAPACITY, Room
from knowsteer.errors import RequestError
from knowsteer.text import Detokenizer
from knowsteer_server.engines.vllm.admission import Admission
from knowsteer_server.engines.vllm.wire import KEY, Ticket, unpack_rows
from knowsteer_server.exchange import Job, current
from knowsteer_server.transcript import Transcript


class Frontend:
    def __init__(self, engine: Any, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._has_lora = engine.vllm_config.lora_config is not None
        self._admission = Admission(CAPACITY)
        self._jobs: dict[bytes, Job] = {}
        self._generate, engine.generate = engine.generate, self.generate
        processor = engine.output_processor
        self._process, processor.process_outputs = processor.process_outputs, self._take_rows

    def generate(self, prompt: Any, sampling_params: Any, *args: Any, **kwargs: Any) -> Any:
        """Not a coroutine, so that a bad plan raises before the response begins."""
        exchange = current.get()
        if exchange is None or exchange.body.get("use_beam_search"):
            return self._generate(prompt, sampling_params, *args, **kwargs)
        tokens, skip = prompt["prompt_token_ids"], sampling_params.skip_special_tokens
        detokenizer = partial(Detokenizer, self._tokenizer, after=tokens, skip_special=skip)
        job = exchange.add_prompt(
            tokens, sampling_params.n, sampling_params.max_tokens, detokenizer
        )
        if job.reading and job.reading.entropy and self._has_lora:
            raise RequestError("scores", "entropy cannot be read when LoRA is enabled.")
        ticket = Ticket.issue(job.programs, job.reading)
        params = copy(sampling_params)
        params.extra_args = {**(params.extra_args or {}), **ticket.as_extra_args()}
        return self._follow(ticket.id, job, self._generate(prompt, params, *args, **kwargs))

    async def _follow(
        self, ticket: bytes, job: Job, results: AsyncGenerator[RequestOutput]
    ) -> AsyncGenerator[RequestOutput]:
        held = [_Held(transcript) for transcript in job.transcripts]
        first = None
        self._jobs[ticket] = job
        try:
            async with self._admission.holding(Room.needed_by(job.programs)), aclosing(results):
                async for result in results:
                    if not held:
                        yield result
                        continue
                    first = first or result
                    result.prompt_logprobs = first.prompt_logprobs  # Sent once, perhaps unreleased.
                    released = (held[output.index].release(output) for output in result.outputs)
                    result.outputs = [output for output in released if output]
                    if result.outputs:
                        yield result
        finally:
            del self._jobs[ticket]

    def _take_rows(self, outputs: list[Any], *args: Any, **kwargs: Any) -> Any:
        for output in outputs:
            if output.ec_transfer_params and KEY in output.ec_transfer_params:
                ticket, start, rows = unpack_rows(output.ec_transfer_params)
                output.ec_transfer_params = None
                if job := self._jobs.get(ticket):
                    # The children of `n > 1` are named INDEX_ID.
                    index = int(output.request_id.partition("_")[0]) if job.transcripts[1:] else 0
                    job.transcripts[index].take_rows(start, rows)
        return self._process(outputs, *args, **kwargs)


class _Held:
    """The tokens of one choice that still wait for their scores."""

    def __init__(self, transcript: Transcript) -> None:
        self._transcript = transcript
        self._tokens: list[int] = []
        self._logprobs: list[Any] = []

    def release(self, output: Any) -> Any:
        self._tokens += output.token_ids
        self._logprobs += output.logprobs or []
        release = self._transcript.advance(output.token_ids, output.text, output.finish_reason)
        if release is None:
            return None
        count, text = release
        logprobs = None if output.logprobs is None else self._logprobs[:count]
        released = replace(output, text=text, token_ids=self._tokens[:count], logprobs=logprobs)
        del self._tokens[:count], self._logprobs[:count]
        return released

"""vLLM's engine client, taught to carry a plan to the workers and to bring score rows back."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing
from copy import copy
from typing import Any

from knowsteer.artifacts.catalog import Catalog
from knowsteer.scoring.scores import Reading, Rows, Scorer, scorers_of
from knowsteer.steering.bank import CAPACITY, BankSize
from knowsteer.steering.program import Programs
from knowsteer_common.errors import RequestError
from knowsteer_server.engines.vllm.admission import Admission
from knowsteer_server.engines.vllm.wire import KEY, Ticket, take_rows
from knowsteer_server.generation.events import Delta

_LONGEST_HOLD = 0.05  # Seconds.


class Frontend:
    def __init__(self, client: Any, catalog: Catalog) -> None:
        self._client, self._scorer_of = client, scorers_of(catalog)
        self.context: int = client.model_config.max_model_len
        self._admission = Admission(CAPACITY)
        self._rows: dict[bytes, list[Rows]] = {}  # By ticket, for each choice.
        self._scorers: dict[bytes, Scorer] = {}  # By ticket.
        self._backlog = client.engine_core.outputs_queue
        self.caught_up = asyncio.Event()
        self.caught_up.set()
        processor = client.output_processor
        self._process, processor.process_outputs = processor.process_outputs, self._take_rows
        self._states = processor.request_states

    def n_waiting(self) -> int:
        """With those whose prompt is being read, since this process cannot tell them apart."""
        return self._admission.n_waiting + sum(s.is_prefilling for s in list(self._states.values()))

    def slots_in_use(self) -> int:
        return CAPACITY.vectors - self._admission.free.vectors

    async def generate(
        self,
        programs: Programs | None,
        reading: Reading | None,
        prompt: Any,
        params: Any,
        request_id: str,
        **options: Any,
    ) -> AsyncGenerator[Delta]:
        """The last arguments are those of vLLM's `generate`. A delta's source is vLLM's output."""
        ticket, params, first = Ticket.issue(programs, reading), copy(params), None
        params.extra_args = {**(params.extra_args or {}), KEY: ticket}
        rows = [Rows(reading.first) for _ in range(params.n)] if reading else []
        if reading:
            self._rows[ticket.id], self._scorers[ticket.id] = rows, self._scorer_of(reading)
        results = self._client.generate(prompt, params, request_id, **options)
        try:
            async with self._admission.holding(BankSize.needed_by(programs)), aclosing(results):
                async for result in results:
                    first = first or result
                    result.prompt_logprobs = first.prompt_logprobs  # vLLM sends them only once.
                    for output in (outputs := result.outputs):
                        if output.finish_reason == "abort":
                            cause = "The engine cut the request off, as it does at shutdown."
                            raise RequestError(None, cause, status=503)
                        yield Delta(
                            output.index,
                            output.text,
                            output.token_ids,
                            output.finish_reason,
                            output.logprobs,
                            rows[output.index] if rows else None,
                            source=(copy(result) if len(outputs) > 1 else result, output),
                        )
        finally:
            self._rows.pop(ticket.id, None)
            self._scorers.pop(ticket.id, None)

    def _take_rows(self, outputs: list[Any], *args: Any, **kwargs: Any) -> Any:
        if self._rows:
            self._pace()
        for ticket, choice, start, new in take_rows(outputs, self._scorers.get):
            if rows := self._rows.get(ticket):
                rows[choice if len(rows) > 1 else 0].extend(start, new)
        return self._process(outputs, *args, **kwargs)

    def _pace(self) -> None:
        """While later steps already wait, scored streams pause, so that vLLM merges their tokens.

        A chunk costs this process far more than a token does, so fewer chunks let it catch up.
        """
        if self._backlog.empty():
            self.caught_up.set()
        elif self.caught_up.is_set():
            self.caught_up.clear()
            asyncio.get_running_loop().call_later(_LONGEST_HOLD, self.caught_up.set)

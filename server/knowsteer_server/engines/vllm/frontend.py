"""vLLM's engine client, taught to carry a plan to the workers and to bring score rows back."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing
from copy import copy
from math import nan
from typing import Any

from knowsteer.artifacts.catalog import Catalog
from knowsteer.scoring.readings import Readings
from knowsteer.scoring.scores import Reading, Row, Rows, Scorer, scorers_of
from knowsteer.steering.bank import CAPACITY, BankSize
from knowsteer.steering.program import Programs
from knowsteer_common.errors import RequestError
from knowsteer_server.engines.vllm.admission import Admission
from knowsteer_server.engines.vllm.wire import KEY, Ticket, take_readings
from knowsteer_server.generation.events import Delta

_LONGEST_HOLD = 0.05  # Seconds.


class _Reader:
    """What has been read of one ticket's choices."""

    def __init__(self, scorer: Scorer, reading: Reading, n: int, n_prompt: int) -> None:
        self.scorer, self._judges = scorer, reading.judges
        self.rows = [Rows(reading.first) for _ in range(n)]
        self._surprises: list[dict[int, float]] = [{} for _ in range(n)]  # By position.
        self._taken = [n_prompt] * n

    def extend(self, choice: int, start: int, rows: list[Row]) -> None:
        self.rows[self._own(choice)].extend(start, rows)

    def note_surprise(self, choice: int, position: int, value: float) -> None:
        """The first stands. A preempted request samples in vain as it reads its answer again."""
        if self._judges:
            self._surprises[self._own(choice)].setdefault(position, value)

    def take_surprises(self, output: Any) -> list[float]:
        """Those of the tokens in a choice's next output. One that was not finite never came."""
        if not self._judges:
            return []
        start, known = self._taken[output.index], self._surprises[output.index]
        self._taken[output.index] = end = start + len(output.token_ids)
        return [known.pop(position, nan) for position in range(start, end)]

    def _own(self, choice: int) -> int:
        """With one choice, a request's id can begin with a number for another reason."""
        return choice if len(self.rows) > 1 else 0


class Frontend:
    def __init__(self, client: Any, catalog: Catalog, n_servers: int) -> None:
        """So many HTTP processes share the workers' bank, in equal parts."""
        self._client, self._scorer_of = client, scorers_of(catalog)
        self.context: int = client.model_config.max_model_len
        self.room = BankSize(CAPACITY.vectors // n_servers, CAPACITY.programs // n_servers)
        self._admission = Admission(self.room)
        self._readers: dict[bytes, _Reader] = {}  # By ticket.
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
        return self.room.vectors - self._admission.free.vectors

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
        reader = None
        if reading:
            n_prompt = len(prompt["prompt_token_ids"])
            reader = _Reader(self._scorer_of(reading), reading, params.n, n_prompt)
            self._readers[ticket.id] = reader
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
                            reader.rows[output.index] if reader else None,
                            surprises=reader.take_surprises(output) if reader else [],
                            source=(copy(result) if len(outputs) > 1 else result, output),
                        )
        finally:
            self._readers.pop(ticket.id, None)

    def _take_rows(self, outputs: list[Any], *args: Any, **kwargs: Any) -> Any:
        if self._readers:
            self._pace()
        for owners, readings in take_readings(outputs):
            self._share_out(owners, readings)
        return self._process(outputs, *args, **kwargs)

    def _share_out(self, owners: list[tuple[bytes, int]], readings: Readings) -> None:
        readers = [self._readers.get(ticket) for ticket, _ in owners]
        scorers = [reader.scorer if reader else None for reader in readers]
        for run, start, rows in readings.rows(scorers.__getitem__):
            if reader := readers[run]:
                reader.extend(owners[run][1], start, rows)
        for run, position, value in readings.surprises():
            if reader := readers[run]:
                reader.note_surprise(owners[run][1], position, value)

    def _pace(self) -> None:
        """While later steps already wait, scored streams pause, so that vLLM merges their tokens.

        A chunk costs this process far more than a token does, so fewer chunks let it catch up.
        """
        if self._backlog.empty():
            self.caught_up.set()
        elif self.caught_up.is_set():
            self.caught_up.clear()
            asyncio.get_running_loop().call_later(_LONGEST_HOLD, self.caught_up.set)

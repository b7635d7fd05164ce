"""Sending a run's requests: the pace, the retries, and storing each outcome as it comes."""

import asyncio
import itertools
import random
import time
from asyncio import sleep
from collections.abc import Awaitable, Callable, Iterable
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from typing import Any, TypeVar

from knowsteer_client.client import AsyncClient
from knowsteer_client.evaluation.dialect import Dialect
from knowsteer_client.evaluation.store import Failure, Progress, Result, Run, RunConfig
from knowsteer_client.replies import Json, ServerError
from knowsteer_client.terminal import ProgressLine
from knowsteer_common.errors import KnowsteerError
from knowsteer_common.questions import Question

FIRST_BACKOFF, _LONGEST_BACKOFF, _LONGEST_WAIT = 0.5, 30.0, 600.0  # Seconds.
_HOPELESS = 50  # Requests that fail in a row, retries and all, before the run stops.

T = TypeVar("T")


@dataclass
class Task:
    condition: str
    index: int
    question: Question
    retries: int = 0
    scheduled: float = 0.0

    def request(self, config: RunConfig) -> tuple[list[Json], Json]:
        condition = config.conditions[self.condition]
        fields = condition.variants[self.index % len(condition.variants)]
        # A plain request has none of our fields, so that any server takes it.
        if self.question.entity and {"steering", "scores"} & fields.keys():
            fields = {"entities": [self.question.entity], **fields}
        elif condition.is_control and fields["steering"][0].get("at", "").startswith("entity"):
            # With no entity, the direction that this is a control for moves to the prompt's end.
            fields = {"steering": [fields["steering"][0] | {"at": "prompt_end"}]}
        fields = {"temperature": 0, "max_tokens": config.max_tokens, **fields}
        return [*config.preamble, *self.question.prompt()], fields

    def result(self, **fields: Any) -> Result:
        own: Json = {"condition": self.condition, "index": self.index, "retries": self.retries}
        return Result(**self.question.__dict__ | own | fields)


Perform = Callable[["Sender", AsyncClient, Task], Awaitable[Result]]


@dataclass
class Sender:
    run: Run
    connect: Callable[[], AsyncClient]
    concurrency: int
    retries: int
    dialect: Dialect = field(default_factory=Dialect)
    sitting: float = field(default_factory=time.time)
    _start: float = field(default_factory=time.perf_counter)
    _in_a_row: int = 0

    def clock(self) -> float:
        return time.perf_counter() - self._start

    async def request(self, task: Task, send: Callable[[Json], Awaitable[T]], fields: Json) -> T:
        return await self.with_retries(task, lambda: self.dialect.call(send, fields))

    async def with_retries(self, task: Task, call: Callable[[], Awaitable[T]]) -> T:
        for attempt in itertools.count():
            try:
                return await call()
            except ServerError as error:
                if attempt >= self.retries or not _passing(error):
                    raise
                backoff = min(FIRST_BACKOFF * 2 ** min(attempt, 16), _LONGEST_BACKOFF)
                asked = min(error.retry_after or 0, _LONGEST_WAIT)
                task.retries += 1
                await sleep(max(asked, backoff * random.uniform(0.5, 1)))
        raise AssertionError

    async def send(
        self,
        tasks: Iterable[Task],
        total: int,
        perform: Perform,
        *,
        gaps: Callable[[], float] | None = None,
        concurrency: int | None = None,
    ) -> None:
        """Send the tasks that have no result yet: as fast as answers come, or `gaps` apart."""
        progress, free = self.run.progress(), asyncio.LifoQueue[AsyncClient]()
        counter = ProgressLine(total)

        async def attend(client: AsyncClient, task: Task) -> None:
            try:
                result = await perform(self, client, task)
                result.dropped = self.dialect.dropped()
                self.run.add(result)
                self._in_a_row = 0
            except ServerError as error:
                self._fail(task, error)
            free.put_nowait(client)
            counter.add()

        try:
            async with AsyncExitStack() as stack:
                # One for each request in flight: httpx's own pool slows with its size squared.
                for _ in range(min(concurrency or self.concurrency, total)):
                    free.put_nowait(await stack.enter_async_context(self.connect()))
                stack.callback(counter.clear)
                group = await stack.enter_async_context(asyncio.TaskGroup())
                due = None
                for task in tasks:
                    if progress.state(task.condition, task.index) == Progress.DONE:
                        counter.add()
                        continue
                    if gaps:
                        due = self.clock() if due is None else due + gaps()
                        await sleep(due - self.clock())
                    client = await free.get()
                    task.scheduled = self.clock() if due is None else due
                    group.create_task(attend(client, task))
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None

    def _fail(self, task: Task, error: ServerError) -> None:
        question, key = task.question, {"condition": task.condition, "index": task.index}
        about = {"label": question.label, "type": question.type}
        self.run.add(
            Failure.model_validate(key | about | {"status": error.status, "cause": str(error)})
        )
        self._in_a_row += _passing(error)
        if error.status in (401, 403, 404) or self._in_a_row >= _HOPELESS:
            raise KnowsteerError(f"Stopped: {error}")


def _passing(error: ServerError) -> bool:
    """Whether the same request could succeed later."""
    return error.status is None or error.status in (408, 429) or error.status >= 500

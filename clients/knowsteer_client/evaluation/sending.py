"""Sending a run's requests: the pace, the retries, and when to give up."""

import asyncio
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass
from typing import Any, TypeVar

from tenacity import (
    AsyncRetrying,
    RetryCallState,
    retry_if_exception,
    stop_after_attempt,
    wait_exponential,
    wait_random,
)
from tqdm import tqdm

from knowsteer_client.client import AsyncClient
from knowsteer_client.evaluation.dialect import Dialect
from knowsteer_client.evaluation.judge import JudgeError
from knowsteer_client.evaluation.prompts import Prompt
from knowsteer_client.evaluation.served import Weights
from knowsteer_client.evaluation.store import Failure, Progress, Result, Run, RunConfig
from knowsteer_client.replies import Json, ServerError
from knowsteer_common.errors import KnowsteerError
from knowsteer_common.questions import Question

FIRST_BACKOFF, _LONGEST_BACKOFF, _LONGEST_WAIT = 0.5, 30.0, 600.0  # Seconds.
HOPELESS = {ServerError: 50, JudgeError: 8}  # Failures in a row, retries and all, that stop a run.

T = TypeVar("T")


@dataclass
class Job:
    """One question under one condition."""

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
            fields = {"steering": [item | {"at": "prompt_end"} for item in fields["steering"]]}
        fields = {"temperature": 0, "max_tokens": config.max_tokens, **fields}
        question, prompt = self.question, self.question.prompt()
        if isinstance(question, Prompt) and question.documents:
            fields["documents"] = question.documents
        elif config.documents and question.context:
            bare = question.model_copy(update={"context": None}).prompt()
            if bare != prompt:  # A log's own messages stay as they were, with the context in them.
                prompt, fields["documents"] = bare, [{"text": question.context}]
        return [*config.preamble, *prompt], fields


class Sender:
    def __init__(
        self, run: Run, connect: Callable[[], AsyncClient], concurrency: int, retries: int
    ) -> None:
        self.run, self._connect = run, connect
        self._concurrency, self._retries = concurrency, retries
        earlier = next((each.fingerprint for each in run.replies()), None)
        self.weights = Weights("The server", (run.config.served or {}).get("fingerprint", earlier))
        self.began, self._start = time.time(), time.perf_counter()
        self._dialect, self._in_a_row = Dialect(), Counter[type]()
        self._stop: asyncio.Future[KnowsteerError] = asyncio.Future()

    def clock(self) -> float:
        return time.perf_counter() - self._start

    def result(self, job: Job, fingerprint: str | None, **fields: Any) -> Result:
        own: Json = {"condition": job.condition, "index": job.index, "retries": job.retries}
        own |= {"dropped": self._dialect.dropped(), "fingerprint": self.weights.check(fingerprint)}
        return Result(**job.question.__dict__ | own | fields)

    async def request(self, job: Job, send: Callable[[Json], Awaitable[T]], fields: Json) -> T:
        return await self.with_retries(job, self._dialect.call, send, fields)

    async def with_retries(self, job: Job, call: Callable[..., Awaitable[T]], *args: Any) -> T:
        async def before_retry(seconds: float) -> None:
            await self.pause(seconds)
            if self._stop.done():
                raise self._stop.result()
            job.retries += 1

        stop, retry = stop_after_attempt(self._retries + 1), retry_if_exception(may_pass)
        retrying = AsyncRetrying(before_retry, stop, _backoff, retry, reraise=True)
        return await retrying(call, *args)

    async def pause(self, seconds: float) -> None:
        await asyncio.wait([self._stop], timeout=max(seconds, 0))

    async def send(
        self,
        jobs: Iterable[Job],
        total: int,
        perform: Callable[[AsyncClient, Job], Awaitable[None]],
        *,
        gaps: Callable[[], float] | None = None,
        concurrency: int | None = None,
        trial: int = 0,
    ) -> None:
        """Perform the jobs that have no result yet: as fast as answers come, or `gaps` apart.

        The first `trial` new ones must end before more begin. When the run stops, those in
        flight still end, since their replies are paid for.
        """
        progress, free = self.run.progress(), asyncio.LifoQueue[AsyncClient]()

        async def attend(client: AsyncClient, job: Job, *, is_new: bool) -> None:
            try:
                try:
                    await perform(client, job)
                    self._in_a_row.clear()
                except ServerError as error:
                    self._fail(job, error, is_new=is_new)
            except KnowsteerError as error:
                with suppress(asyncio.InvalidStateError):  # The first cause stands.
                    self._stop.set_result(error)
            free.put_nowait(client)
            bar.update()

        async with AsyncExitStack() as stack:
            # One for each request in flight: httpx's own pool slows with its size squared.
            for _ in range(min(concurrency or self._concurrency, total)):
                free.put_nowait(await stack.enter_async_context(self._connect()))
            bar = stack.enter_context(tqdm(total=total, unit="request", leave=False, disable=None))
            group = await stack.enter_async_context(asyncio.TaskGroup())
            due, tried = None, list[asyncio.Task[None]]()
            for job in jobs:
                if (state := progress.state(job.condition, job.index)) == Progress.DONE:
                    bar.update()
                    continue
                if gaps:
                    due = self.clock() if due is None else due + gaps()
                    await self.pause(due - self.clock())
                client = await free.get()
                if self._stop.done():
                    break
                job.scheduled = self.clock() if due is None else due
                task = group.create_task(attend(client, job, is_new=state == Progress.WAITING))
                if len(tried) < trial and state == Progress.WAITING:
                    tried.append(task)
                    if len(tried) == trial:
                        await asyncio.wait(tried)
        if self._stop.done():
            raise self._stop.result()

    def _fail(self, job: Job, error: ServerError, *, is_new: bool) -> None:
        about = job.question.model_dump(include={"label", "type"})
        key: Json = {"condition": job.condition, "index": job.index}
        self.run.add(Failure(**key, **about, status=error.status, cause=str(error)))
        # A fault of one question costs nothing, and must not bar a resumed run from the rest.
        paid = isinstance(error, JudgeError) or error.status == 200
        self._in_a_row[kind := type(error)] += may_pass(error) or (paid and is_new)
        if error.status in (401, 402, 403, 404) or self._in_a_row[kind] >= HOPELESS[kind]:
            raise KnowsteerError(f"Stopped: {error}")


def may_pass(error: BaseException) -> bool:
    """Whether the same request could succeed later."""
    return isinstance(error, ServerError) and (
        error.status is None or error.status in (408, 429) or error.status >= 500
    )


def _backoff(state: RetryCallState) -> float:
    asked = getattr(state.outcome and state.outcome.exception(), "retry_after", None) or 0
    growing = wait_exponential(FIRST_BACKOFF, _LONGEST_BACKOFF) + wait_random(0, FIRST_BACKOFF)
    return max(min(asked, _LONGEST_WAIT), growing(state))

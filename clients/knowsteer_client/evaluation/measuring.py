"""Measuring how far a reply shows the behaviour, and how likely the unsteered model finds it."""

import asyncio
import math
import re
from collections.abc import Sequence
from functools import partial
from statistics import fmean
from typing import NamedTuple

from knowsteer_client.client import AsyncClient
from knowsteer_client.evaluation.judge import Judge
from knowsteer_client.evaluation.sending import Job, Sender, may_pass
from knowsteer_client.evaluation.store import Result
from knowsteer_client.replies import Json, ServerError, TokenScores
from knowsteer_common.reasoning import without_reasoning

_REMEMBERED = 1024  # Replies.
_OF_THE_PROMPT = ("chat_template_kwargs", "tools", "documents")


class Measured(NamedTuple):
    behaviour: float | None
    perplexity: float | None


def mean_of(tokens: Sequence[Json | TokenScores], name: str) -> float | None:
    """Over the tokens at which this score is a number."""
    values = [value for token in tokens if isinstance(value := token.get(name), int | float)]
    return fmean(values) if values else None


class Measurer:
    def __init__(self, sender: Sender, judge: Judge | None) -> None:
        self._sender, self._judge, self._config = sender, judge, sender.run.config
        self._begun: dict[tuple[int, str, str], asyncio.Task[Measured]] = {}

    async def measure(self, client: AsyncClient, job: Job, result: Result) -> Measured:
        """Weak steering often leaves a reply as it was, and then one measurement serves both."""
        messages, fields = job.request(self._config)
        fields = {name: fields[name] for name in _OF_THE_PROMPT if name in fields}
        if not (task := self._begun.get(key := (job.index, result.reply, repr(fields)))):
            if len(self._begun) == _REMEMBERED:
                del self._begun[next(iter(self._begun))]
            measuring = self._measure(client, job, result, messages, fields)
            task = self._begun[key] = asyncio.create_task(measuring)
        return await task

    async def _measure(
        self, client: AsyncClient, job: Job, result: Result, messages: list[Json], fields: Json
    ) -> Measured:
        behaviour, answer = self._config.behaviour, without_reasoning(result.reply).strip()
        if not answer:
            return Measured(None if behaviour.kind in ("score", "refusal") else 0.0, None)
        tokens = await self._read(client, job, messages, result.reply, fields)
        value = None  # A refusal is a class, which the reply has already.
        if behaviour.kind == "score":
            value = mean_of(tokens, behaviour.text)
        elif behaviour.kind == "pattern":
            value = float(bool(re.search(behaviour.text, answer)))
        elif behaviour.kind == "judge" and self._judge:
            says_yes = self._judge.says_yes
            value = float(await self._sender.with_retries(job, says_yes, behaviour.text, result))
        logprob = mean_of(tokens, "logprob")
        return Measured(value, None if logprob is None else math.exp(-logprob))

    async def _read(
        self, client: AsyncClient, job: Job, messages: list[Json], reply: str, fields: Json
    ) -> list[TokenScores]:
        """Steering moves the scores of its own pass, so the model reads the reply again without."""
        if not self._config.profile:
            return []
        behaviour = self._config.behaviour
        scores = {"scores": [behaviour.text]} if behaviour.kind == "score" else {}
        read = partial(client.claims, messages, reply, extra=fields | scores | {"logprobs": True})
        try:
            check = await self._sender.with_retries(job, read)
        except ServerError as error:
            if scores or may_pass(error):
                raise
            return []  # Only the perplexity is lost, and the summary counts such replies.
        if check.system_fingerprint:
            self._sender.weights.check(check.system_fingerprint)
        return check.token_scores

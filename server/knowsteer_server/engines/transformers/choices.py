"""From the engine's events to each choice's text: detokenizing, stop strings and holding back."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch

from knowsteer.models.sampling import Sampler
from knowsteer.models.text import Detokenizer
from knowsteer_common.errors import RequestError
from knowsteer_server.engines.transformers import engine as loop
from knowsteer_server.engines.transformers.protocol import Common
from knowsteer_server.exchange import Job
from knowsteer_server.transcript import Transcript, n_shown


@dataclass(frozen=True)
class Order:
    """One prompt of a request."""

    tokens: list[int]
    max_tokens: int
    detokenizer: Callable[[], Detokenizer]
    job: Job | None


@dataclass(frozen=True)
class Delta:
    index: int
    text: str
    tokens: list[tuple[loop.Token, int]]  # Each token of the text, with its character offset.
    n_generated: int  # Also counts an end token, and the tokens of a stop string.
    finish_reason: str | None


class _Choice:
    def __init__(
        self, index: int, detokenizer: Detokenizer, stop: list[str], transcript: Transcript | None
    ) -> None:
        self._index, self._detokenizer, self._stop = index, detokenizer, stop
        self.transcript = transcript
        self.finished = False
        self._text = ""
        self._sent = 0
        self._held: list[tuple[loop.Token, int]] = []

    def take(self, token: loop.Token) -> Delta | None:
        before, finish_reason = len(self._text), token.finish_reason
        self._held.append((token, before))
        if finish_reason != "stop":
            self._text += self._detokenizer.step(token.id)
        hits = [self._text.find(stop, max(before - len(stop) + 1, 0)) for stop in self._stop]
        if hits := [hit for hit in hits if hit >= 0]:
            self._text, finish_reason = self._text[: min(hits)], "stop"
        self.finished = finish_reason is not None

        safe = len(self._text) - (0 if self.finished else self._maybe_stopping())
        text, self._sent = self._text[self._sent : safe], max(safe, self._sent)
        if self.transcript:
            if not (release := self.transcript.advance([token.id], text, finish_reason)):
                return None
            count, text = release
        elif self.finished:
            count = len(self._held)
        elif text:
            count = sum(offset < safe for _, offset in self._held)
        else:
            return None
        tokens, self._held = self._held[:count], self._held[count:]
        if finish_reason:
            del tokens[n_shown([offset for _, offset in tokens], len(self._text), finish_reason) :]
        return Delta(self._index, text, tokens, count, finish_reason)

    def _maybe_stopping(self) -> int:
        """The length of the longest end of the text that begins a stop string."""
        lengths = (
            length
            for stop in self._stop
            for length in range(1, len(stop))
            if self._text.endswith(stop[:length])
        )
        return max(lengths, default=0)


async def generate(
    engine: loop.Engine,
    request: Common,
    orders: Sequence[Order],
    *,
    end_tokens: frozenset[int],
    top_logprobs: int | None,
) -> AsyncGenerator[Delta]:
    """Run `n` choices of each prompt. Closing the generator cancels them."""
    events: asyncio.Queue[tuple[int, loop.Event]] = asyncio.Queue()
    call_soon = asyncio.get_running_loop().call_soon_threadsafe

    def emit(index: int, event: loop.Event) -> None:
        call_soon(events.put_nowait, (index, event))

    choices: list[_Choice] = []
    sequences: list[loop.Sequence] = []
    for order in orders:
        job = order.job
        for place in range(request.n):
            generator = torch.Generator()
            generator.manual_seed(
                generator.seed() if request.seed is None else request.seed + place
            )
            sequences.append(
                loop.Sequence(
                    tokens=list(order.tokens),
                    max_length=len(order.tokens) + order.max_tokens,
                    end_tokens=frozenset() if request.ignore_eos else end_tokens,
                    sampler=Sampler(request.temperature, request.top_p, request.top_k, generator),
                    top_logprobs=top_logprobs,
                    programs=job.programs if job else None,
                    reading=job.reading if job else None,
                    emit=partial(emit, len(choices)),
                )
            )
            transcript = job.transcripts[place] if job and job.transcripts else None
            choices.append(_Choice(len(choices), order.detokenizer(), request.stop, transcript))

    try:
        for sequence in sequences:
            engine.submit(sequence)
        unfinished = len(choices)
        while unfinished:
            index, event = await events.get()
            if (choice := choices[index]).finished:
                continue  # The engine ran on past a stop string.
            if isinstance(event, Exception):
                raise RequestError(None, f"The engine failed: {event}", status=500)
            if isinstance(event, loop.ScoreRows):
                prompt, place = divmod(index, request.n)
                job = orders[prompt].job
                assert job
                job.take_rows(place, event.start, event.rows)
            elif delta := choice.take(event):
                if delta.finish_reason:
                    sequences[index].done = True
                    unfinished -= 1
                yield delta
    finally:
        for sequence in sequences:
            sequence.done = True

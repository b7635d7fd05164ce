"""The step loop: one thread that feeds every running request's tokens in one forward pass."""

import logging
import queue
import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import compress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from knowsteer.artifacts.catalog import Catalog
from knowsteer.models.packed import Context, NotPackable, PackedModel
from knowsteer.models.sampling import Sampler
from knowsteer.models.unpacked import UnpackedModel
from knowsteer.scoring.scores import Reading, Row
from knowsteer.scoring.sensors import Run, Sampled
from knowsteer.steering.bank import CAPACITY, BankSize, Loaded
from knowsteer.steering.check import check_taps
from knowsteer.steering.program import Programs
from knowsteer.steering.taps import Taps

# New prompts wait while the running ones hold this many tokens, to bound the key-value pool.
_BUSY_TOKENS = 2**15
_ECHO_ROWS = 64  # Prompt tokens whose whole vocabulary is in memory at once.
_RETRY = 1.0  # Seconds between an idle engine's tries to get well.

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Token:
    id: int
    finish_reason: str | None
    logprob: float = 0.0
    top: list[tuple[int, float]] = field(default_factory=list)


@dataclass(frozen=True)
class ScoreRows:
    start: int
    rows: list[Row]


@dataclass(frozen=True)
class PromptTokens:
    """The prompt has been read. With log-probabilities, this has each token after its first."""

    tokens: list[Token]


Event = Token | ScoreRows | PromptTokens | Exception


@dataclass(eq=False)
class Sequence:
    """One choice of one request. `emit` is called from the engine's thread."""

    tokens: list[int]
    max_length: int
    end_tokens: frozenset[int]
    sampler: Sampler
    top_logprobs: int | None
    programs: Programs | None
    reading: Reading | None
    emit: Callable[[Event], None]
    echo: PromptTokens | None = None  # To be filled and emitted before the first token.
    done: bool = False  # Set it from any thread to cancel.
    context: Context = field(default_factory=Context)
    plan: Loaded | None = None


class StepLoop:
    def __init__(
        self,
        model: Any,
        catalog: Catalog,
        *,
        max_seqs: int,
        max_tokens: int,
        keep_all: bool = False,
    ) -> None:
        self._taps = Taps(model, catalog, max_tokens=max_tokens, keep_all=keep_all)
        check_taps(model, self._taps)
        self._model: PackedModel | UnpackedModel
        try:
            self._model = PackedModel(model)
        except NotPackable as reason:
            log.warning("%s Its requests will take turns, which is slower.", reason)
            self._model = UnpackedModel(model)
        self._max_seqs, self._max_tokens = min(max_seqs, max_tokens), max_tokens
        self.on_step: Callable[[], None] = lambda: None
        self._inbox: queue.SimpleQueue[Sequence | None] = queue.SimpleQueue()
        self._waiting: deque[Sequence] = deque()
        self._running: list[Sequence] = []
        self._stopped, self._stopping = False, threading.Lock()
        self._runs = True  # Whether the last forward pass worked.
        self._thread = threading.Thread(target=self._serve, name="engine", daemon=True)
        self._thread.start()

    def alive(self) -> bool:
        return not self._stopped

    def healthy(self) -> bool:
        return self._runs and not self._stopped

    def n_waiting(self) -> int:
        return self._inbox.qsize() + len(self._waiting)

    def slots_in_use(self) -> int:
        return CAPACITY.vectors - self._taps.bank.free().vectors

    def submit(self, sequence: Sequence) -> None:
        with self._stopping:
            if self._stopped:
                return _finish(sequence, RuntimeError("it has stopped."))
            self._inbox.put(sequence)

    def close(self) -> None:
        self._inbox.put(None)
        self._thread.join()

    def _serve(self) -> None:
        try:
            self._loop()
        except BaseException:
            log.exception("The engine has stopped.")
        with self._stopping:
            self._stopped = True
        unread = [self._inbox.get() for _ in range(self._inbox.qsize())]
        for sequence in [*self._running, *self._waiting, *unread]:
            if sequence and not sequence.done:
                _finish(sequence, RuntimeError("it has stopped."))

    @torch.inference_mode()
    def _loop(self) -> None:
        while True:
            while not self._inbox.empty() or not (self._running or self._waiting):
                try:
                    sequence = self._inbox.get(timeout=None if self._runs else _RETRY)
                except queue.Empty:
                    self._recover()
                    continue
                if sequence is None:
                    return
                self._waiting.append(sequence)
            failed = False
            try:
                self._admit()
                if self._running:
                    self._step()
                    self._runs = True
            except Exception as error:
                log.exception("A step failed, and with it the requests in that step.")
                failed = True
                for sequence in self._running:
                    _finish(sequence, RuntimeError(str(error) or repr(error)))
            self._retire()
            if failed:  # Only now has the error let go of the step's tensors.
                self._recover()

    def _recover(self) -> None:
        """Drop the key-value pool, which may be too large to allocate, and try one token."""
        self._model.reset()
        try:
            self._taps.begin([])
            self._model.forward([(context := Context(), [0])]).sum().item()
            self._model.release(context)
            self._runs = True
        except Exception:
            self._runs = False

    def _admit(self) -> None:
        bank = self._taps.bank
        while self._waiting and len(self._running) < self._max_seqs:
            first = self._waiting[0]
            busy = sum(len(sequence.tokens) for sequence in self._running) >= _BUSY_TOKENS
            if busy or not bank.free().holds(BankSize.needed_by(first.programs)):
                return
            if not self._waiting.popleft().done:
                self._running.append(first)
                first.plan = bank.load(first.programs) if first.programs else None

    def _retire(self) -> None:
        for sequence in [s for s in self._running if s.done]:
            self._model.release(sequence.context)
            if sequence.plan:
                self._taps.bank.unload(sequence.plan)
            self._running.remove(sequence)

    def _step(self) -> None:
        if isinstance(self._model, PackedModel):
            return self._advance(self._running, self._max_tokens)
        for sequence in self._running:
            one = self._model.stepwise and sequence.context.slots
            self._advance([sequence], 1 if one else self._max_tokens)

    def _advance(self, running: list[Sequence], max_tokens: int) -> None:
        """One forward pass. Each sequence gets a token. Prompts share the rest, oldest first."""
        runs, feeds, spare = [], [], max_tokens - len(running)
        for sequence in running:
            start = len(sequence.context.slots)
            count = min(len(sequence.tokens) - start, 1 + spare)
            spare -= count - 1
            runs.append(Run(start, count, sequence.plan, sequence.reading))
            feeds.append((sequence.context, sequence.tokens[start : start + count]))
        self._taps.begin(runs)
        hidden = self._model.forward(feeds)
        self.on_step()

        lasts = np.cumsum([run.length for run in runs]) - 1
        ready = np.array([len(each.context.slots) == len(each.tokens) for each in running])
        logits = self._model.logits(hidden[lasts[ready].tolist()]) if ready.any() else None
        sensors, sampled = self._taps.sensors, Sampled(ready.astype(int), logits)
        if read := sensors.read(runs, lambda at: self._model.logits(hidden[at]), sampled):
            for index, start, rows in read():
                running[index].emit(ScoreRows(start, rows))

        for sequence, run, last in zip(running, runs, lasts.tolist(), strict=True):
            if sequence.echo:
                self._echo(
                    sequence, sequence.echo, run.start, hidden[last + 1 - run.length : last + 1]
                )
        if logits is not None:
            for sequence, row in zip(compress(running, ready), logits.cpu(), strict=True):
                try:
                    _extend(sequence, row)
                except (RuntimeError, FloatingPointError) as error:
                    _finish(sequence, error)

    def _echo(self, sequence: Sequence, echo: PromptTokens, start: int, hidden: Tensor) -> None:
        """Note the prompt's tokens that these positions predict, and emit them all at its end."""
        following = sequence.tokens[start + 1 : start + 1 + len(hidden)]
        for at in range(0, 0 if sequence.top_logprobs is None else len(following), _ECHO_ROWS):
            logits = self._model.logits(hidden[at : at + _ECHO_ROWS]).cpu()
            pairs = zip(following[at:], logits, strict=False)
            echo.tokens.extend(_token(sequence, token, None, row) for token, row in pairs)
        if len(following) < len(hidden):
            sequence.echo = None
            sequence.emit(echo)


def _extend(sequence: Sequence, logits: Tensor) -> None:
    if not logits.sum().isfinite():
        raise FloatingPointError("The model's logits are not finite.")
    token = sequence.sampler(logits)
    sequence.tokens.append(token)
    full = len(sequence.tokens) >= sequence.max_length
    finish_reason = "stop" if token in sequence.end_tokens else "length" if full else None
    event = _token(sequence, token, finish_reason, logits)
    if finish_reason:
        _finish(sequence, event)
    else:
        sequence.emit(event)


def _token(sequence: Sequence, token: int, finish_reason: str | None, logits: Tensor) -> Token:
    if sequence.top_logprobs is None:
        return Token(token, finish_reason)
    logprobs = logits.log_softmax(-1)
    values, ids = logprobs.topk(sequence.top_logprobs)
    top = list(zip(ids.tolist(), values.tolist(), strict=True))
    return Token(token, finish_reason, float(logprobs[token]), top)


def _finish(sequence: Sequence, event: Event) -> None:
    sequence.done = True
    sequence.emit(event)

"""The step loop: one thread that feeds every running request's tokens in one forward pass."""

import logging
import queue
import threading
from collections.abc import Callable
from itertools import compress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from knowsteer.artifacts.catalog import Catalog
from knowsteer.models.packed import Context, NotPackable, PackedModel
from knowsteer.models.unpacked import UnpackedModel
from knowsteer.scoring.sensors import Sampled
from knowsteer.steering.bank import CAPACITY
from knowsteer.steering.check import check_taps
from knowsteer.steering.taps import Taps
from knowsteer_common.errors import NOT_FINITE, KnowsteerError, RequestError
from knowsteer_server.config import EmbeddedConfig
from knowsteer_server.engines.transformers.scheduler import Scheduler
from knowsteer_server.engines.transformers.sequence import PromptTokens, ScoreRows, Sequence, Token

_BUDGET = 2**15  # Tokens whose keys and values are held, by default.
_ECHO_ROWS = 64  # Prompt tokens whose whole vocabulary is in memory at once.
_REST = 2.0  # Seconds between an idle engine's tries to free memory, or to get well.

log = logging.getLogger(__name__)


class StepLoop:
    def __init__(
        self,
        model: Any,
        catalog: Catalog,
        own: EmbeddedConfig,
        context: int,
        *,
        keep_all: bool,
        rounded: bool,
    ) -> None:
        self._max_tokens = own.max_num_batched_tokens
        self._taps = Taps(model, catalog, max_tokens=self._max_tokens, keep_all=keep_all)
        check_taps(model, self._taps)
        self._model: PackedModel | UnpackedModel
        try:
            self._model = PackedModel(model, rounded=rounded)
        except NotPackable as reason:
            log.warning("%s Its requests will take turns, which is slower.", reason)
            self._model = UnpackedModel(model)
        self._scheduler = Scheduler(
            self._model,
            self._taps.bank,
            max_seqs=min(own.max_num_seqs, self._max_tokens),
            budget=_budget(own.kv_cache_memory_bytes, self._model.bytes_per_token, context),
            reuse=not own.no_enable_prefix_caching,
        )
        self.on_step: Callable[[], None] = lambda: None
        self._inbox: queue.SimpleQueue[Sequence | None] = queue.SimpleQueue()
        self._stopped, self._stopping = False, threading.Lock()
        self._runs = True  # Whether the last forward pass worked.
        self._thread = threading.Thread(target=self._serve, name="engine", daemon=True)
        self._thread.start()

    def alive(self) -> bool:
        return not self._stopped

    def healthy(self) -> bool:
        return self._runs and not self._stopped

    def n_waiting(self) -> int:
        return self._inbox.qsize() + len(self._scheduler.waiting)

    def slots_in_use(self) -> int:
        return CAPACITY.vectors - self._taps.bank.free().vectors

    def submit(self, sequence: Sequence) -> None:
        with self._stopping:
            if self._stopped:
                return sequence.finish(RuntimeError("it has stopped."))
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
        for sequence in [*self._scheduler.running, *self._scheduler.waiting, *unread]:
            if sequence and not sequence.done:
                sequence.finish(RuntimeError("it has stopped."))

    @torch.inference_mode()
    def _loop(self) -> None:
        scheduler = self._scheduler
        while True:
            while not self._inbox.empty() or not (scheduler.running or scheduler.waiting):
                try:
                    sequence = self._inbox.get(timeout=_REST)
                except queue.Empty:
                    self._rest()
                    continue
                if sequence is None:
                    return
                scheduler.waiting.append(sequence)
            failed = not self._try_step()
            scheduler.retire()
            if failed:  # Only now has the error let go of the step's tensors.
                scheduler.back_off()
                self._check_health()

    def _try_step(self) -> bool:
        running = self._scheduler.running
        try:
            self._scheduler.admit()
            if running:
                self._step()
                self._runs = True
        except Exception as error:
            log.exception("A step of %d sequences failed. Only one alone fails.", len(running))
            if len(running) == 1:
                running[0].finish(RuntimeError(str(error) or repr(error)))
            return False
        return True

    def _rest(self) -> None:
        try:
            self._scheduler.rest()
        except RuntimeError:  # Shrinking takes a little memory too.
            self._scheduler.reset()
        if not self._runs:
            self._check_health()

    def _check_health(self) -> None:
        try:
            self._taps.begin([])
            self._model.forward([(context := Context(), [0])]).sum().item()
            self._model.release(context)
            self._runs = True
        except Exception:
            self._scheduler.reset()
            self._runs = False

    def _step(self) -> None:
        if isinstance(self._model, PackedModel):
            return self._advance(self._scheduler.running, self._max_tokens)
        for sequence in self._scheduler.running:
            one = self._model.stepwise and sequence.n_fed
            self._advance([sequence], 1 if one else self._max_tokens)

    def _advance(self, sequences: list[Sequence], max_tokens: int) -> None:
        planned = self._scheduler.runs(sequences, max_tokens)
        running, runs = list(planned), list(planned.values())
        self._taps.begin(runs)
        hidden = self._model.forward(
            (each.context, each.tokens[run.start : run.start + run.length])
            for each, run in planned.items()
        )
        self.on_step()

        lasts = np.cumsum([run.length for run in runs]) - 1
        ready = np.array([each.n_fed == len(each.tokens) for each in running])
        logits = self._model.logits(hidden[lasts[ready].tolist()]) if ready.any() else None
        sensors, sampled = self._taps.sensors, Sampled(ready.astype(int), logits)
        if read := sensors.read(runs, lambda at: self._model.logits(hidden[at]), sampled):
            for index, start, rows in read():
                running[index].emit(ScoreRows(start, rows))

        for sequence, run, last in zip(running, runs, lasts.tolist(), strict=True):
            if sequence.echo:
                self._echo(sequence, sequence.echo, hidden[last + 1 - run.length : last + 1])
        if logits is not None:
            for sequence, row in zip(compress(running, ready), logits.cpu(), strict=True):
                try:
                    _extend(sequence, row)
                except (RuntimeError, RequestError) as error:
                    sequence.finish(error)
        for sequence in running:
            self._scheduler.ran(sequence)

    def _echo(self, sequence: Sequence, echo: PromptTokens, hidden: Tensor) -> None:
        """Note the prompt's tokens that these positions predict, and emit them all at its end."""
        start, end = sequence.n_fed - len(hidden), min(sequence.n_fed, len(sequence.tokens) - 1)
        if sequence.top_logprobs is not None:
            for at in range(echo.first + len(echo.tokens), end, _ECHO_ROWS):
                logits = self._model.logits(hidden[at - start :][:_ECHO_ROWS]).cpu()
                pairs = zip(sequence.tokens[at + 1 :], logits, strict=False)
                echo.tokens.extend(_token(sequence, token, None, row) for token, row in pairs)
        if sequence.n_fed == len(sequence.tokens):
            sequence.echo = None
            sequence.emit(echo)


def _budget(n_bytes: int | None, bytes_per_token: int, context: int) -> int:
    """In tokens. It always holds one whole context."""
    if n_bytes is None:
        return max(_BUDGET, context)
    if (n_tokens := n_bytes // bytes_per_token) < context:
        raise KnowsteerError(
            f"--kv-cache-memory-bytes holds {n_tokens} tokens, and the context is {context}. "
            f"Give at least {context * bytes_per_token}, or a lower --max-model-len."
        )
    return n_tokens


def _extend(sequence: Sequence, logits: Tensor) -> None:
    if not logits.sum().isfinite():
        cause = "The engine failed: the model's logits are not finite."
        raise RequestError(None, cause, status=500, code=NOT_FINITE)
    token = sequence.sampler(logits)
    sequence.tokens.append(token)
    full = len(sequence.tokens) >= sequence.max_length
    finish_reason = "stop" if token in sequence.end_tokens else "length" if full else None
    event = _token(sequence, token, finish_reason, logits)
    if finish_reason:
        sequence.finish(event)
    else:
        sequence.emit(event)


def _token(sequence: Sequence, token: int, finish_reason: str | None, logits: Tensor) -> Token:
    if sequence.top_logprobs is None:
        return Token(token, finish_reason)
    logprobs = logits.log_softmax(-1)
    values, ids = logprobs.topk(sequence.top_logprobs)
    top = list(zip(ids.tolist(), values.tolist(), strict=True))
    return Token(token, finish_reason, float(logprobs[token]), top)

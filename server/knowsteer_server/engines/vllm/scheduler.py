"""vLLM's scheduler, taught to keep steered blocks apart and to pass score rows on."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import chain
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler

from knowsteer_server.engines.vllm.wire import KEY, Ticket, pack_rows

Hasher = Callable[[Any], list[bytes]]


@dataclass
class _Progress:
    """One scored request. Its rows wait here until it has a token to send them with."""

    ticket: bytes
    next_position: int
    rows: list[np.ndarray] = field(default_factory=list)

    def take(self, start: int, rows: np.ndarray) -> None:
        """A preempted request runs positions again. Only the new ones are kept."""
        if start <= self.next_position < start + len(rows):
            self.rows.append(rows[self.next_position - start :])
            self.next_position = start + len(rows)

    def flush(self) -> dict[str, Any] | None:
        if not self.rows:
            return None
        block = np.concatenate(self.rows)
        self.rows.clear()
        return pack_rows(self.ticket, self.next_position - len(block), block)


class _Scheduler(Scheduler):
    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._scored: WeakKeyDictionary[Any, _Progress] = WeakKeyDictionary()
        self._hit_limit: int | None = None
        coordinator = self.kv_cache_manager.coordinator
        find = coordinator.find_longest_cache_hit

        def find_within_limit(hashes: Any, length: int) -> Any:
            return find(hashes, length if self._hit_limit is None else min(length, self._hit_limit))

        coordinator.find_longest_cache_hit = find_within_limit

    def add_request(self, request: Any) -> None:
        if ticket := Ticket.of(request.sampling_params):
            if ticket.reading:
                self._scored[request] = _Progress(ticket.id, ticket.reading.first)
            if ticket.first_steered is not None and request._block_hasher:
                first_block = ticket.first_steered // self.hash_block_size
                request._block_hasher = _steered(request._block_hasher, first_block, ticket.digest)
                del request.block_hashes[first_block:]
                request.update_block_hashes()
        super().add_request(request)

    def _get_local_prefix_cache_hit(self, request: Any) -> Any:
        # Cached blocks hold no scores, so a hit ends before the first row that is still owed.
        progress = self._scored.get(request)
        self._hit_limit = progress.next_position if progress else None
        try:
            return super()._get_local_prefix_cache_hit(request)
        finally:
            self._hit_limit = None

    def update_from_output(self, scheduler_output: Any, model_runner_output: Any) -> Any:
        values, places = getattr(model_runner_output, KEY, (np.empty(0), []))
        owed = {}
        for request_id, start, rows, columns in places:
            if request := self.requests.get(request_id):
                owed[request_id] = self._scored[request]
                # Under async scheduling, a step can have run on a token that was then dropped.
                committed = max(request.num_tokens - start, 0)
                owed[request_id].take(start, values[rows, columns][:committed])

        outputs = super().update_from_output(scheduler_output, model_runner_output)
        if owed:
            for output in chain.from_iterable(client.outputs for client in outputs.values()):
                if progress := owed.get(output.request_id):
                    # The one free-form field. Its own feature is refused at start.
                    output.ec_transfer_params = progress.flush()
        return outputs


class _AsyncScheduler(_Scheduler, AsyncScheduler):
    pass


class EitherScheduler:
    """vLLM decides on async scheduling after the class is named, so the choice waits until now."""

    def __new__(cls, *, vllm_config: Any, **options: Any) -> Any:
        kind = _AsyncScheduler if vllm_config.scheduler_config.async_scheduling else _Scheduler
        return kind(vllm_config=vllm_config, **options)


def _steered(hasher: Hasher, first_block: int, digest: bytes) -> Hasher:
    """Blocks from `first_block` on belong to this plan. Those before it are anyone's."""

    def hash_new_blocks(request: Any) -> list[bytes]:
        return [
            plain if index < first_block else hashlib.sha256(plain + digest).digest()
            for index, plain in enumerate(hasher(request), len(request.block_hashes))
        ]

    return hash_new_blocks

"""vLLM's scheduler, taught to keep steered blocks apart and to pass score rows on."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler

from knowsteer.scoring.scores import Row
from knowsteer_server.engines.vllm.wire import KEY, Ticket

Hasher = Callable[[Any], list[bytes]]


@dataclass
class _Progress:
    """One scored request. Its rows wait here until it has a token to send them with."""

    ticket: bytes
    next_position: int
    rows: list[Row] = field(default_factory=list)

    def take(self, start: int, rows: list[Row], end: int) -> None:
        """A preempted request runs positions again. Only the new ones, up to `end`, are kept."""
        if start <= self.next_position < end:
            new = rows[self.next_position - start : end - start]
            self.rows += new
            self.next_position += len(new)

    def flush(self) -> dict[str, Any] | None:
        rows, self.rows = self.rows, []
        return {KEY: (self.ticket, self.next_position - len(rows), rows)} if rows else None


class _Scheduler(Scheduler):
    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._hit_limit: int | None = None
        coordinator = self.kv_cache_manager.coordinator
        find = coordinator.find_longest_cache_hit

        def find_within_limit(hashes: Any, length: int) -> Any:
            return find(hashes, length if self._hit_limit is None else min(length, self._hit_limit))

        coordinator.find_longest_cache_hit = find_within_limit

    def add_request(self, request: Any) -> None:
        if ticket := Ticket.of(request.sampling_params):
            if ticket.reading:
                request.knowsteer = _Progress(ticket.id, ticket.reading.first)
            if ticket.first_steered is not None and request._block_hasher:
                first_block = ticket.first_steered // self.hash_block_size
                request._block_hasher = _steered(request._block_hasher, first_block, ticket.digest)
                del request.block_hashes[first_block:]
                request.update_block_hashes()
        super().add_request(request)

    def _get_local_prefix_cache_hit(self, request: Any) -> Any:
        # Cached blocks hold no scores, so a hit ends before the first row that is still owed.
        progress = getattr(request, "knowsteer", None)
        self._hit_limit = progress.next_position if progress else None
        try:
            return super()._get_local_prefix_cache_hit(request)
        finally:
            self._hit_limit = None

    def update_from_output(self, scheduler_output: Any, model_runner_output: Any) -> Any:
        owed = {}
        for request_id, start, rows in getattr(model_runner_output, KEY, ()):
            if request := self.requests.get(request_id):
                progress = owed[request_id] = request.knowsteer
                # Under async scheduling, a step can have run on a token that was then dropped.
                progress.take(start, rows, request.num_tokens)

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

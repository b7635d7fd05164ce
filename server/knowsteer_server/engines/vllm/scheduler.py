"""vLLM's scheduler, taught to keep steered blocks apart and to pass score rows on."""

import hashlib
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler

from knowsteer_server.engines.vllm import versions
from knowsteer_server.engines.vllm.wire import KEY, Ticket

Hasher = Callable[[Any], list[bytes]]


class _Scheduler(Scheduler):
    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._hit_limit: int | None = None
        # Score rows, by the HTTP process that is owed them, until an output can carry them there.
        self._unsent: defaultdict[int, list[Any]] = defaultdict(list)
        versions.limit_cache_hits(self.kv_cache_manager.coordinator, lambda: self._hit_limit)

    def add_request(self, request: Any) -> None:
        ticket = Ticket.of(request.sampling_params)
        if ticket and ticket.first_steered is not None and request._block_hasher:
            first_block = ticket.first_steered // self.hash_block_size
            request._block_hasher = _steered(request._block_hasher, first_block, ticket.digest)
            del request.block_hashes[first_block:]
            request.update_block_hashes()
        super().add_request(request)

    def _get_local_prefix_cache_hit(self, request: Any, *bound: int | None) -> Any:
        # Cached blocks hold no scores, so a hit ends before the first row that is needed. A request
        # that resumes with some output has had the rows of all but its last token.
        ticket = Ticket.of(request.sampling_params)
        if ticket and ticket.reading and not request.num_output_tokens:
            self._hit_limit = ticket.reading.first
        try:
            return super()._get_local_prefix_cache_hit(request, *bound)
        finally:
            self._hit_limit = None

    def update_from_output(self, scheduler_output: Any, model_runner_output: Any) -> Any:
        if isinstance(model_runner_output, versions.OutputWithRows):
            requests = filter(None, map(self.requests.get, scheduler_output.num_scheduled_tokens))
            for index in {request.client_index for request in requests}:
                self._unsent[index].append(model_runner_output.rows)
        outputs = super().update_from_output(scheduler_output, model_runner_output)
        for index, client in outputs.items():
            if client.outputs and (rows := self._unsent.pop(index, None)):
                # The one free-form field. Its own feature is refused at start.
                client.outputs[0].ec_transfer_params = {KEY: rows}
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
        hashes, plain = hasher(request), first_block - len(request.block_hashes)
        if len(hashes) <= plain:
            return hashes
        request._block_hasher = hasher  # Each later hash covers the one before it.
        return hashes[:plain] + [hashlib.sha256(each + digest).digest() for each in hashes[plain:]]

    return hash_new_blocks

"""vLLM's worker, with taps on the model. They are added before torch.compile traces it."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from vllm.model_executor.model_loader import (
    BaseModelLoader,
    get_model_loader,
    register_model_loader,
)
from vllm.platforms import current_platform
from vllm.v1.outputs import AsyncModelRunnerOutput

from knowsteer.models.architecture import anatomy_of
from knowsteer.models.weights import basis_at, orthogonalize_blocks, without
from knowsteer.scoring.sensors import Run
from knowsteer.steering.bank import CAPACITY, BankSize, Loaded
from knowsteer_common.errors import KnowsteerError
from knowsteer_server.engines.vllm import runners
from knowsteer_server.engines.vllm.wire import KEY, Bundle, Ticket

if current_platform.is_cpu():
    from vllm.v1.worker.cpu_worker import CPUWorker as _Stock
else:
    from vllm.v1.worker.gpu_worker import Worker as _Stock
if current_platform.is_cuda():
    from knowsteer_server.engines.vllm.gpu_taps import GpuTaps as _Taps
else:
    from knowsteer_server.engines.vllm.taps import CompiledTaps as _Taps  # type: ignore[assignment]

# The HTTP process admits up to CAPACITY. It can learn that a request is over, at a stop string,
# just before the worker does, so the bank has some more.
_ROOM = CAPACITY + BankSize(CAPACITY.vectors // 4, CAPACITY.programs // 4)


class Worker(_Stock):
    def load_model(self, **options: Any) -> None:
        bundle = Bundle.fetch()
        self._load_edited(bundle, options)
        self._model = self.model_runner.get_model()
        max_tokens = max(
            self.scheduler_config.max_num_batched_tokens,
            self.compilation_config.max_cudagraph_capture_size or 0,
        )
        self._taps = _Taps(self._model, bundle.catalog, max_tokens=max_tokens, room=_ROOM)
        self._tickets: dict[str, Ticket] = {}  # By request id.
        self._users: Counter[bytes] = Counter()  # By ticket id.
        self._plans: dict[bytes, Loaded] = {}
        self._step: tuple[list[str], list[Run]] | None = None
        self._attach: Callable[[Any], Any] | None = None
        runners.watch(self.model_runner, self._begin)

    def _load_edited(self, bundle: Bundle, options: dict[str, Any]) -> None:
        if not bundle.removals:
            super().load_model(**options)
            return
        stock: Any = type(get_model_loader(self.load_config))
        if stock.load_model is not BaseModelLoader.load_model:
            raise KnowsteerError("--orthogonalize cannot edit weights under this --load-format.")

        class EditingLoader(stock):
            """vLLM repacks the weights for its kernels once they are loaded. The edit is before."""

            def load_weights(self, model: Any, model_config: Any) -> None:
                super().load_weights(model, model_config)
                orthogonalize_blocks(model, bundle.removals, as_published=bundle.as_published)

        register_model_loader(self.load_config.load_format)(EditingLoader)
        super().load_model(**options)
        # The output head may be the embedding itself, so its rows are edited as they are looked up.
        if (basis := basis_at(bundle.removals, 0)) is not None:
            rows = basis.to(self.device)
            for embedding in anatomy_of(self.model_runner.get_model()).embeddings:
                embedding.register_forward_hook(lambda _m, _i, output: without(output, rows))

    @torch.inference_mode()
    def execute_model(self, scheduler_output: Any) -> Any:
        for request_id in scheduler_output.finished_req_ids:
            self._forget(request_id)
        for request in scheduler_output.scheduled_new_reqs:
            if request.req_id not in self._tickets and (
                ticket := Ticket.of(request.sampling_params)
            ):
                self._admit(request.req_id, ticket)
        self._step = None
        output = super().execute_model(scheduler_output)
        if self._step:
            self._attach = self._read(*self._step)
        return output

    def sample_tokens(self, grammar_output: Any) -> Any:
        output = super().sample_tokens(grammar_output)
        attach, self._attach = self._attach, None
        if attach is None or output is None:
            return output
        return (
            _Later(output, attach) if isinstance(output, AsyncModelRunnerOutput) else attach(output)
        )

    def _admit(self, request_id: str, ticket: Ticket) -> None:
        self._tickets[request_id] = ticket
        self._users[ticket.id] += 1
        if ticket.id not in self._plans and (programs := ticket.programs()):
            self._plans[ticket.id] = self._taps.bank.load(programs)

    def _forget(self, request_id: str) -> None:
        if ticket := self._tickets.pop(request_id, None):
            self._users[ticket.id] -= 1
            if not self._users[ticket.id]:
                del self._users[ticket.id]
                if plan := self._plans.pop(ticket.id, None):
                    self._taps.bank.unload(plan)

    def _begin(
        self, request_ids: Sequence[str], starts: Sequence[int], counts: Sequence[int]
    ) -> None:
        if not self._tickets:
            return self._taps.begin([])
        runs = [
            Run(start, count, self._plans.get(ticket.id), ticket.reading)
            if (ticket := self._tickets.get(request_id))
            else Run(start, count)
            for request_id, start, count in zip(request_ids, starts, counts, strict=True)
        ]
        self._taps.begin(runs)
        self._step = list(request_ids), runs

    def _read(self, request_ids: list[str], runs: list[Run]) -> Callable[[Any], Any] | None:
        """Start this step's rows on their way to the host. The result adds them to its output."""
        hidden = self.model_runner.execute_model_state.hidden_states
        read = self._taps.sensors.read(runs, lambda at: self._model.compute_logits(hidden[at]))
        if read is None:
            return None

        tickets: list[Any] = [*map(self._tickets.get, request_ids)]

        def attach(output: Any) -> Any:
            named = [(tickets[i].id, request_ids[i], start, rows) for i, start, rows in read()]
            setattr(output, KEY, named)
            return output

        return attach


class _Later(AsyncModelRunnerOutput):
    """Under async scheduling, a step's output is collected while the next step runs."""

    def __init__(self, output: Any, attach: Callable[[Any], Any]) -> None:
        self._output, self._attach = output, attach

    def get_output(self) -> Any:
        return self._attach(self._output.get_output())

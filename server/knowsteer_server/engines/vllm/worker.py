"""vLLM's worker, with taps on the model. They are added before torch.compile traces it."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from vllm.distributed.parallel_state import get_pp_group, get_world_group
from vllm.forward_context import set_forward_context
from vllm.logger import init_logger
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.model_loader import (
    BaseModelLoader,
    get_model_loader,
    register_model_loader,
)
from vllm.platforms import current_platform
from vllm.v1.outputs import AsyncModelRunnerOutput

from knowsteer.models.architecture import anatomy_of
from knowsteer.models.weights import basis_at, orthogonalize_blocks, without
from knowsteer.scoring.sensors import Pending
from knowsteer.steering.bank import CAPACITY, BankSize
from knowsteer.steering.check import check_taps
from knowsteer.steering.plan import random_direction
from knowsteer_common.errors import KnowsteerError
from knowsteer_server.engines.vllm import runners, versions
from knowsteer_server.engines.vllm.roster import Roster
from knowsteer_server.engines.vllm.wire import OTHER_SETUP, Bundle, Ticket, packed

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

log = init_logger("vllm.knowsteer")


class _Reading(NamedTuple):
    """The present step's, until it joins that step's output."""

    owners: bytes
    pending: Pending
    n_sampled: np.ndarray


class Worker(_Stock):
    def load_model(self, **options: Any) -> None:
        bundle = Bundle.fetch()
        self._setup = bundle.setup
        if self.parallel_config.nnodes > 1:  # Unlike workers could hang in their first shared pass.
            setups = [""] * (world := get_world_group()).world_size
            torch.distributed.all_gather_object(setups, bundle.setup, world.cpu_group)
            for setup in setups:
                self.check_setup(setup)
        self._load_edited(bundle, options)
        self._model = self.model_runner.get_model()
        max_tokens = max(
            self.scheduler_config.max_num_batched_tokens,
            self.compilation_config.max_cudagraph_capture_size or 0,
        )
        taps = _Taps(
            self._model, bundle.catalog, max_tokens=max_tokens, room=_ROOM, keep_all=bundle.keep_all
        )
        if not self.lora_config:  # Its layers cannot run before the runner has mapped adapters.
            check_taps(self._model, taps, self._forward_alone)
        log.info("The taps are %s.", type(taps).__name__)
        self._roster, self._layers = Roster(taps), taps.layers
        self._sending: list[Any] = []
        self._is_stage = self.parallel_config.pipeline_parallel_size > 1
        if taps.layers.start and self.model_runner.intermediate_tensors is None:
            # The old runner makes these as it warms up, which on a CPU it does only to compile.
            self.model_runner.intermediate_tensors = self._stage_inputs(max_tokens)
        self._reading: _Reading | None = None
        runners.watch(self.model_runner, self._roster.begin, self._read, self._note_chosen)

    def check_setup(self, setup: str) -> None:
        """Each machine loads its own files by its own flags, and nothing else compares them."""
        if setup != self._setup:
            raise KnowsteerError(
                f"{OTHER_SETUP}: one has {self._setup}, and one has {setup}. "
                "Give every node the same MODEL, files and flags."
            )

    def _stage_inputs(self, n_tokens: int) -> Any:
        dtype = self.model_config.dtype
        return self._model.make_empty_intermediate_tensors(n_tokens, dtype, self.device)

    def _forward_alone(self, ids: torch.Tensor) -> Any:
        """An uncompiled pass with no cache yet, in which no token attends to another."""
        group, handed = get_pp_group(), None
        if not group.is_first_rank:  # Any stream will do, if every row has the same.
            handed = self._stage_inputs(len(ids))
            for seed, part in enumerate(handed.tensors.values(), 1):
                part[:] = torch.from_numpy(random_direction(seed, part.shape[-1]))
        layers = self.compilation_config.static_forward_context.values()
        attentions = [layer for layer in layers if isinstance(layer, Attention)]
        for layer in attentions:  # On a CPU, their output would be whatever the memory held.
            layer.forward = lambda *args, run=layer.forward, **named: run(*args, **named).zero_()
        try:
            with set_forward_context(None, self.vllm_config, len(ids), skip_compiled=True):
                output = self._model(
                    input_ids=ids, positions=torch.zeros_like(ids), intermediate_tensors=handed
                )
        finally:
            for layer in attentions:
                del layer.forward
        return output if group.is_last_rank else sum(output.tensors.values())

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
        while self._sending:  # This step will write to the same buffers.
            self._sending.pop(0).wait()
        for request_id in scheduler_output.finished_req_ids:
            self._roster.remove(request_id)
        for request in scheduler_output.scheduled_new_reqs:
            if ticket := Ticket.of(request.sampling_params):
                self._roster.add(request.req_id, ticket)
        output = super().execute_model(scheduler_output)
        if self._is_stage and scheduler_output.total_num_scheduled_tokens:
            self._relay()
        return output

    def _relay(self) -> None:
        """Only a pipeline's last stage gives output, so each hands on what has been read so far.

        Every stage has the same tickets, so all know what is to come. It follows the stream, since
        vLLM allows only the model's tensors in that message. Each layer's stream goes alone, so
        that no more than one is ever outside vLLM's memory budget.
        """
        group = get_pp_group()
        for name, place in self._roster.recorded_below(self._layers.start).items():
            place.copy_(group.recv_tensor_dict()[name])
        if not group.is_last_rank:
            for name, own in self._roster.recorded_below(self._layers.stop).items():
                # The first handle is of the description, which the group itself waits for.
                self._sending += group.isend_tensor_dict({name: own.contiguous()})[1:]

    @torch.inference_mode()
    def _read(self, done: runners.Pass) -> None:
        def logits_at(tokens: torch.Tensor) -> Any:
            # A head with adapters takes only the sampler's rows, so other tokens have no entropy.
            return None if self.lora_config else self._model.compute_logits(done.hidden[tokens])

        if read := self._roster.read(logits_at, done.sampled):
            self._reading = _Reading(*read, done.sampled.counts)

    @torch.inference_mode()
    def _note_chosen(self, chosen: torch.Tensor) -> None:
        if self._reading:
            self._reading.pending.note_chosen(chosen)

    def sample_tokens(self, grammar_output: Any) -> Any:
        output = super().sample_tokens(grammar_output)
        reading, self._reading = self._reading, None
        if reading is None or output is None:
            return output
        later, finish = isinstance(output, AsyncModelRunnerOutput), partial(_with_rows, reading)
        return versions.LaterOutput(output, finish) if later else finish(output)


def _with_rows(reading: _Reading, output: Any) -> Any:
    readings, n_sampled = reading.pending.collect(), reading.n_sampled
    if n_sampled.max() > 1:  # A prompt's unfinished chunk has no token, and no draft either.
        rejected = n_sampled - [max(len(tokens), 1) for tokens in output.sampled_token_ids]
        readings = readings._replace(rejected=rejected)
    return versions.OutputWithRows.of(output, (reading.owners, packed(readings)))

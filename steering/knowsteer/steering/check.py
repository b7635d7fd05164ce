"""A numerical check that the taps sit where they should in a model. One that fails is refused."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from inspect import signature
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from knowsteer.models.architecture import Anatomy, anatomy_of
from knowsteer.models.packed import trial_tokens
from knowsteer.scoring.sensors import Run
from knowsteer.steering.plan import Action, random_direction
from knowsteer.steering.program import lower
from knowsteer.steering.taps import Taps
from knowsteer_common.errors import KnowsteerError

# Takes token ids [rows], runs each as a sequence of its own, and gives the output [rows, any].
# Before the last stage of a pipeline, that is the stream.
Forward = Callable[[Tensor], Tensor]


@torch.no_grad()
def check_taps(model: Any, taps: Taps, forward: Forward | None = None) -> None:
    """A vector added at a layer must show up, exactly, in what the next block receives.

    The default `forward` is that of a Transformers model.
    """
    anatomy, token = anatomy_of(model), trial_tokens(model.config)[0]
    try:
        fault = _fault(
            anatomy, partial(_run, anatomy, taps, forward or partial(_alone, model), token)
        )
    except Exception as error:
        fault = f"a steered pass fails with {error!r}"
    if fault:
        raise KnowsteerError(f"This {anatomy.shape} cannot be steered, since {fault}.")


def _alone(model: Any, ids: Tensor) -> Tensor:
    # GPT-2 would embed one position for all rows, and rows are steered differently.
    takes = "position_ids" in signature(model.forward).parameters
    positions = {"position_ids": torch.zeros_like(ids)[:, None]} if takes else {}
    logits: Tensor = model(ids[:, None], use_cache=False, **positions).logits
    return logits[:, 0]


def _fault(anatomy: Anatomy, run: Callable[..., tuple[list[Tensor], Tensor]]) -> str | None:
    shape, layers = anatomy.shape, anatomy.layers
    streams, output = run([None])
    if len(streams) != len(layers):
        return "its blocks do not run once each on one stream"
    # Each row is pushed at one layer, by a quarter of the stream there. The next is left alone.
    vector, plain = random_direction(0, shape.d_model), len(layers)
    last = output if layers.stop < shape.n_layers else streams[-1]
    sizes = [float(stream.float().norm()) / 4 for stream in [*streams[1:], last]]
    pairs = [*zip(layers, sizes, strict=True)]
    pushes = [Action({}, "add", vector, size, (layer,), 0, None) for layer, size in pairs]
    # One more row loses a direction that the whole stream lies well along.
    along = normalize(torch.cat(streams).cpu().double()).sum(0).numpy()
    along /= np.linalg.norm(along)
    removal = Action({}, "orthogonalize", along, 0, tuple(range(shape.n_layers)), 0, None)
    streams, outputs = run([*pushes, None, removal if shape.family else None])
    # A later stage is handed a stream that no one has orthogonalized.
    handed = streams[0][-1].cpu().double().numpy() @ along if layers.start else 0

    tolerance = 1e-3 if streams[0].dtype == torch.float32 else 0.1
    for row, (layer, size) in enumerate(pairs):
        if torch.equal(outputs[row], outputs[plain]):
            return f"steering layer {layer} does not reach its output"
        if layer + 1 < shape.n_layers:
            after = [*streams, outputs][row + 1].cpu().double().numpy()
            if not np.linalg.norm(after[row] - after[plain] - size * vector) < tolerance * size:
                return f"a vector added at layer {layer} does not reach the next block as it is"
            # The removal can leave next to nothing, so the plain row gives the scale too.
            scale = np.linalg.norm(after[plain:], axis=1).max()
            if shape.family and not abs(after[-1] @ along - handed) < tolerance * scale:
                return f"something that is not orthogonalized writes to layer {layer}"
    return None


def _run(
    anatomy: Anatomy, taps: Taps, forward: Forward, token: int, actions: Sequence[Action | None]
) -> tuple[list[Tensor], Tensor]:
    """One token under each action: what each block receives [rows, d_model], and the output."""
    size, streams = (len(actions), anatomy.shape.d_model), list[Tensor]()

    def note(_block: Any, args: Any, kwargs: Any) -> None:
        # vLLM's blocks receive the stream in two parts, which they add up themselves.
        given = (x for x in (*args, *kwargs.values()) if isinstance(x, Tensor))
        parts = [x for x in given if x.shape[-1:] == size[1:] and x.numel() == size[0] * size[1]]
        if parts:
            streams.append(torch.stack([part.reshape(size) for part in parts]).sum(0))

    with ExitStack() as stack:
        plans = [taps.bank.load(lower([a], anatomy.shape)) if a else None for a in actions]
        for plan in filter(None, plans):
            stack.callback(taps.bank.unload, plan)
        for block in anatomy.blocks.values():
            stack.enter_context(block.register_forward_pre_hook(note, with_kwargs=True))
        stack.callback(taps.begin, [])
        taps.begin([Run(0, 1, plan) for plan in plans])
        return streams, forward(torch.full(size[:1], token, device=taps.device))

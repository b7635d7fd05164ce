"""A check at start that steering and scores get from the HTTP process to the compiled model."""

from typing import Any

from knowsteer_common.errors import KnowsteerError
from knowsteer_common.spec import parse_spec
from knowsteer_server.generation.engine import Engine
from knowsteer_server.generation.events import Delta
from knowsteer_server.generation.request import GenerationRequest
from knowsteer_server.generation.stream import generate, plan_request
from knowsteer_server.service import Service

_BODY = {
    "prompt": "The capital of France is",
    "max_tokens": 2,
    "ignore_eos": True,
    "temperature": 0,
    "logprobs": 5,
}
# prompt_scores keeps the prefix cache out of it, so that each run does the same arithmetic.
_SCORES = {"scores": [], "prompt_scores": True}


async def check_taps(service: Service, engine: Engine, *, dummy: bool) -> None:
    """`dummy` weights give the same logits whatever happens, so only the plumbing is checked."""
    push: dict[str, Any] = {"random": 0, "alpha": 1e3}
    items = {
        **{f"block {i}": push | {"layers": [i]} for i in range(service.catalog.shape.n_layers)},
        "generated tokens": push | {"layers": [0], "at": "generated"},
    }
    if service.catalog.shape.family:
        items["attention and MLP outputs"] = {"random": 0, "op": "orthogonalize"}

    async def logprobs(*steering: dict[str, Any]) -> Any:
        spec = parse_spec(_SCORES | {"steering": list(steering)})
        request = GenerationRequest(False, dict(_BODY), spec, service.catalog, spec.steering)
        try:
            async with engine.render(request, None) as rendered:
                (plan,) = await plan_request(service, request, rendered.prompts)
                return [e.logprobs async for e in generate(plan) if isinstance(e, Delta)]
        except Exception as error:
            raise _failure(f"A scored request failed with {error!r}") from error

    plain = await logprobs()
    for place, item in items.items():
        if await logprobs(item) == plain and not dummy:
            raise _failure(f"Steering {place} does not move the logits")


def _failure(what: str) -> KnowsteerError:
    return KnowsteerError(
        f"{what}, so this model cannot be served under these vLLM settings. "
        "Try --engine transformers."
    )

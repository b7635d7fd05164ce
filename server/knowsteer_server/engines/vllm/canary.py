"""A check at start that steering and scores get from the HTTP layer to the compiled model."""

from typing import Any

import httpx

from knowsteer_common.errors import KnowsteerError
from knowsteer_server.passes import COMPLETIONS
from knowsteer_server.service import Service

# prompt_scores keeps the prefix cache out of it, so that each run does the same arithmetic.
_REQUEST = {
    "prompt": "The capital of France is",
    "max_tokens": 2,
    "ignore_eos": True,
    "temperature": 0,
    "logprobs": 5,
    "prompt_scores": True,
}


async def check_taps(app: Any, service: Service, api_keys: list[str], *, dummy: bool) -> None:
    """`dummy` weights give the same logits whatever happens, so only the plumbing is checked."""
    push: dict[str, Any] = {"random": 0, "alpha": 1e3}
    items = {
        **{f"block {i}": push | {"layers": [i]} for i in range(service.catalog.shape.n_layers)},
        "generated tokens": push | {"layers": [0], "at": "generated"},
        "attention and MLP outputs": {"random": 0, "op": "orthogonalize"},
    }
    headers = {"Authorization": f"Bearer {api_keys[0]}"} if api_keys else {}
    in_process = httpx.ASGITransport(app, raise_app_exceptions=False)

    async with httpx.AsyncClient(transport=in_process, base_url="http://localhost") as http:

        async def logprobs(*steering: dict[str, Any]) -> Any:
            body = {**_REQUEST, "steering": steering}
            response = await http.post(COMPLETIONS, json=body, headers=headers)
            if not response.is_success or "knowledge" not in response.json()["choices"][0]:
                raise _failure(f"A scored request gave {response.text[:300]}")
            return response.json()["choices"][0]["logprobs"]

        plain = await logprobs()
        for place, item in items.items():
            if await logprobs(item) == plain and not dummy:
                raise _failure(f"Steering {place} does not move the logits")


def _failure(what: str) -> KnowsteerError:
    return KnowsteerError(
        f"{what}, so this model cannot be served under these vLLM settings. "
        "Try --engine transformers."
    )

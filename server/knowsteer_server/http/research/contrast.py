"""The mean stream of some texts or chats. A contrast vector is the difference of two."""

from typing import Any, Literal

import numpy as np
from starlette.requests import Request

from knowsteer_common.errors import RequestError
from knowsteer_server.http.batch import Batch, Prompts
from knowsteer_server.http.research.activations import SINK, Activations, Wanted

Pooling = Literal["last", "mean"]


async def mean_stream(
    activations: Activations,
    http: Request,
    layers: tuple[int, ...],
    pooling: Pooling,
    side: str,
    examples: list[Any],
) -> np.ndarray:
    """[layers, d_model]. Each example counts once, however long it is. `side` is its field."""

    async def pooled(index: int) -> np.ndarray:
        example = examples[index]
        # An answer is read on its own last word, and a question where its answer is to begin.
        answered = isinstance(example, list) and example[-1].get("role") == "assistant"
        given: Any = {"prompt" if isinstance(example, str) else "messages": example}
        at: Any = "message" if pooling == "mean" or answered else "last"
        wanted = Wanted(**given, layers=list(layers), at=at, include=["positions"])
        (read,) = await activations.read(wanted, http)
        if read["positions"][-1] == 0:
            raise RequestError(side, f"needs two tokens or more. {SINK}")
        own = slice(None) if pooling == "mean" else slice(-1, None)
        return np.stack([read[str(layer)][own].mean(0, np.float64) for layer in layers])

    try:  # Each is read alone and pooled at once, so that their tokens are never all in memory.
        streams = await Batch(Prompts(prompt=examples)).map(pooled)
    except RequestError as error:
        cause = error.cause.replace("in prompt[", f"in {side}[", 1)
        raise RequestError(side, cause, status=error.status, code=error.code) from None
    return np.asarray(np.mean(streams, 0))

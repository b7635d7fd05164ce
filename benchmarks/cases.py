"""What is compared: each case is a server, and the fields that its requests carry."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from benchmarks.models import TEMPLATE_TOKENS, Model
from benchmarks.waves import Body

BASELINE = "stock"
_LATENTS = ["known_latent", "unknown_latent", "epistemic"]


@dataclass(frozen=True)
class Case:
    server: str
    fields: Callable[[int, int], Body] = lambda _index, _n_layers: {}


def _steered(setting: int, n_layers: int) -> Body:
    """Its own vector, size and layer, on every token."""
    layer = (n_layers // 2 + setting) % n_layers
    item = {"random": setting, "alpha": 1 + setting / 256, "layers": [layer]}
    return {"steering": [item], "scores": True}


CASES = {
    BASELINE: Case("stock"),
    "idle": Case("ours"),
    "steered": Case("ours", _steered),
    "steered-alike": Case("ours", lambda _, n_layers: _steered(0, n_layers)),
    "steered-latents": Case("ours", lambda *given: _steered(*given) | {"scores": _LATENTS}),
    "claims": Case("ours", lambda *given: _steered(*given) | {"claims": True}),
    "orthogonalized": Case(
        "ours", lambda index, _: {"steering": [{"random": index, "op": "orthogonalize"}]}
    ),
    "edited": Case("edited"),
    "eager": Case("eager"),
    "stock-again": Case("stock-again"),
}


@dataclass(frozen=True)
class Workload:
    prompt_tokens: int
    output_tokens: int

    def bodies(self, case: Case, model: Model, count: int, rng: np.random.Generator) -> list[Body]:
        """Fresh prompts, so that no wave finds its own in the prefix cache."""
        prompts = rng.integers(
            5, model.config.vocab_size, (count, self.prompt_tokens - TEMPLATE_TOKENS)
        )
        return [
            {
                "model": str(model.folder),
                "messages": [{"role": "user", "content": " ".join(f"w{t}" for t in tokens)}],
                "max_tokens": self.output_tokens,
                "temperature": 0,
                "ignore_eos": True,
                **case.fields(index, model.config.num_hidden_layers),
            }
            for index, tokens in enumerate(prompts)
        ]

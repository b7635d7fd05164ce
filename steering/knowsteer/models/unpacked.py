"""A model's own forward pass and cache, for one that cannot be packed. It runs one sequence."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from knowsteer.models.architecture import shape_of
from knowsteer.models.packed import Context, agree, trial_tokens
from knowsteer_common.errors import KnowsteerError


class UnpackedModel:
    """It has `PackedModel`'s methods, but what `forward` returns is already the logits."""

    def __init__(self, model: Any) -> None:
        self.model = model
        model.set_attn_implementation("eager")  # The others can skip a cap on attention's logits.
        # An estimate, since some of its layers may share keys or keep a state of fixed size.
        shape = shape_of(model.config)
        self.bytes_per_token: int = 2 * shape.n_layers * shape.d_model * model.dtype.itemsize
        self._trial = tokens = trial_tokens(model.config)
        with torch.inference_mode():
            whole = model(torch.tensor([tokens], device=model.device), use_cache=False).logits[0]
        # Some recurrent layers take several tokens at once only at a sequence's start.
        self.stepwise = not self._agrees(whole, (5, 1, len(tokens) - 6))
        if self.stepwise and not self._agrees(whole, (len(tokens) - 2, 1, 1)):
            raise KnowsteerError(
                f"Models of type {model.config.model_type!r} are not supported, since their "
                "logits differ with and without a cache."
            )

    def forward(self, feeds: Iterable[tuple[Context, Sequence[int]]]) -> Tensor:
        ((context, tokens),) = feeds
        return self._logits(context, tokens)

    def logits(self, hidden: Tensor) -> Tensor:
        return hidden.float()

    def release(self, context: Context) -> None:
        context.cache = {}

    def reset(self, _capacity: int = 0) -> None:
        """Each context holds its own cache, so there is nothing else to free."""

    @torch.inference_mode()
    def _logits(self, context: Context, tokens: Sequence[int]) -> Tensor:
        ids = torch.tensor([tokens], device=self.model.device)
        output = self.model(ids, use_cache=True, **context.cache)
        context.cache = {k: output[k] for k in ("past_key_values", "cache_params") if k in output}
        context.slots.extend([0] * len(tokens))  # They only count its tokens.
        logits: Tensor = output.logits[0]
        return logits

    def _agrees(self, whole: Tensor, counts: Sequence[int]) -> bool:
        context = Context()
        try:
            parts = [self._logits(context, self._trial[len(context.slots) :][:n]) for n in counts]
        except Exception:
            return False
        return agree(torch.cat(parts), whole, self.model.dtype)

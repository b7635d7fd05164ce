"""`knowsteer.steer`: a request's steering, applied to a Transformers model in this process."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import Cache

from knowsteer.artifacts.catalog import Catalog, open_catalog
from knowsteer.models.chat import closing_of
from knowsteer.models.loading import load_tokenizer
from knowsteer.models.text import pieces_of
from knowsteer.scoring.sensors import Run
from knowsteer.steering.bank import BankSize, Loaded
from knowsteer.steering.check import check_taps
from knowsteer.steering.plan import needs_layout, resolve
from knowsteer.steering.program import Programs, lower
from knowsteer.steering.prompt import Layout, find_mentions, layout_at, raw_layout
from knowsteer.steering.taps import Taps
from knowsteer_common.errors import KnowsteerError, RequestError
from knowsteer_common.spec import Spec, parse_spec


@contextmanager
def steer(
    model: Any,
    spec: Sequence[Mapping[str, Any]] | Mapping[str, Any],
    *,
    tokenizer: Any = None,
    profile: str | Path | None = None,
    saes: Mapping[str, str | Path] | None = None,
    directions: str | Path | None = None,
) -> Iterator[list[list[dict[str, Any]]]]:
    """Steer `model(...)` and `model.generate(...)` until the block ends. No weight changes.

    Args:
        model: A Transformers causal language model, on one device.
        spec: A request's `steering` list, one item of it, or `{"steering": ..., "entities": ...}`.
        tokenizer: Used to find entities and the prompt's end. Default: the model's own.
        profile: A folder, or a bundled profile's name. Default: the one bundled for the model.
        saes: Names for SAEs, each given as `RELEASE:ID` or `PATH[@LAYER]`.
        directions: A folder of your own vectors, as `knowsteer serve --directions` takes it.

    Yields:
        A list that holds the receipt of each prompt in the latest batch.
    """
    if not isinstance(spec, Mapping):
        spec = {"steering": list(spec)}
    elif "steering" not in spec:
        spec = {"steering": [dict(spec)]}
    parsed = parse_spec(spec)
    if parsed.scores or parsed.prompt_scores:
        raise RequestError("scores", "knowsteer.steer only steers. Scores come from the server.")
    if parsed.guard or parsed.entities == "auto":
        raise RequestError(None, 'Only the server has a guard, and "entities": "auto".')
    catalog = open_catalog(model.name_or_path, model.config, profile, saes or {}, directions)
    # A stand-in prompt, so that a bad item fails here and not inside a forward pass.
    resolve(parsed.steering, catalog, Layout(1, 0, (("", 0),) if parsed.entities else ()))

    if not catalog.shape.family:
        n_layers = catalog.shape.n_layers
        taps = Taps(model, max_tokens=1, room=BankSize(n_layers, n_layers))
        try:
            check_taps(model, taps)
        finally:
            taps.remove()

    follower = _Follower(model, parsed, catalog, tokenizer)
    with ExitStack() as stack:
        stack.callback(follower.detach)
        # Taps go ahead of earlier ones. Prepending here too makes an outer block steer first.
        # Some unlisted families call past their base model, and so would miss a hook on it.
        register = (model.base_model if catalog.shape.family else model).register_forward_pre_hook
        stack.enter_context(register(follower.before_forward, with_kwargs=True, prepend=True))
        if hasattr(model, "generate"):
            if "generate" in vars(model):
                stack.callback(setattr, model, "generate", model.generate)
            else:
                stack.callback(delattr, model, "generate")
            model.generate = follower.around(model.generate)
        yield follower.receipts


class _Follower:
    """Tracks which tokens of each forward pass are prompt, and which are generated."""

    def __init__(self, model: Any, spec: Spec, catalog: Catalog, tokenizer: Any) -> None:
        self._model, self._spec, self._catalog, self._given = model, spec, catalog, tokenizer
        self.receipts: list[list[dict[str, Any]]] = []
        self._generating = False
        self._prompts: list[tuple[int, Programs]] = []  # Each prompt's left padding and plan.
        self._taps: Taps | None = None
        self._plans: list[Loaded] = []

    @cached_property
    def _tokenizer(self) -> Any:
        return load_tokenizer(self._model.name_or_path) if self._given is None else self._given

    def detach(self) -> None:
        if self._taps:
            self._taps.remove()
        self._taps = None

    def around(self, generate: Any) -> Any:
        """Inside `generate`, a pass with an empty cache need not be a whole prompt."""

        def steered(*args: Any, **kwargs: Any) -> Any:
            ids = args[0] if args else kwargs.get("input_ids", kwargs.get("inputs"))
            self._start(ids, kwargs.get("attention_mask"))
            self._generating = True
            try:
                return generate(*args, **kwargs)
            finally:
                self._generating = False

        return steered

    def before_forward(self, _module: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        ids: Any = args[0] if args else kwargs.get("input_ids")
        # Found by type, since its keyword differs between versions of Transformers.
        cache = next((v for v in (*args, *kwargs.values()) if isinstance(v, Cache)), None)
        past = 0 if cache is None else int(cache.get_seq_length())
        if past == 0 and not self._generating:
            self._start(ids, kwargs.get("attention_mask"))
        if not self._prompts:
            raise KnowsteerError(
                "The cache was filled outside this block. Run the prompt inside it."
            )

        batch, length = ids.shape
        if self._taps is None or self._taps.max_tokens < batch * length:
            self.detach()
            room = sum(
                (BankSize.needed_by(programs) for _, programs in self._prompts), BankSize(0, 0)
            )
            # Transformers records hidden states with hooks, which may be older than ours.
            self._taps = Taps(self._model, max_tokens=batch * length, room=room, first=True)
            self._plans = [self._taps.bank.load(programs) for _, programs in self._prompts]
        runs = []
        for row in range(batch):
            prompt = row * len(self._prompts) // batch  # Beams and samples repeat each prompt.
            start = past - self._prompts[prompt][0]
            padding = min(max(-start, 0), length)
            runs += [Run(0, padding), Run(max(start, 0), length - padding, self._plans[prompt])]
        self._taps.begin(runs)

        # GPT-2 would embed one row of positions for the whole batch, and rows steer differently.
        if not self._catalog.shape.family:
            return None
        if (positions := kwargs.get("position_ids")) is None:
            positions = torch.arange(past, past + length, device=ids.device)
        return args, {**kwargs, "position_ids": positions.expand(batch, length)}

    def _start(self, ids: Tensor | None, mask: Tensor | None) -> None:
        if ids is None:
            raise KnowsteerError("knowsteer.steer needs input_ids, to find positions in them.")
        self.detach()
        self._prompts = []
        self.receipts.clear()
        real = mask.bool() if mask is not None and mask.dim() == 2 else ids >= 0
        for tokens, kept in zip(ids, real, strict=True):
            actions = resolve(
                self._spec.steering, self._catalog, self._layout(tokens[kept].tolist())
            )
            self._prompts.append((int(kept.int().argmax()), lower(actions, self._catalog.shape)))
            self.receipts.append([action.receipt() for action in actions])

    def _layout(self, tokens: list[int]) -> Layout:
        if not self._spec.entities and not needs_layout(self._spec.steering, self._catalog):
            return Layout(len(tokens), len(tokens) - 1)
        if not all(isinstance(entity, str) for entity in self._spec.entities):
            raise RequestError("entities", "a model sees no messages, so give names, not spans.")
        pieces = pieces_of(self._tokenizer, tokens)
        text, closing = "".join(pieces), closing_of(self._tokenizer)
        if not closing or not text.endswith(closing):
            return raw_layout(pieces, self._spec.entities)
        own = text.removesuffix(closing)
        mentions = find_mentions([own], self._spec.entities)
        return layout_at(pieces, [(m.text, m.end) for m in mentions], len(own))

"""`knowsteer.steer`: a request's steering and scores, on a Transformers model in this process."""

from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from copy import copy
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import Cache

from knowsteer.artifacts.catalog import Catalog, open_catalog
from knowsteer.artifacts.sae_loading import load_sae
from knowsteer.models.loading import load_tokenizer
from knowsteer.models.text import pieces_of
from knowsteer.scoring.scores import Reading, Rows, Scorer, scorer_for
from knowsteer.scoring.sensors import Run
from knowsteer.steering.bank import BankSize, Loaded
from knowsteer.steering.check import check_taps
from knowsteer.steering.conditions import decided, highest, positions_of, scores_of
from knowsteer.steering.plan import needs_layout, resolve
from knowsteer.steering.program import Programs, lower
from knowsteer.steering.prompt import Layout
from knowsteer.steering.rendered import last_user_tokens, layout_of
from knowsteer.steering.taps import Taps
from knowsteer_common.errors import KnowsteerError, RequestError
from knowsteer_common.spec import FIELDS, Item, Spec, parse_spec

Json = dict[str, Any]


class _Prompt(NamedTuple):
    padding: int  # On its left.
    end: int  # Where any padding on its right begins.
    layout: Layout
    programs: Programs


@dataclass
class _Sequence:
    """One row of a batch, and all that has been read of it."""

    layout: Layout
    tokens: list[int] = field(default_factory=list)
    rows: Rows = field(default_factory=lambda: Rows(0))


class Results(list[list[Json]]):
    """The receipt of each prompt in the latest batch, and the scores of each of its sequences."""

    def __init__(self, follower: "_Follower") -> None:
        self._follower = follower

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or a pickle takes the receipts, and not the model."""
        return list, (list(self),)

    @property
    def scores(self) -> list[list[Json]]:
        """An entry like those of `token_scores` for each token that was fed, prompt included."""
        scorer, tokenizer = self._scorer, self._follower.tokenizer
        return [
            [
                scorer.token(each.rows, index, {"index": index, "token": piece})
                for index, piece in enumerate(pieces_of(tokenizer, each.tokens))
            ]
            for each in self._follower.sequences
        ]

    @property
    def knowledge(self) -> list[Json]:
        """`risk` and `entities`, as in a response's `knowledge`."""
        scorer = self._scorer
        return [
            {
                "risk": scorer.risk(each.rows, each.layout.n_tokens),
                "entities": [
                    {"text": text, **scorer.entity(each.rows, at)}
                    for text, at in each.layout.entities
                ],
            }
            for each in self._follower.sequences
        ]

    @property
    def _scorer(self) -> Scorer:
        if self._follower.scorer is None:
            raise KnowsteerError('Nothing was read. Give knowsteer.steer "scores": True.')
        return self._follower.scorer


@contextmanager
def steer(
    model: Any,
    spec: Sequence[Mapping[str, Any]] | Mapping[str, Any],
    *,
    tokenizer: Any = None,
    profile: str | Path | None = None,
    saes: Mapping[str, Any] | None = None,
    directions: str | Path | None = None,
) -> Iterator[Results]:
    """Steer and score `model(...)` and `model.generate(...)` until the block ends.

    Args:
        model: A Transformers causal language model, on one device. No weight changes.
        spec: A request's `steering` list, one item of it, or a mapping of `steering`, `entities`
            and `scores`. Tensors and NumPy values may stand for lists and numbers.
        tokenizer: Used to find entities and the prompt's end. Default: the model's own.
        profile: A folder, or a bundled profile's name. Default: the one bundled for the model.
        saes: Names for SAEs, each a sae-lens object, `RELEASE:ID` or `PATH[@LAYER]`.
        directions: A folder of your own vectors, as `knowsteer serve --directions` takes it.

    Yields:
        A list that holds the receipt of each prompt in the latest batch. If scores were asked
        for, its `scores` and `knowledge` hold those of each sequence.
    """
    parsed, sources = _parse(spec), saes or {}
    files = {name: each for name, each in sources.items() if isinstance(each, str | Path)}
    catalog = open_catalog(model.name_or_path, model.config, profile, files, directions)
    objects = {name: load_sae(sources[name], catalog.shape) for name in sources.keys() - files}
    catalog = replace(catalog, saes=catalog.saes | objects)
    # A stand-in prompt, so that a bad item fails here and not inside a forward pass.
    resolve(parsed.steering, catalog, Layout(1, 0, (("", 0),) if parsed.entities else ()))

    if not catalog.shape.family:
        n_layers = catalog.shape.n_layers
        taps = Taps(model, max_tokens=1, room=BankSize(n_layers, n_layers))
        try:
            check_taps(model, taps)
        finally:
            taps.remove()

    with _followed(model, parsed, catalog, tokenizer) as follower:
        yield follower.results


@contextmanager
def _followed(model: Any, spec: Spec, catalog: Catalog, tokenizer: Any) -> Iterator["_Follower"]:
    follower = _Follower(model, spec, catalog, tokenizer)
    with ExitStack() as stack:
        stack.callback(follower.detach)
        # Taps go ahead of earlier ones. Prepending here too makes an outer block steer first.
        # Some unlisted families call past their base model, and so would miss a hook on it.
        register = (model.base_model if catalog.shape.family else model).register_forward_pre_hook
        stack.enter_context(register(follower.before_forward, with_kwargs=True, prepend=True))
        if follower.scorer:
            stack.enter_context(model.register_forward_pre_hook(follower.widen, with_kwargs=True))
            stack.enter_context(model.register_forward_hook(follower.after_forward, prepend=True))
        if hasattr(model, "generate"):
            if "generate" in vars(model):
                stack.callback(setattr, model, "generate", model.generate)
            else:
                stack.callback(delattr, model, "generate")
            model.generate = follower.around(model.generate)
        yield follower


def _without_hooks(module: nn.Module) -> nn.Module:
    """It shares the weights. No block steers it, not even an outer one, and no hook sees it run."""
    bare = copy(module)
    bare._forward_hooks, bare._forward_pre_hooks = OrderedDict(), OrderedDict()
    bare._modules = {k: v if v is None else _without_hooks(v) for k, v in module._modules.items()}
    return bare


def _parse(spec: Sequence[Mapping[str, Any]] | Mapping[str, Any]) -> Spec:
    if not isinstance(spec, Mapping):
        spec = {"steering": spec}
    elif spec.keys().isdisjoint(FIELDS):
        spec = {"steering": [spec]}
    parsed = parse_spec(_plain(spec))
    if parsed.guard or parsed.claims or parsed.entities == "auto":
        raise RequestError(None, 'Only the server has a guard, claims and "entities": "auto".')
    return parsed


def _plain(value: Any) -> Any:
    """As JSON would give it."""
    if isinstance(value, Mapping):
        return {key: _plain(each) for key, each in value.items()}
    if isinstance(value, Sequence) and not isinstance(value, str):
        return [*map(_plain, value)]
    if hasattr(value, "tolist"):  # A vector often comes as one row of a matrix.
        return (value.squeeze() if value.ndim > 1 else value).tolist()
    return value


def _scorer_of(spec: Spec, catalog: Catalog) -> Scorer | None:
    if spec.scores is False and not spec.prompt_scores:
        return None
    if isinstance(spec.scores, list):
        return scorer_for(tuple(spec.scores), catalog, False)
    usual = scorer_for(None, catalog, False)
    return scorer_for(("entropy",), catalog, False) if usual.is_empty() else usual


class _Follower:
    """Tracks which tokens of each forward pass are prompt, and which are generated."""

    def __init__(self, model: Any, spec: Spec, catalog: Catalog, tokenizer: Any) -> None:
        self._model, self._spec, self._catalog, self._given = model, spec, catalog, tokenizer
        self.scorer = _scorer_of(spec, catalog)
        self._conditions = scores_of(spec.steering, catalog, entities=bool(spec.entities))
        self.results, self.sequences = Results(self), list[_Sequence]()
        self._generating = False
        self._prompts: list[_Prompt] = []
        self._taps: Taps | None = None
        self._plans: list[Loaded] = []
        self._runs: list[Run] = []  # Three for each row: padding, its tokens, and padding.
        self._logits_to_keep = 0

    @cached_property
    def tokenizer(self) -> Any:
        return load_tokenizer(self._model.name_or_path) if self._given is None else self._given

    def detach(self) -> None:
        if self._taps:
            self._taps.remove()
        self._taps = None

    def around(self, generate: Any) -> Any:
        """Inside `generate`, a pass with an empty cache need not be a whole prompt."""

        def steered(*args: Any, **kwargs: Any) -> Any:
            config = kwargs.get("generation_config") or self._model.generation_config
            if self.scorer and (kwargs.get("num_beams", config.num_beams) or 1) > 1:
                raise KnowsteerError("Beam search swaps its sequences, so it cannot be scored.")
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
        is_prompt = past == 0 and not self._generating
        if is_prompt:
            self._start(ids, kwargs.get("attention_mask"))
        if not self._prompts:
            raise KnowsteerError(
                "The cache was filled outside this block. Run the prompt inside it."
            )

        batch, length = ids.shape
        taps, self._runs = self._taps_for(batch * length), []
        reading = Reading(0, self.scorer.wanted) if self.scorer else None
        for row in range(batch):
            index = row * len(self._prompts) // batch  # Beams and samples repeat each prompt.
            prompt = self._prompts[index]
            first = min(max(prompt.padding - past, 0), length)
            end = prompt.end if is_prompt else length
            own = Run(max(past - prompt.padding, 0), end - first, self._plans[index], reading)
            self._runs += [Run(0, first), own, Run(0, length - end)]
            if reading:
                self._follow(row, prompt.layout, own.start, ids[row, first:end].tolist())
        taps.begin(self._runs)

        # GPT-2 would embed one row of positions for the whole batch, and rows steer differently.
        if not self._catalog.shape.family:
            return None
        if (positions := kwargs.get("position_ids")) is None:
            positions = torch.arange(past, past + length, device=ids.device)
        return args, {**kwargs, "position_ids": positions.expand(batch, length)}

    def widen(self, _module: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Entropy needs every token's logits, and `generate` asks only for the last one's."""
        self._logits_to_keep = kwargs.pop("logits_to_keep", 0)
        return args, kwargs

    def after_forward(self, _module: Any, _inputs: Any, output: Any) -> None:
        assert self._taps
        logits = output.logits.detach().flatten(0, 1)
        with torch.no_grad():
            pending = self._taps.sensors.read(self._runs, lambda tokens: logits[tokens])
        for run, start, rows in pending() if pending else ():
            self.sequences[run // 3].rows.extend(start, rows)
        kept = self._logits_to_keep
        output.logits = output.logits[:, slice(-kept, None) if isinstance(kept, int) else kept]

    def _taps_for(self, n_tokens: int) -> Taps:
        if self._taps is None or self._taps.max_tokens < n_tokens:
            self.detach()
            room = sum((BankSize.needed_by(p.programs) for p in self._prompts), BankSize(0, 0))
            read = self._catalog if self.scorer else None
            # Transformers records hidden states with hooks, which may be older than ours.
            self._taps = Taps(self._model, read, max_tokens=n_tokens, room=room, first=True)
            self._plans = [self._taps.bank.load(prompt.programs) for prompt in self._prompts]
        return self._taps

    def _follow(self, row: int, layout: Layout, start: int, tokens: list[int]) -> None:
        if row == len(self.sequences):
            self.sequences.append(_Sequence(layout))
        if start > len(self.sequences[row].tokens):
            raise KnowsteerError("Scores need every token, so run the whole prompt in this block.")
        self.sequences[row].tokens[start:] = tokens

    def _start(self, ids: Tensor | None, mask: Tensor | None) -> None:
        if ids is None:
            raise KnowsteerError("knowsteer.steer needs input_ids, to find positions in them.")
        self.detach()
        self._prompts, self.sequences = [], []
        self.results.clear()
        real = mask.bool() if mask is not None and mask.dim() == 2 else ids >= 0
        for tokens, kept in zip(ids, real, strict=True):
            layout = self._layout(tokens[kept].tolist())
            actions = resolve(self._items(tokens[kept], layout), self._catalog, layout)
            programs = lower([each for each in actions if each.applies], self._catalog.shape)
            first, end = int(kept.int().argmax()), len(kept) - int(kept.flip(0).int().argmax())
            self._prompts.append(_Prompt(first, end, layout, programs))
            self.results.append([action.receipt() for action in actions])

    def _items(self, tokens: Tensor, layout: Layout) -> Sequence[Item]:
        """With their conditions decided, by one unsteered pass over the prompt."""
        if not self._conditions:
            return self._spec.steering
        bare, spec = _without_hooks(self._model), Spec(scores=list(self._conditions))
        with torch.no_grad(), _followed(bare, spec, self._catalog, self._given) as reader:
            bare(input_ids=tokens[None], use_cache=False)
        assert reader.scorer
        message = last_user_tokens(self.tokenizer, tokens.tolist())
        positions = positions_of(reader.scorer, layout, message)
        values = highest(reader.scorer, reader.sequences[0].rows, positions)
        return decided(self._spec.steering, values)

    def _layout(self, tokens: list[int]) -> Layout:
        if not self._spec.entities and not needs_layout(self._spec.steering, self._catalog):
            return Layout(len(tokens), len(tokens) - 1)
        return layout_of(self.tokenizer, tokens, self._spec.entities)

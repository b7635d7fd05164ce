"""Many snippets in one forward pass, each with its own steering, and hooks to read that pass."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import pairwise, takewhile
from operator import eq
from typing import Any, Literal

from torch import Tensor, nn

from knowsteer.calibrate.engine.cache import digest
from knowsteer.models.architecture import anatomy_of, shape_of
from knowsteer.models.attention import Watch
from knowsteer.models.packed import Context, PackedModel
from knowsteer.models.unpacked import UnpackedModel
from knowsteer.scoring.sensors import Run
from knowsteer.steering.bank import BankSize
from knowsteer.steering.plan import Action
from knowsteer.steering.program import lower
from knowsteer.steering.taps import Taps

Site = Literal["block", "attention", "mlp", "heads"]  # Heads lie side by side, not yet projected.


@dataclass(frozen=True)
class Snippet:
    """Tokens to feed, the positions to read in rising order, and any steering."""

    tokens: list[int]
    positions: Sequence[int] = ()
    steering: Sequence[Action] = ()

    @staticmethod
    def read_from(tokens: list[int], first: int) -> "Snippet":
        """Read from `first` to the end. With -1, only the last token is read."""
        return Snippet(tokens, list(range(len(tokens)))[first:])

    def order(self) -> tuple[str, list[int]]:
        """Sorting by this brings together the snippets that can share a prefix."""
        return digest([a for a in self.steering if (a.start, a.end) == (0, None)]), self.tokens

    def shareable(self) -> int:
        """How many of its first tokens are neither read nor steered apart from the rest."""
        starts = [a.start for a in self.steering if (a.start, a.end) != (0, None)]
        return min([*starts, *self.positions[:1], len(self.tokens)])


class Batch:
    """Each snippet borrows what it can from the one before it. Close it to free their memory."""

    def __init__(
        self, packed: PackedModel | UnpackedModel, snippets: Sequence[Snippet], samples: int = 1
    ) -> None:
        self._packed, self._snippets = packed, snippets
        self._shared = [0, *(shared_length(*pair) for pair in pairwise(snippets))]
        self.contexts: list[Context] = []  # The snippets' own come first, then any forks.
        self.rows: list[int] = []  # Where the positions to read lie among the tokens fed.
        self.last_rows: list[int] = []
        fed = 0
        for snippet, shared in zip(snippets, self._shared, strict=True):
            self.rows += [fed + position - shared for position in snippet.positions]
            fed += len(snippet.tokens) - shared
            self.last_rows.append(fed - 1)

        self._taps = None
        if any(snippet.steering for snippet in snippets):
            shape, most = shape_of(packed.model.config), max(fed, samples * len(snippets))
            plans = [lower(snippet.steering, shape) for snippet in snippets]
            room = sum(map(BankSize.needed_by, plans), BankSize(0, 0))
            self._taps = Taps(packed.model, max_tokens=most, room=room)
            self._plans = [self._taps.bank.load(plan) for plan in plans]

    def prefill(self, watch: Watch | None = None) -> Tensor:
        """[tokens fed, any], from which the model's `logits` are made."""

        def feeds() -> Iterator[tuple[Context, list[int]]]:
            for snippet, shared in zip(self._snippets, self._shared, strict=True):
                self.contexts.append(self.contexts[-1].fork(shared) if shared else Context())
                yield self.contexts[-1], snippet.tokens[shared:]

        if self._taps:
            runs = zip(self._snippets, self._shared, self._plans, strict=True)
            self._taps.begin([Run(at, len(p.tokens) - at, plan) for p, at, plan in runs])
        if isinstance(self._packed, UnpackedModel):
            return self._packed.forward(feeds())
        return self._packed.forward(feeds(), watch)

    def step(self, feeds: Sequence[tuple[int, Context, int]]) -> Tensor:
        """Each feed is a snippet's index, a context that continues it, and the next token."""
        if self._taps:
            self._taps.begin([Run(len(c.slots), 1, self._plans[i]) for i, c, _ in feeds])
        return self._packed.forward([(context, [token]) for _, context, token in feeds])

    def fork(self, context: Context) -> Context:
        self.contexts.append(context.fork())
        return self.contexts[-1]

    def close(self) -> None:
        for context in self.contexts:
            self._packed.release(context)
        if self._taps:
            self._taps.remove()


def shared_length(earlier: Snippet, later: Snippet) -> int:
    if earlier.order()[0] != later.order()[0]:
        return 0
    common = sum(takewhile(bool, map(eq, earlier.tokens, later.tokens)))
    return min(common, earlier.shareable(), later.shareable(), len(later.tokens) - 1)


class StopPass(Exception):
    """Ends a forward pass once the last wanted layer has run."""


@contextmanager
def recorded(
    model: nn.Module, layers: Sequence[int], rows: list[int], site: Site, *, stop: bool = False
) -> Iterator[list[Tensor]]:
    """Yields a list that a forward pass fills with [rows, d_model] for each layer."""
    found: list[Tensor] = []

    def keep(_layer: int, values: Tensor) -> None:
        found.append(values[rows].float())
        if stop and len(found) == len(layers):
            raise StopPass

    with hooked(model, layers, site, keep):
        yield found


@contextmanager
def hooked(
    model: nn.Module, layers: Sequence[int], site: Site, visit: Callable[[int, Tensor], None]
) -> Iterator[None]:
    """`visit` gets each layer's number and its [tokens, width], which it may change in place."""
    anatomy = anatomy_of(model)

    def hook(layer: int, _module: nn.Module, *given: Any) -> None:
        value = given[-1]  # The output, or in a pre-hook the inputs.
        visit(layer, (value[0] if isinstance(value, tuple) else value)[0])

    with ExitStack() as hooks:
        for layer in layers:
            # As on a server, a block's output is read before it is steered.
            register: Any = partial(anatomy.blocks[layer].register_forward_hook, prepend=True)
            if site != "block":
                sublayer = anatomy.sublayers[layer][site == "mlp"]
                register = (sublayer.post_norm or sublayer.module).register_forward_hook
                if site == "heads":
                    assert sublayer.projection
                    register = sublayer.projection.register_forward_pre_hook
            hooks.enter_context(register(partial(hook, layer)))
        yield

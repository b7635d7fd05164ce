"""What the step loop runs, and the events that it sends back."""

from collections.abc import Callable
from dataclasses import dataclass, field

from knowsteer.models.packed import Context
from knowsteer.models.sampling import Sampler
from knowsteer.scoring.scores import Reading, Row
from knowsteer.steering.bank import Loaded
from knowsteer.steering.program import Programs


@dataclass(frozen=True)
class Token:
    id: int
    finish_reason: str | None
    logprob: float = 0.0
    top: list[tuple[int, float]] = field(default_factory=list)


@dataclass(frozen=True)
class ScoreRows:
    start: int
    rows: list[Row]


@dataclass(frozen=True)
class PromptTokens:
    """The prompt has been read. With log-probabilities, this has each token after `first`."""

    first: int = 0
    tokens: list[Token] = field(default_factory=list)


Event = Token | ScoreRows | PromptTokens | Exception


@dataclass(eq=False)
class Sequence:
    """One choice of one request. `emit` is called from the engine's thread."""

    tokens: list[int]
    max_length: int
    end_tokens: frozenset[int]
    sampler: Sampler
    top_logprobs: int | None
    programs: Programs | None
    reading: Reading | None
    emit: Callable[[Event], None]
    echo: PromptTokens | None = None  # To be filled and emitted before the first token.
    salt: str = ""  # Only sequences with the same salt share a prefix.
    done: bool = False  # Set it from any thread to cancel.
    context: Context = field(default_factory=Context)
    plan: Loaded | None = None
    n_run: int = 0  # The tokens whose results have been emitted. A pause does not undo them.
    n_cached: int = 0  # Those that it found in the prefix cache, and never had to run.

    @property
    def n_fed(self) -> int:
        return len(self.context.slots)

    def first_owed(self) -> int:
        """The first position that must be run, since the cache holds no scores and no logits."""
        owed = [len(self.tokens) - 1]
        if self.reading:
            owed.append(self.reading.first)
        if self.echo and self.top_logprobs is not None:
            owed.append(self.echo.first)
        return max(min(owed), self.n_run)

    def finish(self, event: Event) -> None:
        self.done = True
        self.emit(event)

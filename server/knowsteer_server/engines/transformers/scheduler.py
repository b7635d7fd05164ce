"""Which sequences run in each step, within a budget of memory for their keys and values."""

import time
from collections import deque

from knowsteer.models.packed import Context, PackedModel
from knowsteer.models.unpacked import UnpackedModel
from knowsteer.scoring.sensors import Run
from knowsteer.steering.bank import Bank, BankSize
from knowsteer_server.engines.transformers.prefixes import PrefixCache
from knowsteer_server.engines.transformers.sequence import Sequence

_IDLE_SHARE = 4  # Prefixes that nothing is using may fill one part in so many of the budget.
_HEADROOM = 16  # Tokens that each running sequence must be able to add, for another to start.
_CAUTION = 60.0  # Seconds for which fewer tokens run, after a step has failed.


class Scheduler:
    """First come, first served. The newest sequences are paused when the older ones need room.

    The budget counts a shared prefix once for each sequence, as attention reads it once for each.
    """

    def __init__(
        self,
        model: PackedModel | UnpackedModel,
        bank: Bank,
        *,
        max_seqs: int,
        budget: int,
        reuse: bool,
    ) -> None:
        self._model, self._bank, self._max_seqs, self._reuse = model, bank, max_seqs, reuse
        self._budget = self._lowered = budget
        self._lowered_until = 0.0
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []
        self.reset()

    def reset(self) -> None:
        """Drop all keys and values. Nothing may be running."""
        model = self._model
        model.reset(self._budget)
        self._prefixes: PrefixCache | None = None
        if self._reuse and isinstance(model, PackedModel):
            self._prefixes = PrefixCache(model)

    def admit(self) -> None:
        while len(self.running) > 1 and self._room() < 0:
            self._pause()
        while self.waiting and len(self.running) < self._max_seqs:
            first = self.waiting[0]
            fits = len(first.tokens) + _HEADROOM * len(self.running) <= self._room()
            fits = fits and self._bank.free().holds(BankSize.needed_by(first.programs))
            if self.running and not (fits or first.done):
                return
            if not self.waiting.popleft().done:
                self.running.append(first)
                first.plan = self._bank.load(first.programs) if first.programs else None

    def runs(self, sequences: list[Sequence], max_tokens: int) -> dict[Sequence, Run]:
        """One forward pass. Each sequence gets a token. Prompts share the rest, oldest first."""
        runs, spare, under_way = {}, max_tokens - len(sequences), set[bytes | None]()
        for sequence in sequences:
            before = sequence.n_fed
            key = self._prefixes.reuse(sequence) if self._prefixes else None
            if before >= sequence.n_run:
                sequence.n_cached += sequence.n_fed - before
            if key and key in under_way:  # It waits for an older one that reads the same tokens.
                continue
            under_way.add(key)
            count = min(len(sequence.tokens) - sequence.n_fed, 1 + spare)
            spare -= count - 1
            reading = sequence.reading
            if reading and sequence.n_fed < sequence.n_run:
                reading = reading._replace(first=sequence.first_owed())
            runs[sequence] = Run(sequence.n_fed, count, sequence.plan, reading)
        self._trim()
        return runs

    def ran(self, sequence: Sequence) -> None:
        sequence.n_run = max(sequence.n_run, sequence.n_fed)
        if self._prefixes:
            self._prefixes.offer(sequence)

    def retire(self) -> None:
        for sequence in [each for each in self.running if each.done]:
            self._stop(sequence)

    def back_off(self) -> None:
        """A step has failed. Half as much runs, until it works or one sequence fails alone."""
        self._lowered = sum(len(sequence.tokens) for sequence in self.running) // 2
        self._lowered_until = time.monotonic() + _CAUTION if self.running else 0.0
        while self.running:
            self._pause()
        self.reset()

    def rest(self) -> None:
        """Nothing is running, so memory can be given back."""
        if self._prefixes:
            self._trim()
            self._prefixes.shrink()
        else:
            self.reset()

    def _room(self) -> int:
        limit = self._lowered if time.monotonic() < self._lowered_until else self._budget
        return limit - sum(len(sequence.tokens) for sequence in self.running)

    def _trim(self) -> None:
        if self._prefixes:
            self._prefixes.trim(min(self._room(), self._budget // _IDLE_SHARE))

    def _pause(self) -> None:
        """The newest sequence waits. It will read again whatever the cache has lost by then."""
        self.waiting.appendleft(self.running[-1])
        self._stop(self.running[-1])

    def _stop(self, sequence: Sequence) -> None:
        self._model.release(sequence.context)
        if self._prefixes:
            self._prefixes.release(sequence)
        if sequence.plan:
            self._bank.unload(sequence.plan)
        sequence.context, sequence.plan = Context(), None
        self.running.remove(sequence)

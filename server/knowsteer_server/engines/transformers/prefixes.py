"""The prefix cache: blocks of keys and values that later sequences can use again."""

import hashlib
from array import array
from collections import OrderedDict
from dataclasses import dataclass
from itertools import chain, count, islice

from knowsteer.models.packed import PackedModel
from knowsteer_server.engines.transformers.sequence import Sequence

# Were hits to grow a token at a time, a caller could guess another's prompt from their timing.
BLOCK = 16


@dataclass
class _Block:
    slots: "array[int]"
    n_users: int = 0


class _Keys:
    """A key covers its block, all before it, and the plan if that has steered any of them."""

    def __init__(self, sequence: Sequence) -> None:
        programs, self._tokens = sequence.programs, sequence.tokens
        self._first_steered = programs.first_steered() if programs else None
        self._plan = programs.digest() if programs else b""
        self._root = hashlib.sha256(sequence.salt.encode()).digest()
        self.held: list[bytes] = []  # Of the blocks that the sequence uses.

    def following(self) -> bytes:
        end = BLOCK * (len(self.held) + 1)
        tokens = array("q", self._tokens[end - BLOCK : end]).tobytes()
        steered = self._first_steered is not None and self._first_steered < end
        earlier = self.held[-1] if self.held else self._root
        return hashlib.sha256(earlier + tokens + self._plan * steered).digest()


class PrefixCache:
    """It owns the slots of every full block. A sequence borrows them, and owns only the rest."""

    def __init__(self, model: PackedModel) -> None:
        self._model = model
        self._blocks: dict[bytes, _Block] = {}
        self._idle: OrderedDict[bytes, _Block] = OrderedDict()  # The longest unused is first.
        self._keys: dict[Sequence, _Keys] = {}

    def reuse(self, sequence: Sequence) -> bytes | None:
        """Skip what is cached. Returns the key of the next block, if that could be skipped too."""
        if sequence not in self._keys:
            self._keys[sequence] = _Keys(sequence)
        context, owed = sequence.context, sequence.first_owed()
        while context.borrowed + BLOCK <= owed:
            if (key := self._keys[sequence].following()) not in self._blocks:
                return key
            self._model.release(context)  # Any start that it had made on this block.
            self._borrow(sequence, key)
        return None

    def offer(self, sequence: Sequence) -> None:
        """Take over the blocks that a step has filled."""
        context = sequence.context
        while context.borrowed + BLOCK <= sequence.n_fed:
            key = self._keys[sequence].following()
            own = context.slots[context.borrowed : context.borrowed + BLOCK]
            if key in self._blocks:
                self._model.pool.give_back(own)
            else:
                self._blocks[key] = _Block(own)
            self._borrow(sequence, key)

    def _borrow(self, sequence: Sequence, key: bytes) -> None:
        block, context = self._blocks[key], sequence.context
        block.n_users += 1
        self._idle.pop(key, None)
        self._keys[sequence].held.append(key)
        context.slots[context.borrowed : context.borrowed + BLOCK] = block.slots
        context.borrowed += BLOCK

    def release(self, sequence: Sequence) -> None:
        """Its last block will be dropped first, since no block is of use without those before."""
        keys = self._keys.pop(sequence, None)
        for key in reversed(keys.held if keys else []):
            block = self._blocks[key]
            block.n_users -= 1
            if not block.n_users:
                self._idle[key] = block

    def trim(self, n_tokens: int) -> None:
        """Keep at most so many tokens that no sequence is using."""
        while self._idle and len(self._idle) * BLOCK > n_tokens:
            key, block = self._idle.popitem(last=False)
            del self._blocks[key]
            self._model.pool.give_back(block.slots)

    def shrink(self) -> None:
        """Give the pool's free memory back, if there is much of it. Nothing may be running."""
        blocks, pool = self._blocks.values(), self._model.pool
        if pool.size > 1.25 * BLOCK * len(blocks) + 256:
            pool.keep_only(list(chain.from_iterable(block.slots for block in blocks)))
            slots = count(1)
            for block in blocks:
                block.slots = array("q", islice(slots, BLOCK))

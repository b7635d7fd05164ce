"""The worker's requests that have a ticket, and what each step does for them.

A GPU's step takes a few milliseconds, so there is no time for Python on each request. What a step
needs of a request is packed into one record as it arrives, and the step joins these into an array.
"""

import re
import struct
from collections import Counter
from collections.abc import Sequence
from itertools import repeat
from typing import NamedTuple

import numpy as np
from torch import Tensor

from knowsteer.scoring.sensors import LogitsAt, Pending, Sampled, Summary
from knowsteer.steering.bank import Loaded
from knowsteer.steering.taps import Taps
from knowsteer_server.engines.vllm.wire import OWNER, Ticket

# From position `settled` on, each token has the programs in the record's last field, `ids`.
_NUMBERS = struct.Struct(f"{len(Summary._fields) + 1}q")
_FIELDS = [("owner", f"V{OWNER.size}"), *((name, "i8") for name in (*Summary._fields, "settled"))]
_CHILD = re.compile(r"([0-9]{1,9})_")  # The children of `n > 1` are named INDEX_ID.


class _Batch(NamedTuple):
    """The requests of a step, in order. Most steps have those of the step before."""

    names: list[str]
    owners: bytes
    summaries: list[np.ndarray]  # Each field of `Summary`.
    settled: np.ndarray
    ids: np.ndarray  # [requests, n_taps]
    decoding_ids: bytes  # The same, which serve a step with one settled token for each.


class Roster:
    def __init__(self, taps: Taps) -> None:
        self._taps = taps
        self._tickets: dict[str, Ticket] = {}  # By request id.
        self._records: dict[str, bytes] = {}
        self._users: Counter[bytes] = Counter()  # By ticket id.
        self._plans: dict[bytes, Loaded] = {}
        self._dtype = np.dtype([*_FIELDS, ("ids", "i4", taps.ids.shape[1:])])
        self._plain = self._record("", Ticket(b"", None))
        self._batch: _Batch | None = None
        self._step: tuple[_Batch, np.ndarray, np.ndarray] | None = None  # If it reads.

    def add(self, request_id: str, ticket: Ticket) -> None:
        if request_id in self._tickets:  # It resumes.
            return
        if ticket.id not in self._plans and (programs := ticket.programs()):
            self._plans[ticket.id] = self._taps.bank.load(programs)
        self._users[ticket.id] += 1
        self._tickets[request_id], self._batch = ticket, None
        self._records[request_id] = self._record(request_id, ticket)

    def remove(self, request_id: str) -> None:
        if ticket := self._tickets.pop(request_id, None):
            del self._records[request_id]
            self._batch = None
            self._users[ticket.id] -= 1
            if not self._users[ticket.id]:
                del self._users[ticket.id]
                if plan := self._plans.pop(ticket.id, None):
                    self._taps.bank.unload(plan)

    def _record(self, request_id: str, ticket: Ticket) -> bytes:
        plan, child = self._plans.get(ticket.id), _CHILD.match(request_id)
        settled, ids = (plan.starts[-1], plan.table[-1]) if plan else (0, self._taps.untouched)
        numbers = _NUMBERS.pack(*self._taps.sensors.summary_of(ticket.reading), settled)
        return OWNER.pack(ticket.id, int(child[1]) if child else 0) + numbers + ids

    def _batch_of(self, names: list[str]) -> _Batch:
        if self._batch is None or self._batch.names != names:
            joined = b"".join(map(self._records.get, names, repeat(self._plain)))
            records = np.frombuffer(joined, self._dtype)
            summaries, ids = [records[name].copy() for name in Summary._fields], records["ids"]
            owners, settled = records["owner"].tobytes(), records["settled"].copy()
            self._batch = _Batch(names, owners, summaries, settled, ids, b"")
        return self._batch

    def begin(self, request_ids: Sequence[str], starts: np.ndarray, lengths: np.ndarray) -> None:
        """Point each token of the coming pass at its programs."""
        self._step = None
        if not self._tickets:
            return self._taps.write(b"", reading=False)
        batch = self._batch_of(list(request_ids))
        unsettled = starts < batch.settled
        if lengths.max() > 1 or unsettled.any():
            ids = self._ids(batch, starts, lengths, np.flatnonzero(unsettled).tolist())
        else:
            ids = batch.decoding_ids or batch.ids.tobytes()
            self._batch = batch._replace(decoding_ids=ids)
        reading = bool((starts + lengths > batch.summaries[0]).any())
        self._taps.write(ids, reading=reading)
        self._step = (batch, starts, lengths) if reading else None

    def _ids(
        self, batch: _Batch, starts: np.ndarray, lengths: np.ndarray, unsettled: list[int]
    ) -> bytes:
        table = batch.ids.repeat(lengths, axis=0)
        for index in unsettled:
            plan = self._plans[self._tickets[batch.names[index]].id]
            first, length = lengths[:index].sum(), int(lengths[index])
            own = np.frombuffer(plan.ids(int(starts[index]), length), np.int32)
            table[first : first + length] = own.reshape(length, -1)
        return table.tobytes()

    def recorded_below(self, layer: int) -> dict[str, Tensor]:
        """What the pass's readings take from the layers under this one, to fill or to send on."""
        if self._step is None:
            return {}
        batch, _, lengths = self._step
        summary = Summary._make(batch.summaries)
        extra = np.flatnonzero(summary.has_extras)
        _, firsts = np.unique(np.take(summary.kind, extra), return_index=True)
        readings = (self._tickets[batch.names[index]].reading for index in extra[firsts])
        return self._taps.sensors.recorded_below(layer, lengths.sum(), filter(None, readings))

    def read(
        self, logits_at: LogitsAt, sampled: Sampled | None = None
    ) -> tuple[bytes, Pending] | None:
        """Start the pass's readings on their way. They come after the owners of their runs."""
        if self._step is None:
            return None
        (batch, starts, lengths), self._step = self._step, None
        return batch.owners, self._taps.sensors.start(
            (starts, lengths, *batch.summaries),
            lambda index: self._tickets[batch.names[index]].reading,
            logits_at,
            sampled,
        )

"""The worker's requests that have a ticket, and what each step does for them.

A GPU's step takes a few milliseconds, so there is no time for Python on each request. What a step
needs of a request is packed into one record as it arrives, and the step joins these into an array.
"""

import struct
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import repeat
from typing import Any

import numpy as np

from knowsteer.scoring.sensors import LogitsAt, Sampled, summary_of
from knowsteer.steering.bank import Loaded
from knowsteer.steering.taps import Taps
from knowsteer_server.engines.vllm.wire import Ticket

# From position `settled` on, each token has the programs in the record's last field, `ids`.
_SUMMARY = ("first", "first_entropy", "kind")
_FIELDS = [("ticket", "V16"), *((name, "i8") for name in (*_SUMMARY, "settled"))]


class Roster:
    def __init__(self, taps: Taps) -> None:
        self._taps = taps
        self._tickets: dict[str, Ticket] = {}  # By request id.
        self._records: dict[str, bytes] = {}
        self._users: Counter[bytes] = Counter()  # By ticket id.
        self._plans: dict[bytes, Loaded] = {}
        self._dtype = np.dtype([*_FIELDS, ("ids", "i4", taps.ids.shape[1:])])
        self._plain = self._record(Ticket(b"", None))
        self._step: tuple[Any, ...] | None = None

    def add(self, request_id: str, ticket: Ticket) -> None:
        if request_id in self._tickets:  # It resumes.
            return
        if ticket.id not in self._plans and (programs := ticket.programs()):
            self._plans[ticket.id] = self._taps.bank.load(programs)
        self._users[ticket.id] += 1
        self._tickets[request_id], self._records[request_id] = ticket, self._record(ticket)

    def remove(self, request_id: str) -> None:
        if ticket := self._tickets.pop(request_id, None):
            del self._records[request_id]
            self._users[ticket.id] -= 1
            if not self._users[ticket.id]:
                del self._users[ticket.id]
                if plan := self._plans.pop(ticket.id, None):
                    self._taps.bank.unload(plan)

    def _record(self, ticket: Ticket) -> bytes:
        plan = self._plans.get(ticket.id)
        settled, ids = (plan.starts[-1], plan.table[-1]) if plan else (0, self._taps.untouched)
        return struct.pack("16s4q", ticket.id, *summary_of(ticket.reading), settled) + ids

    def begin(self, request_ids: Sequence[str], starts: np.ndarray, lengths: np.ndarray) -> None:
        """Point each token of the coming pass at its programs."""
        if not self._tickets:
            return self._taps.write(b"", reading=False)
        records = b"".join(map(self._records.get, request_ids, repeat(self._plain)))
        step, ends = np.frombuffer(records, self._dtype), lengths.cumsum()
        table = step["ids"].repeat(lengths, axis=0)
        for index in np.flatnonzero(starts < step["settled"]).tolist():
            plan, length = self._plans[step["ticket"][index].tobytes()], int(lengths[index])
            own = np.frombuffer(plan.ids(int(starts[index]), length), np.int32)
            table[ends[index] - length : ends[index]] = own.reshape(length, -1)
        reading = bool((starts + lengths > step["first"]).any())
        self._taps.write(table.tobytes(), reading=reading)
        self._step = (list(request_ids), starts, lengths, step) if reading else None

    def read(
        self, logits_at: LogitsAt, sampled: Sampled | None = None
    ) -> Callable[..., Any] | None:
        """Start the pass's rows on their way. The result gives what `wire.take_rows` unpacks.

        It takes each run's count of rejected drafts, whose rows are of tokens that never were.
        """
        if self._step is None:
            return None
        (names, starts, lengths, step), self._step = self._step, None
        runs = starts, lengths, *(step[name] for name in _SUMMARY)
        read = self._taps.sensors.start(
            runs, lambda index: self._tickets[names[index]].reading, logits_at, sampled
        )
        return lambda rejected=None: (step["ticket"].tobytes(), names, read(rejected))

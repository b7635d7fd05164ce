"""Queueing requests until the workers' bank has room for their plans."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from knowsteer.steering.bank import BankSize
from knowsteer_common.errors import RequestError


class Admission:
    def __init__(self, capacity: BankSize) -> None:
        self.capacity, self.free, self.n_waiting = capacity, capacity, 0
        self._front = asyncio.Lock()  # First come, first served, so a large plan cannot starve.
        self._freed = asyncio.Event()

    @asynccontextmanager
    async def holding(self, need: BankSize) -> AsyncIterator[None]:
        if not self.capacity.holds(need):
            cause = "needs more than one API server's share of the room. Lower --api-server-count."
            raise RequestError("steering", cause)
        self.n_waiting += 1
        try:
            async with self._front:
                while not self.free.holds(need):
                    self._freed.clear()
                    await self._freed.wait()
                self.free -= need
        finally:
            self.n_waiting -= 1
        try:
            yield
        finally:
            self.free += need
            self._freed.set()

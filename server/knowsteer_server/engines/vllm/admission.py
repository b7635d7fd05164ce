"""Queueing requests until the workers' bank has room for their plans."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from knowsteer.bank import Room


class Admission:
    def __init__(self, capacity: Room) -> None:
        self._free = capacity
        self._front = asyncio.Lock()  # First come, first served, so a large plan cannot starve.
        self._freed = asyncio.Event()

    @asynccontextmanager
    async def holding(self, need: Room) -> AsyncIterator[None]:
        async with self._front:
            while not self._free.holds(need):
                self._freed.clear()
                await self._freed.wait()
            self._free -= need
        try:
            yield
        finally:
            self._free += need
            self._freed.set()

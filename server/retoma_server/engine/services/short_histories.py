"""Reads the short histories that workers ask for at the same moment in one statement.

One event may wake thousands of runs that no worker has in memory, and each of those is replayed.
"""

import asyncio

from retoma_server.engine.runtime import Runtime
from retoma_server.engine.service import Service
from retoma_server.store.base import ShortHistory

# A history is short if it has at most this many records, of at most `SHORT_RECORD` bytes each.
MOST_RECORDS = 32
_AT_ONCE = 64


class ShortHistories(Service):
    """Gathers reads while the last statement runs."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._asked: list[tuple[ShortHistory, asyncio.Future[list[bytes]]]] = []

    def start(self) -> None:
        self._read_soon = self._runtime.tasks.when(self._read_all)

    def read(self, wanted: ShortHistory) -> "asyncio.Future[list[bytes]]":
        """Return a future for the records, which are none unless all are there and are short."""
        future = asyncio.get_running_loop().create_future()
        self._asked.append((wanted, future))
        self._read_soon()
        return future

    async def _read_all(self) -> None:
        while asked := self._asked[:_AT_ONCE]:
            del self._asked[:_AT_ONCE]
            found: list[list[bytes]] = [[] for _ in asked]
            try:
                found = await self._runtime.store.runs.short_histories([it for it, _ in asked])
            finally:
                for (_, future), records in zip(asked, found, strict=True):
                    if not future.done():
                        future.set_result(records)

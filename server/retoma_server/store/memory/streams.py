"""Reads the chunks of runs' streams from memory."""

from bisect import bisect_right
from collections.abc import Collection
from operator import itemgetter

from retoma_server.store.memory.tables import Tables
from retoma_server.store.streams import PAGE_BATCHES, PAGE_BYTES


class MemoryStreams:
    """Implements `StreamStore` in memory."""

    def __init__(self, tables: Tables) -> None:
        self._runs = tables.runs

    async def read(self, key: bytes, after: int) -> list[bytes]:
        rows = self._runs[key].chunks if key in self._runs else []
        first = bisect_right(rows, after, key=itemgetter(0))
        page, size = [], 0
        for _, body in rows[first : first + PAGE_BATCHES]:
            page.append(body)
            if (size := size + len(body)) >= PAGE_BYTES:
                break
        return page

    async def ends(self, keys: Collection[bytes]) -> dict[bytes, int]:
        runs = self._runs
        return {key: runs[key].chunks[-1][0] for key in keys if key in runs and runs[key].chunks}

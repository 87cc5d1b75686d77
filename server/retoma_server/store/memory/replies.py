"""Reads the replies to runs' updates from memory."""

from collections.abc import Collection

from retoma_server.store.memory.tables import Tables
from retoma_server.store.replies import UpdateId


class MemoryReplies:
    """Implements `ReplyStore` in memory."""

    def __init__(self, tables: Tables) -> None:
        self._runs = tables.runs

    async def by_key(self, run: bytes, key: str) -> bytes | None:
        rows = self._runs[run].replies if run in self._runs else {}
        number = max((number for number, row in rows.items() if row[0] == key), default=None)
        return None if number is None else rows[number][1]

    async def by_number(self, wanted: Collection[UpdateId]) -> dict[UpdateId, bytes | None]:
        runs = self._runs
        return {
            (run, number): runs[run].replies[number][1] if run in runs else None
            for run, number in wanted
            if run not in runs or number in runs[run].replies
        }

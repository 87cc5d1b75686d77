"""Keeps reactions in memory."""

from collections.abc import Collection

from retoma.v1.triggers_pb2 import REACTION_STATE_PENDING, REACTION_STATE_SKIPPED
from retoma_server.store.memory.tables import Tables
from retoma_server.store.reactions import ReactionRow, Subject


class MemoryReactions:
    """Implements `ReactionStore` in memory."""

    def __init__(self, tables: Tables) -> None:
        self._rows = tables.reactions

    async def pending(self, subject: Subject, limit: int) -> list[ReactionRow]:
        return [row for row in self._pending() if row.subject == subject][:limit]

    async def soonest(self, limit: int) -> list[tuple[float, Subject]]:
        return sorted((row.due, row.subject) for row in self._pending())[:limit]

    async def postpone(self, subject: Subject, last: int, due: float) -> None:
        for row in self._pending():
            if row.subject == subject and row.number <= last:
                self._rows[row.id] = row._replace(due=due)

    async def skip(self, id: bytes, body: bytes) -> bool:
        if (row := self._rows.get(id)) is None or row.state != REACTION_STATE_PENDING:
            return False
        self._rows[id] = row._replace(state=REACTION_STATE_SKIPPED, body=body)
        return True

    async def of_events(self, events: Collection[bytes]) -> list[ReactionRow]:
        return [row for row in self._rows.values() if row.event in events]

    def _pending(self) -> list[ReactionRow]:
        return [row for row in self._rows.values() if row.state == REACTION_STATE_PENDING]

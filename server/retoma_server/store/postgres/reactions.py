"""Keeps reactions in Postgres."""

from collections.abc import Collection

import asyncpg

from retoma_server.store.postgres.database import Database
from retoma_server.store.reactions import ReactionRow, Subject


class PostgresReactions:
    """Implements `ReactionStore` with named SQL statements."""

    def __init__(self, database: Database) -> None:
        self._fetch = database.fetch
        self._cipher = database.cipher

    async def pending(self, subject: Subject, limit: int) -> list[ReactionRow]:
        return list(map(self._row, await self._fetch("pending_reactions", *subject, limit)))

    async def soonest(self, limit: int) -> list[tuple[float, Subject]]:
        rows = await self._fetch("soonest_reactions", limit)
        return [(due, Subject(*subject)) for due, *subject in rows]

    async def postpone(self, subject: Subject, last: int, due: float) -> None:
        await self._fetch("postpone_reactions", *subject, last, due)

    async def skip(self, id: bytes, body: bytes) -> bool:
        stored = self._cipher.encrypt(body, id, "reactions")
        return bool(await self._fetch("skip_reaction", id, stored))

    async def of_events(self, events: Collection[bytes]) -> list[ReactionRow]:
        return list(map(self._row, await self._fetch("reactions_of_events", list(events))))

    def _row(self, row: asyncpg.Record) -> ReactionRow:
        id, event, *subject, number, at, due, state, stored = row
        body = self._cipher.decrypt(stored, id, "reactions")
        return ReactionRow(id, event, Subject(*subject), number, at, due, state, body)

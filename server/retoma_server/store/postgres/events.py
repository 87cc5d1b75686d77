"""Keeps published events in Postgres."""

from collections.abc import Sequence
from math import inf

import asyncpg

from retoma.v1.history_pb2 import Event
from retoma.v1.storage_pb2 import LookBack
from retoma_server.core.events import Published
from retoma_server.store.events import Kept, NewEvent, Waiting
from retoma_server.store.keys import first_key_at
from retoma_server.store.postgres.database import Database


class PostgresEvents:
    """Implements `EventStore` with named SQL statements."""

    def __init__(self, database: Database) -> None:
        self._fetch = database.fetch

    async def add(self, event: NewEvent) -> float | None:
        rows = await self._fetch("add_event", *event)
        return rows[0][0] if rows else None

    async def find(self, namespace: str, name: str, key: str) -> Kept | None:
        rows = await self._fetch("event_by_key", namespace, name, key)
        return Kept(_published(rows[0]), rows[0][0]) if rows else None

    async def overtakes(self, namespace: str, published: Published, terms: Sequence[int]) -> bool:
        event = namespace, published.event.name, published.id, published.at
        return bool(await self._fetch("overtaken_event", *event, list(terms)))

    async def first(self, namespace: str, run: bytes, look: LookBack) -> Published | None:
        common = namespace, look.name, look.since, look.until or inf, run, look.receipt
        if look.terms:
            rows = await self._fetch("first_event_with_terms", *common, list(look.terms))
        else:
            rows = await self._fetch("first_event", *common)
        return _published(rows[0]) if rows else None

    async def shapes(self, topic: str) -> list[str]:
        return [row[0] for row in await self._fetch("event_shapes", topic)]

    async def waits(self, lane: str, after: Waiting | None, limit: int) -> list[Waiting]:
        start = after or (0.0, b"", 0)
        return [Waiting(*row) for row in await self._fetch("event_waits", lane, *start, limit)]

    async def fan_out(self, event: bytes, defaults: bytes = b"", done: bool = True) -> Event | None:
        rows = await self._fetch("event_fanned_out", event, defaults, done)
        return Event.FromString(rows[0][0]) if rows else None

    async def not_fanned_out(
        self, before: float, after: float = 0.0
    ) -> list[tuple[str, Published]]:
        rows = await self._fetch("events_not_fanned_out", before, after)
        return [(row[0], _published(row)) for row in rows]

    async def forget(self, before: float, limit: int) -> int:
        return len(await self._fetch("forget_events", first_key_at(before), limit))


def _published(row: asyncpg.Record) -> Published:
    return Published(row[-3], row[-2], Event.FromString(row[-1]))

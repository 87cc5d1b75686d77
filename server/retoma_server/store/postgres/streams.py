"""Reads the chunks of runs' streams from Postgres."""

from collections.abc import Collection

from retoma_server.store.postgres.database import Database
from retoma_server.store.streams import PAGE_BATCHES, PAGE_BYTES


class PostgresStreams:
    """Implements `StreamStore` with named SQL statements."""

    def __init__(self, database: Database) -> None:
        self._fetch = database.fetch
        self._cipher = database.cipher

    async def read(self, key: bytes, after: int) -> list[bytes]:
        rows = await self._fetch("chunks", key, after, PAGE_BATCHES, PAGE_BYTES)
        return [self._cipher.decrypt(body, key, f"chunks {until}") for until, body in rows]

    async def ends(self, keys: Collection[bytes]) -> dict[bytes, int]:
        return {row[0]: row[1] for row in await self._fetch("chunk_ends", list(keys))}

"""Deletes expired data from Postgres, through functions that `migrations/` defines."""

from retoma_server.store.postgres.database import Database


class PostgresRetention:
    """Implements `RetentionStore` with named SQL statements."""

    def __init__(self, database: Database) -> None:
        self._fetch = database.fetch

    async def delete(self, key: bytes) -> bool:
        return bool(await self._count("delete_run", key))

    async def has_leftovers(self) -> bool:
        return bool(await self._fetch("leftover_history"))

    async def expire_runs(self, before: float, most: int) -> int:
        return await self._count("expire_runs", before, most)

    async def trim_history(self, before: float, most: int) -> int:
        return await self._count("trim_history", before, most)

    async def expire_dedupe_keys(self, before: float, most: int) -> int:
        return await self._count("expire_dedupe_keys", before, most)

    async def _count(self, statement: str, *args: object) -> int:
        return int((await self._fetch(statement, *args))[0][0])

"""Reads the replies to runs' updates from Postgres."""

from collections.abc import Collection

from retoma_server.store.postgres.database import Database
from retoma_server.store.replies import UpdateId


class PostgresReplies:
    """Implements `ReplyStore` with named SQL statements."""

    def __init__(self, database: Database) -> None:
        self._fetch = database.fetch
        self._cipher = database.cipher

    async def by_key(self, run: bytes, key: str) -> bytes | None:
        rows = await self._fetch("reply_by_key", run, [key, self._cipher.hash_key(key)])
        return self._decrypt(run, *rows[0]) if rows else None

    async def by_number(self, wanted: Collection[UpdateId]) -> dict[UpdateId, bytes | None]:
        rows = await self._fetch("replies_by_number", *zip(*wanted, strict=True))
        return {(run, n): body and self._decrypt(run, n, body) for run, n, body in rows}

    def _decrypt(self, run: bytes, number: int, body: bytes) -> bytes:
        return self._cipher.decrypt(body, run, f"replies {number}")

"""Reads the permits of concurrency and rate limits in Postgres, and the keys that are awaited."""

from collections.abc import Collection, Mapping, Sequence
from math import inf

from retoma.v1.storage_pb2 import Item
from retoma_server.core.granting import Usage, Waiter
from retoma_server.store.permits import Awaited, Looked
from retoma_server.store.postgres.database import Database


class PostgresPermits:
    """Implements `PermitStore` with named SQL statements."""

    def __init__(self, database: Database) -> None:
        self._fetch = database.fetch
        self._cipher = database.cipher

    async def take_due(self, most: int, seconds: float) -> tuple[list[Awaited], float]:
        rows = await self._fetch("take_due_limits", most, seconds, urgent=True)
        taken = [Awaited(*row[:3]) for row in rows if row[0] is not None]
        return taken, inf if rows[0][3] is None else rows[0][3]

    async def put_back(self, looked: Sequence[Looked]) -> None:
        await self._fetch("put_back_limits", *zip(*looked, strict=True), urgent=True)

    async def wake_unserved(self) -> None:
        await self._fetch("wake_limits", [])

    async def waiting(self, counts: Mapping[str, int]) -> dict[str, list[Waiter]]:
        found: dict[str, list[Waiter]] = {}
        asked = list(counts), list(counts.values())
        rows = await self._fetch("permit_waiters", *asked, urgent=True) if counts else ()
        for run, step, body in rows:
            item = Item.FromString(self._cipher.decrypt(body, run, f"items {step}"))
            found.setdefault(item.lane, []).append(Waiter(run, item))
        return found

    async def usage(self, keys: Collection[str]) -> dict[str, Usage]:
        rows = await self._fetch("permit_usage", list(keys), urgent=True) if keys else ()
        return {row[0]: Usage(*row[1:]) for row in rows}

    async def sweep(self) -> None:
        await self._fetch("wake_limits", [key for (key,) in await self._fetch("sweep_permits")])

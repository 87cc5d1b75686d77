"""Keeps the permits of concurrency and rate limits in Postgres."""

from collections.abc import Collection, Sequence

from retoma.v1.storage_pb2 import Item
from retoma_server.core.permits import Grants, Usage, Waiter
from retoma_server.store.permits import Choose
from retoma_server.store.postgres.database import Database
from retoma_server.store.postgres.statements import STATEMENTS


class PostgresPermits:
    """Implements `PermitStore` with named SQL statements."""

    def __init__(self, database: Database) -> None:
        self._database = database

    async def waiting(self, after: str, most_lanes: int, each: int) -> list[Waiter]:
        rows = await self._database.fetch("permit_waiters", after, most_lanes, each)
        return [Waiter(row[0], Item.FromString(row[1])) for row in rows]

    async def grant(
        self, keys: Collection[str], waiters: Sequence[Waiter], choose: Choose
    ) -> Grants:
        runs, claims = [each.run for each in waiters], [each.item.claim for each in waiters]
        async with self._database.transaction() as connection:
            await connection.fetch(STATEMENTS["lock_permits"])
            await connection.fetch(STATEMENTS["void_permits"], list(keys))
            used = await connection.fetch(STATEMENTS["permit_usage"], list(keys))
            held = await connection.fetch(STATEMENTS["permits_held"], runs, claims)
            grants = choose(
                {row[0]: Usage(row[1], row[2]) for row in used},
                {(row[0], row[1], row[2]) for row in held if row[0] is not None},
                held[-1][3],
            )
            if grants.permits:
                await connection.fetch(
                    STATEMENTS["add_permits"], *zip(*grants.permits, strict=True)
                )
        return grants

    async def sweep(self) -> None:
        await self._database.fetch("sweep_permits")

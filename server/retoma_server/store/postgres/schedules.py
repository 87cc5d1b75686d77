"""Keeps schedules in Postgres."""

from retoma_server.store.postgres.database import Database
from retoma_server.store.schedules import ScheduleRow


class PostgresSchedules:
    """Implements `ScheduleStore` with named SQL statements."""

    def __init__(self, database: Database) -> None:
        self._fetch = database.fetch
        self._cipher = database.cipher

    async def get(self, namespace: str, schedule_id: str) -> ScheduleRow | None:
        rows = await self._fetch("get_schedule", namespace, schedule_id)
        return self._decrypted(ScheduleRow(*rows[0])) if rows else None

    async def put(self, row: ScheduleRow, replacing: bytes | None) -> bool:
        row = row._replace(body=self._cipher.encrypt(row.body, *_identity(row)))
        if replacing is None:
            return bool(await self._fetch("add_schedule", *row))
        return bool(await self._fetch("replace_schedule", *row, replacing))

    async def delete(self, namespace: str, schedule_id: str) -> bool:
        return bool(await self._fetch("delete_schedule", namespace, schedule_id))

    async def page(self, namespace: str, after: str, limit: int) -> list[ScheduleRow]:
        rows = await self._fetch("page_of_schedules", namespace, after, limit)
        return [self._decrypted(ScheduleRow(*row)) for row in rows]

    async def soonest(self, limit: int) -> list[tuple[float, str, str]]:
        return [(row[0], row[1], row[2]) for row in await self._fetch("soonest_schedules", limit)]

    def _decrypted(self, row: ScheduleRow) -> ScheduleRow:
        return row._replace(body=self._cipher.decrypt(row.body, *_identity(row)))


def _identity(row: ScheduleRow) -> tuple[bytes, str]:
    return row.id.encode(), f"schedules {row.namespace}"

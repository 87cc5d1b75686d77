"""Keeps schedules in memory."""

from retoma_server.store.schedules import ScheduleRow


class MemorySchedules:
    """Implements `ScheduleStore` in memory."""

    def __init__(self) -> None:
        self._rows: dict[tuple[str, str], ScheduleRow] = {}

    async def get(self, namespace: str, schedule_id: str) -> ScheduleRow | None:
        return self._rows.get((namespace, schedule_id))

    async def put(self, row: ScheduleRow, replacing: bytes | None) -> bool:
        stored = self._rows.get((row.namespace, row.id))
        if (None if stored is None else stored.version) != replacing:
            return False
        self._rows[row.namespace, row.id] = row
        return True

    async def delete(self, namespace: str, schedule_id: str) -> bool:
        return self._rows.pop((namespace, schedule_id), None) is not None

    async def page(self, namespace: str, after: str, limit: int) -> list[ScheduleRow]:
        rows = self._rows.values()
        return sorted(row for row in rows if row.namespace == namespace and row.id > after)[:limit]

    async def soonest(self, limit: int) -> list[tuple[float, str, str]]:
        rows = self._rows.values()
        return sorted((it.due, it.namespace, it.id) for it in rows if it.due is not None)[:limit]

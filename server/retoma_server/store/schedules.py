"""Schedules."""

from typing import NamedTuple, Protocol


class ScheduleRow(NamedTuple):
    namespace: str
    id: str
    # Never used again, even by a later schedule with this id.
    version: bytes
    # When a server should next look at it; None for never.
    due: float | None
    body: bytes


class ScheduleStore(Protocol):
    async def get(self, namespace: str, schedule_id: str) -> ScheduleRow | None: ...

    async def put(self, row: ScheduleRow, replacing: bytes | None) -> bool:
        """Write it if the stored version is `replacing`, or with None, if there is no such row."""

    async def delete(self, namespace: str, schedule_id: str) -> bool: ...

    async def page(self, namespace: str, after: str, limit: int) -> list[ScheduleRow]:
        """In the order of their ids."""

    async def soonest(self, limit: int) -> list[tuple[float, str, str]]:
        """The earliest (due, namespace, id)."""

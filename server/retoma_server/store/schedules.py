"""Defines how schedules are stored."""

from typing import NamedTuple, Protocol


class ScheduleRow(NamedTuple):
    """Holds a stored schedule, with its version and the time at which it is next due."""

    namespace: str
    id: str
    # Never used again, even by a later schedule with this id.
    version: bytes
    # When a server should next look at it; None for never.
    due: float | None
    body: bytes


class ScheduleStore(Protocol):
    """Keeps schedules, and writes one only if its version has not moved."""

    async def get(self, namespace: str, schedule_id: str) -> ScheduleRow | None: ...

    async def put(self, row: ScheduleRow, replacing: bytes | None) -> bool:
        """Write the row if the stored version is `replacing`, and return whether it was.

        With `replacing` None, the row is written only if there is none yet.
        """

    async def delete(self, namespace: str, schedule_id: str) -> bool: ...

    async def page(self, namespace: str, after: str, limit: int) -> list[ScheduleRow]:
        """List a namespace's schedules after the id `after`, in the order of their ids."""

    async def soonest(self, limit: int) -> list[tuple[float, str, str]]:
        """List the (due, namespace, id) of the schedules that are due first."""

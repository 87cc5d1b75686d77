"""Reads the permits of concurrency and rate limits in memory, and the keys that are awaited."""

from collections.abc import Collection, Mapping, Sequence
from math import inf

from retoma.v1.storage_pb2 import Item
from retoma_server.core import lanes
from retoma_server.core.granting import Usage, Waiter
from retoma_server.core.permits import Permit
from retoma_server.store.memory.clock import SkippableClock
from retoma_server.store.memory.runs import MemoryRuns
from retoma_server.store.permits import Awaited, Looked


class MemoryPermits:
    """Implements `PermitStore` in memory."""

    def __init__(self, runs: MemoryRuns, clock: SkippableClock) -> None:
        self._runs = runs
        self._limits = runs.tables.limits
        self._now = clock.now

    async def take_due(self, most: int, seconds: float) -> tuple[list[Awaited], float]:
        now, rows, taken = self._now(), self._limits.awaited, list[Awaited]()
        for due, key in sorted((row.due, key) for key, row in rows.items() if row.due is not None):
            if due > now or len(taken) == most:
                return taken, due
            rows[key].due, rows[key].stamp = now + seconds, next(self._limits.stamps)
            taken.append(Awaited(key, rows[key].namespace, rows[key].stamp))
        return taken, inf

    async def put_back(self, looked: Sequence[Looked]) -> None:
        for key, stamp, due, closed, unserved in looked:
            if (row := self._limits.awaited.get(key)) is None:
                continue
            if row.stamp != stamp:
                row.closed = row.closed if row.due is None else closed
                row.unserved |= unserved
            elif due is None and not closed and not unserved:
                del self._limits.awaited[key]
            else:
                row.due, row.closed, row.unserved = due, closed, unserved

    async def wake_unserved(self) -> None:
        self._wake(())

    async def waiting(self, counts: Mapping[str, int]) -> dict[str, list[Waiter]]:
        found: dict[str, list[Waiter]] = {}
        for _, key, _, lane, body in sorted(
            (item.since, key, step, item.lane, item.body)
            for key, step, item in self._runs.items()
            if item.lane is not None and item.lane in counts
        ):
            if len(found.setdefault(lane, [])) < counts[lane]:
                found[lane].append(Waiter(key, Item.FromString(body)))
        return found

    async def usage(self, keys: Collection[str]) -> dict[str, Usage]:
        usage = {}
        for key in keys:
            permits = self._limits.counted(key, self._now())
            ends = min((it.expires_at for it in permits if it.expires_at), default=None)
            used, reserved = sum(it.cost for it in permits), any(map(self._is_reserved, permits))
            usage[key] = Usage(used, ends, self._limits.is_closed(key), reserved)
        return usage

    def _is_reserved(self, permit: Permit) -> bool:
        if permit.expires_at is not None:
            return False
        lane = self._runs.tables.runs[permit.run].items[permit.step].lane
        return lanes.kind_of(lane or "") is lanes.LaneKind.PERMIT

    async def sweep(self) -> None:
        limits = self._limits
        before = {key: len(permits) for key, permits in limits.permits.items()}
        self._wake({key for key in before if len(limits.counted(key, self._now())) < before[key]})

    def _wake(self, freed: Collection[str]) -> None:
        for key, row in self._limits.awaited.items():
            if row.unserved or (row.due is None and key in freed):
                self._limits.wake(row, self._now())

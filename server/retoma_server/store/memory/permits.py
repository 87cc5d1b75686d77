"""Keeps the permits of concurrency and rate limits in memory."""

from collections.abc import Collection, Sequence

from retoma.v1.storage_pb2 import Item
from retoma_server.core.lanes import LaneKind
from retoma_server.core.permits import Grants, Permit, Usage, Waiter
from retoma_server.store.memory.clock import SkippableClock
from retoma_server.store.memory.tables import Tables
from retoma_server.store.permits import Choose


class MemoryPermits:
    """Implements `PermitStore` in memory."""

    def __init__(self, tables: Tables, clock: SkippableClock) -> None:
        self._tables = tables
        self._clock = clock
        self._permits: list[Permit] = []

    async def waiting(self, after: str, most_lanes: int, each: int) -> list[Waiter]:
        found: dict[str, list[tuple[float, bytes, bytes]]] = {}
        for key, run in self._tables.waiting.items():
            for item in run.items.values():
                if item.lane and item.lane.startswith(LaneKind.PERMIT) and item.lane > after:
                    found.setdefault(item.lane, []).append((item.since, key, item.body))
        return [
            Waiter(key, Item.FromString(body))
            for lane in sorted(found)[:most_lanes]
            for _, key, body in sorted(found[lane])[:each]
        ]

    async def grant(
        self, keys: Collection[str], waiters: Sequence[Waiter], choose: Choose
    ) -> Grants:
        await self.sweep()
        usage: dict[str, Usage] = {}
        for permit in self._permits:
            before = usage.get(permit.key, Usage())
            ends = [end for end in (before.frees_at, permit.expires_at) if end]
            usage[permit.key] = Usage(before.used + permit.cost, min(ends, default=None))
        held = {(permit.key, permit.run, permit.claim) for permit in self._permits}
        grants = choose(usage, held, self._clock.now())
        self._permits += grants.permits
        return grants

    async def sweep(self) -> None:
        self._permits = [permit for permit in self._permits if self._counts(permit)]

    def _counts(self, permit: Permit) -> bool:
        if permit.expires_at is not None:
            return permit.expires_at > self._clock.now()
        run = self._tables.runs.get(permit.run)
        item = run.items.get(permit.step) if run else None
        return item is not None and item.claim == permit.claim and bool(item.worker or item.lane)

"""Reads the work that is next in turn out of the lanes that workers serve."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from math import ceil
from operator import attrgetter
from time import monotonic

from retoma._shared.clock import Clock
from retoma_server.core import lanes
from retoma_server.core.fairness import Rota, least_size
from retoma_server.engine.flows import find_flows
from retoma_server.engine.membership import Membership
from retoma_server.store.base import Queued, Store

_RESERVATION = 0.5
# As for timers, reads resume near the lane's head, and now and then from the beginning.
OVERLAP = 2.0
_FULL_SCAN_EVERY = 30.0
# Sooner with peers: a head may have passed rows that another server reserved and never claimed.
_SHARED_FULL_SCAN_EVERY = 5.0


@dataclass(slots=True)
class Reading:
    """Holds the rows of one read, in the order in which to serve them."""

    rows: list[Queued]
    # The lanes that may hold more than these.
    unfinished: set[str]


class LaneReader:
    """Reads lanes and their flows, and remembers how far it has got in each."""

    def __init__(self, store: Store, clock: Clock, membership: Membership) -> None:
        self._store = store
        self._clock = clock
        self._membership = membership
        self._rota = Rota()
        # The lanes that may have named flows. Looking for those costs a statement.
        self.with_flows: set[str] = set()
        self._heads: dict[str, float] = {}
        self._heads_since = monotonic()
        # Rows that were reserved and found no room. The reservation hides them from the next read.
        self._spare: dict[str, list[Queued]] = {}

    def forget(self, lane: str) -> None:
        self.with_flows.discard(lane)
        self._heads.pop(lane, None)
        self._spare.pop(lane, None)
        self._rota.keep([lane], ())

    def rewind(self) -> None:
        """Read each lane from its beginning next. Work may have been stored behind its head."""
        self._heads, self._heads_since = {}, monotonic()

    def rewind_if_due(self) -> None:
        every = _SHARED_FULL_SCAN_EVERY if self._membership.peers else _FULL_SCAN_EVERY
        if monotonic() - self._heads_since > every:
            self.rewind()

    async def read(self, rooms: Mapping[str, int], free_bytes: Callable[[str], int]) -> Reading:
        """Read enough of each lane to fill its room, whichever of its flows are next."""
        began, heads = self._clock.now(), self._heads
        flows = await self._flows_of(sorted(self.with_flows & rooms.keys()))
        free = {lane: free_bytes(lane) for lane in {lanes.split(flow)[0] for flow in flows}}
        fitting = [flow for flow in flows if not least_size(flow) or free[lanes.split(flow)[0]]]
        shares = {**rooms, **self._rota.shares(fitting, rooms.__getitem__)}
        for flow in fitting:
            if flow in shares and (size := least_size(flow)):
                shares[flow] = min(shares[flow], ceil(free[lanes.split(flow)[0]] / size))
        held = Counter(row.lane for lane in rooms for row in self._spare.get(lane, ()))
        wanted = {lane: max(0, share - held[lane]) for lane, share in shares.items()}
        asked = [(lane, heads.get(lane, 0.0), count) for lane, count in wanted.items() if count]
        reserve_for = _RESERVATION if self._membership.peers else 0
        fresh = await self._store.runs.queued(asked, reserve_for) if asked else []
        spare = [row for lane in rooms for row in self._spare.pop(lane, ())]
        waiting: dict[str, list[Queued]] = {}
        for row in sorted(dict.fromkeys(spare + fresh), key=attrgetter("since")):
            waiting.setdefault(row.lane, []).append(row)
        counts = Counter(row.lane for row in fresh)
        unfinished = set(free)
        for lane in rooms:
            heads[lane] = min(waiting[lane][0].since if lane in waiting else began, began) - OVERLAP
            if counts[lane] == wanted[lane]:
                unfinished.add(lane)
        self._rota.keep(rooms, [*waiting, *flows])
        return Reading(self._rota.order(waiting), unfinished)

    def served(self, row: Queued) -> None:
        self._rota.served(row.lane)

    def put_back(self, lane: str, row: Queued) -> None:
        """Keep a row that was not given out for the next read."""
        if self._membership.peers:
            self._spare.setdefault(lane, []).append(row)

    async def _flows_of(self, stems: list[str]) -> list[str]:
        if not stems:
            return []
        self.with_flows.difference_update(stems)
        try:
            found = await find_flows(
                self._store.stats, self._rota, list(map(lanes.flows_of, stems))
            )
        except BaseException:
            self.with_flows.update(stems)
            raise
        self.with_flows.update(
            stem for stem, flows in zip(stems, found.values(), strict=True) if flows
        )
        return [flow for flows in found.values() for flow in flows]

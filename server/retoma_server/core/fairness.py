"""Sorts waiting work into flows, and decides in which order the flows are served.

Theory of operation. Work is served oldest first within a flow, and flows take turns. A flow's name
is a *rank* and an owner. The rank is the work's priority, or zero for cleanup. The owner stands for
its fairness key or, for a fan-out, its tree of runs. Other work has no owner and shares one flow.
Large work adds its size to the owner, so that it can be passed over unread while memory is short.

Cleanup goes before all else. Each other rank gets four times the turns of the next, so none is
starved. Within a rank, the shared flow has every second turn, and the owners the rest in rotation.

Each server keeps its own `Rota`. All flows are in the store, so what each server gives out is fair,
and so is the sum.
"""

from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from hashlib import blake2b
from math import ceil, inf
from typing import Generic, TypeVar

from retoma._shared.priorities import DEFAULT_PRIORITY, PRIORITIES
from retoma.v1.storage_pb2 import RunState
from retoma_server.core import lanes
from retoma_server.core.run import DEADLINE, TURN, WAITS, Run

T = TypeVar("T")

_CLEANUP = "0"
_DEFAULT = str(DEFAULT_PRIORITY)
_WEIGHTS = {_CLEANUP: inf} | {str(each): 4.0**-each for each in PRIORITIES}
RANKS = tuple(_WEIGHTS)
# Work is part of a fan-out once its tree has more than about this many steps open.
_WIDE = 8
_WIDEST = 1_000_000
_TREE_BYTES = 8
_SIZED = "#"
_MOST_STEMS = 50_000

# Work of the common flow that holds permits. Others wait for those, so it has a flow of its own.
PERMITTED = f"{_DEFAULT}!"


def flow_of(run: Run, priority: int, size: int) -> str:
    """Name the flow of work that the run asks for now."""
    state = run.state
    rank = str(priority if priority in PRIORITIES else state.priority or DEFAULT_PRIORITY)
    if state.cancel_stage or state.cleans_up:
        rank = _CLEANUP
    wide, owner = _breadth(run) > _WIDE, ""
    if key := state.fairness_key:
        owner = _digest(key) + "+" * wide
    elif wide:
        owner = tree_of(run).hex()
    if size:
        owner += f"{_SIZED}{size.bit_length() - 1}"
    return "" if rank == _DEFAULT and not owner else rank + owner


def least_size(lane: str) -> int:
    """Return the least size of the work in a lane, which is zero unless that is large."""
    _, sized, power = lanes.split(lane)[1].partition(_SIZED)
    return 1 << int(power) if sized else 0


def bequeath(run: Run, child: RunState, priority: int, *, detached: bool) -> None:
    """Give a child the standing of the run that starts it."""
    state = run.state
    child.priority = priority if priority in PRIORITIES else state.priority
    child.fairness_key, child.tree = state.fairness_key, tree_of(run)
    child.cleans_up = not detached and (state.cleans_up or bool(state.cancel_stage))


def widen_children(run: Run) -> None:
    """Tell the children that a turn has started how many steps it started in all."""
    for _, message in run.change().messages:
        if message.HasField("start"):
            child = message.start.state
            child.breadth = max(child.breadth, min(_breadth(run), _WIDEST))


def tree_of(run: Run) -> bytes:
    return run.state.tree or run.key[-_TREE_BYTES:]


def _breadth(run: Run) -> int:
    """Estimate how many steps the run's tree has open."""
    state = run.state
    steps, items = state.item_count, run.items
    steps -= (TURN in items) + (DEADLINE in items) + (WAITS in items) + state.attachments
    return (state.breadth or 1) * max(steps, 1)


@lru_cache(maxsize=4096)
def _digest(key: str) -> str:
    return blake2b(key.encode(), digest_size=8).hexdigest()


def _parts(lane: str) -> tuple[str, str, str]:
    """Return a lane's stem, rank and owner."""
    stem, flow = lanes.split(lane)
    return stem, flow[:1] or _DEFAULT, flow[1:]


@dataclass(slots=True)
class _Place:
    """Says where the flows of one stem and rank stand."""

    # When any of them was last served, counted in items.
    served_at: int
    # Owners are served from the highest name down. This one was the last.
    owner: str = ""
    shared_is_next: bool = True

    def serve(self, owner: str, tick: int) -> None:
        self.served_at, self.owner, self.shared_is_next = tick, owner or self.owner, bool(owner)

    def rotation(self, owners: Iterable[str]) -> list[str]:
        return sorted(owners, key=lambda owner: (owner < self.owner, owner), reverse=True)


class _Contender(Generic[T]):
    """Holds the waiting items of one stem and rank, while an order is being worked out."""

    def __init__(self, rank: str, place: _Place, flows: Mapping[str, Sequence[T]]) -> None:
        self.weight, self.place = _WEIGHTS[rank], replace(place)
        self._shared = deque(flows.get("", ()))
        self._owned = deque((it, deque(flows[it])) for it in place.rotation(filter(None, flows)))

    def __bool__(self) -> bool:
        return bool(self._shared or self._owned)

    def pop(self, tick: int) -> T:
        if self._shared and (self.place.shared_is_next or not self._owned):
            self.place.serve("", tick)
            return self._shared.popleft()
        owner, items = self._owned.popleft()
        self.place.serve(owner, tick)
        if len(items) > 1:
            self._owned.append((owner, items))
        return items.popleft()


class Rota:
    """Remembers which flows were served last, and so whose turn it is."""

    def __init__(self) -> None:
        self._tick = 0
        self._places: dict[str, dict[str, _Place]] = {}

    def next_below(self, stem: str, rank: str) -> str:
        """Return the lane below which the rotation of a rank's owners goes on."""
        place = self._places.get(stem, {}).get(rank)
        return lanes.in_flow(stem, rank + (place.owner if place and place.owner else "~"))

    def shares(self, found: Iterable[str], room: Callable[[str], int]) -> dict[str, int]:
        """Say how many items to read of each lane, given the room for each stem."""
        shares = {}
        for (stem, rank), flows in _by_rank({lane: lane for lane in found}).items():
            most = room(stem)
            if shared := flows.pop("", None):
                shares[shared] = most
            owners = self._place(stem, rank).rotation(flows)[:most]
            shares.update({flows[owner]: ceil(most / len(owners)) for owner in owners})
        return shares

    def order(self, waiting: Mapping[str, Sequence[T]]) -> list[T]:
        """Put the items of some lanes, each oldest first, in the order in which to serve them."""
        if len(waiting) < 2:
            return [item for items in waiting.values() for item in items]
        contenders = [
            _Contender(rank, self._place(stem, rank), flows)
            for (stem, rank), flows in _by_rank(waiting).items()
        ]
        tick, ordered = self._tick, []

        def urgency(it: _Contender[T]) -> tuple[float, int]:
            waited = tick - it.place.served_at
            return waited * it.weight, waited

        while contenders:
            tick += 1
            first = max(contenders, key=urgency)
            ordered.append(first.pop(tick))
            if not first:
                contenders.remove(first)
        return ordered

    def served(self, lane: str) -> None:
        stem, rank, owner = _parts(lane)
        self._tick += 1
        if (place := self._places.get(stem, {}).get(rank)) is not None:
            place.serve(owner, self._tick)

    def keep(self, stems: Iterable[str], waiting: Iterable[str]) -> None:
        """Forget the ranks of these stems in which nothing waits, so that none saves up turns."""
        if len(self._places) > _MOST_STEMS:
            self._places.clear()
        present = {_parts(lane)[:2] for lane in waiting}
        for stem in stems:
            places = self._places.pop(stem, {})
            if kept := {rank: it for rank, it in places.items() if (stem, rank) in present}:
                self._places[stem] = kept

    def _place(self, stem: str, rank: str) -> _Place:
        return self._places.setdefault(stem, {}).setdefault(rank, _Place(self._tick))


def _by_rank(by_lane: Mapping[str, T]) -> dict[tuple[str, str], dict[str, T]]:
    """Group what is given for each lane by stem and rank, and then by owner."""
    grouped: dict[tuple[str, str], dict[str, T]] = {}
    for lane, value in by_lane.items():
        stem, rank, owner = _parts(lane)
        grouped.setdefault((stem, rank), {})[owner] = value
    return grouped

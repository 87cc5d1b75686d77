"""Reading across runs: what waits for a person, and what waits for a worker."""

from collections.abc import Collection
from typing import NamedTuple, Protocol

from retoma.v1.storage_pb2 import Item
from retoma_server.store.listing import Listed


class Place(NamedTuple):
    """A position in a lane. Items of one commit share their `since`, so the rest breaks ties."""

    since: float
    run: bytes
    step: int


class Backlog(NamedTuple):
    lane: str
    waiting: int
    oldest: float


class PinnedRuns(NamedTuple):
    build: str
    open_runs: int
    oldest_run: str


class StatsStore(Protocol):
    """Reads across runs, for lists, gauges and operators. None of it changes anything."""

    async def in_lane(
        self, lane: str, start: Place, run: bytes | None, limit: int
    ) -> list[tuple[Listed, Item]]:
        """A lane's items from `start` on, in order and with their runs. Only `run`'s, if given."""

    async def backlogs(self, prefix: str, most_lanes: int, most_items: int) -> list[Backlog]:
        """The first lanes that begin with `prefix` and have items, each counted up to a bound."""

    async def holdings(self, members: Collection[str], most_items: int) -> dict[str, int]:
        """How many items each member holds, up to a bound."""

    async def pinned(self, namespace: str) -> list[PinnedRuns]:
        """The builds to which open runs are pinned."""

    async def oldest_transaction(self) -> float:
        """The age in seconds of the oldest open transaction, whoever's it is."""

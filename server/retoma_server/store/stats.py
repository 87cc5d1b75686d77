"""Reading across runs: what waits for a person, and what waits for a worker."""

from collections.abc import Collection
from typing import TYPE_CHECKING, NamedTuple, Protocol

from retoma.v1.storage_pb2 import Item

if TYPE_CHECKING:
    from retoma_server.store.base import Listed


class Place(NamedTuple):
    """A position in a lane. Items of one commit share their `since`, so the rest breaks ties."""

    since: float
    run: bytes
    step: int


class Backlog(NamedTuple):
    lane: str
    waiting: int
    oldest: float


class OverviewStore(Protocol):
    async def in_lane(
        self, lane: str, start: Place, run: bytes | None, limit: int
    ) -> list[tuple["Listed", Item]]:
        """A lane's items from `start` on, in order and with their runs. Only `run`'s, if given."""

    async def backlogs(self, prefix: str, most_lanes: int, most_items: int) -> list[Backlog]:
        """The first lanes that begin with `prefix` and have items, each counted up to a bound."""

    async def holdings(self, members: Collection[str], most_items: int) -> dict[str, int]:
        """How many items each member holds, up to a bound."""

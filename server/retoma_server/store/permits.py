"""Defines how permits are stored, and how the attempts that wait for them are found."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Protocol

from retoma_server.core.permits import Grants, Usage, Waiter

# Takes the usage by key, the (key, run, claim) that the waiters hold already, and the time.
Choose = Callable[[Mapping[str, Usage], set[tuple[str, bytes, int]], float], Grants]


class PermitStore(Protocol):
    """Keeps the permits that are in use, and lets one server at a time grant more."""

    async def waiting(self, after: str, most_lanes: int, each: int) -> list[Waiter]:
        """List the oldest `each` items in each of the first permit lanes above `after`."""

    async def grant(
        self, keys: Collection[str], waiters: Sequence[Waiter], choose: Choose
    ) -> Grants:
        """Store the permits chosen, while no other server can choose any.

        A permit counts until it expires or, if it has no expiry, while its item has its claim and
        is in a lane or with a worker.
        """

    async def sweep(self) -> None:
        """Delete permits that no longer count."""

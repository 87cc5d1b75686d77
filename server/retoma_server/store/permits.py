"""Defines how the limits at which attempts wait are found. Commits take the permits."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple, Protocol

from retoma_server.core.granting import Usage, Waiter


class Awaited(NamedTuple):
    """Names a key at which attempts may wait. Its stamp changes whenever it is woken or taken."""

    key: str
    namespace: str
    stamp: int


class Looked(NamedTuple):
    """Says what a look at a key found. With no time and neither flag, nothing waits there."""

    key: str
    stamp: int
    # When to look again, if nothing wakes it before.
    due: float | None
    # Attempts wait for room, and new ones may not pass them.
    closed: bool
    # Some wait for an activity that no live worker has.
    unserved: bool


class PermitStore(Protocol):
    """Reads the permits in use, and keeps the list of keys at which attempts wait."""

    async def take_due(self, most: int, seconds: float) -> tuple[list[Awaited], float]:
        """Put off some keys that are due, and return them with when the first of the rest is."""

    async def put_back(self, looked: Sequence[Looked]) -> None:
        """Store what was found. A key whose stamp has changed stays as due as it is."""

    async def wake_unserved(self) -> None: ...

    async def waiting(self, counts: Mapping[str, int]) -> dict[str, list[Waiter]]:
        """List the oldest items of each lane that has any."""

    async def usage(self, keys: Collection[str]) -> dict[str, Usage]:
        """Sum the permits that count.

        One counts until it expires or, if it has no expiry, while its item has its claim and is in
        a lane or with a worker.
        """

    async def sweep(self) -> None:
        """Delete permits that no longer count, and wake the keys that may have missed a change."""

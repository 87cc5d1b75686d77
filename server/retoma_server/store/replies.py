"""Defines how the replies to a run's updates are read."""

from collections.abc import Collection
from typing import Protocol

# A run's key, and the number of one of its updates.
UpdateId = tuple[bytes, int]


class ReplyStore(Protocol):
    """Reads serialized `StoredReply`s, which `RunStore.commit` writes with their decisions."""

    async def by_key(self, run: bytes, key: str) -> bytes | None:
        """Read the run's latest reply with this key."""

    async def by_number(self, wanted: Collection[UpdateId]) -> dict[UpdateId, bytes | None]:
        """Read those of these replies that are stored. One whose run is gone is given as None."""

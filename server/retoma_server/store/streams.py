"""Defines how the chunks of a run's streams are read."""

from collections.abc import Collection
from typing import Protocol

# A page ends after this many batches, or with the batch that takes it past this many bytes.
PAGE_BATCHES = 1000
PAGE_BYTES = 1024 * 1024


class StreamStore(Protocol):
    """Reads chunks, which `RunStore.commit` writes with the rest of a decision."""

    async def read(self, key: bytes, after: int) -> list[bytes]:
        """Read a page of serialized `Chunks`, from the first that has an offset above `after`."""

    async def ends(self, keys: Collection[bytes]) -> dict[bytes, int]:
        """Return the last offset of each of these runs that has chunks."""

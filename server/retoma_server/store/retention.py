"""Deleting what has ended. Each call is one small transaction, and any server may make it."""

from typing import Protocol


class RetentionStore(Protocol):
    async def delete(self, key: bytes) -> bool:
        """False if the run is gone or open, or a message from it or its start is undelivered.

        The tail of a long history is left for `trim_history`, as older than any time.
        """

    async def expire_runs(self, before: float, most: int) -> int:
        """Delete runs that ended before then, oldest first. Less than `most` means done."""

    async def trim_history(self, before: float, most: int) -> int:
        """Delete records of generations that ended before then, but never a run's record 0."""

    async def expire_receipts(self, before: float, most: int) -> int: ...

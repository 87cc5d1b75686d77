"""Defines how ended runs and old rows are deleted."""

from typing import Protocol


class RetentionStore(Protocol):
    """Deletes what has ended. Each call is one small transaction, and any server may make it."""

    async def delete(self, key: bytes) -> bool:
        """Delete an ended run, and leave the tail of a long history for `trim_history`.

        Returns False if the run is gone or open, or a message from it or its start is undelivered.
        """

    async def has_leftovers(self) -> bool:
        """Return whether any deleted run has left records for `trim_history`."""

    async def expire_runs(self, before: float, most: int) -> int:
        """Delete runs that ended before then, oldest first. Less than `most` means done."""

    async def trim_history(self, before: float, most: int) -> int:
        """Delete records of generations that ended before then, but never a run's record 0."""

    async def expire_dedupe_keys(self, before: float, most: int) -> int: ...

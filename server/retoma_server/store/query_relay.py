"""Defines how a query reaches a worker that polls another server."""

from collections.abc import Collection
from typing import Protocol


class QueryRelayStore(Protocol):
    """Passes questions and their answers between servers. Losing one only costs a retry."""

    async def post(self, name: str, lane: str, question: bytes) -> None:
        """Offer a question, or offer it again if it was taken and has no answer."""

    async def take(self, lanes: Collection[str]) -> list[tuple[str, bytes]]:
        """Take the offers in these lanes, as (lane, question). Each offer is taken once."""

    async def answer(self, name: str, answer: bytes) -> None:
        """Store the answer to a question. This does nothing if no such question is posted."""

    async def answers(self, names: Collection[str]) -> dict[str, bytes]: ...

    async def forget(self, name: str, stale_after: float) -> None:
        """Delete a question, and any that a dead server posted more than `stale_after` ago."""

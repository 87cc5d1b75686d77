"""Defines how reactions are kept, which are what events do through triggers."""

from collections.abc import Collection
from typing import NamedTuple, Protocol


class Subject(NamedTuple):
    """Names the run that a reaction is about. Reactions with one subject are taken in order."""

    namespace: str
    workflow: str
    run_id: str


class NewReaction(NamedTuple):
    """Holds a reaction that is about to be stored with its event."""

    id: bytes
    workflow: str
    run_id: str
    # A `ReactionState`.
    state: int
    # It is due this long after the event is accepted.
    delay: float
    body: bytes


class ReactionRow(NamedTuple):
    """Holds a stored reaction."""

    id: bytes
    event: bytes
    subject: Subject
    number: int
    at: float
    due: float
    state: int
    body: bytes


class ReactionStore(Protocol):
    """Finds and updates reactions. `EventStore` adds them, and a run's commit marks them done."""

    async def pending(self, subject: Subject, limit: int) -> list[ReactionRow]:
        """List the first of a subject's pending reactions, in order."""

    async def soonest(self, limit: int) -> list[tuple[float, Subject]]:
        """List the due time and the subject of the pending reactions that are due first."""

    async def postpone(self, subject: Subject, last: int, due: float) -> None:
        """Set when a subject's pending reactions are due, up to the one with the number `last`."""

    async def skip(self, id: bytes, body: bytes) -> bool:
        """Mark a reaction as skipped, and return whether it was still pending."""

    async def of_events(self, events: Collection[bytes]) -> list[ReactionRow]:
        """List all reactions of these events, in order."""

"""Defines how published events are stored, and how the waits for them are found."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

from retoma.v1.storage_pb2 import LookBack
from retoma_server.core.events import Published
from retoma_server.store.reactions import NewReaction

PAGE_BYTES = 8 * 1024 * 1024


class NewEvent(NamedTuple):
    """Holds an event that is about to be stored."""

    id: bytes
    namespace: str
    name: str
    # Of two events with the same name and key, only the first is stored.
    key: str | None
    terms: Sequence[int]
    body: bytes
    labels: Mapping[str, str] = {}
    # These are stored in the same commit.
    reactions: Sequence[NewReaction] = ()
    # If set, nothing is stored unless this is the sum of the digests of the namespace's triggers.
    triggers: int | None = None


class Kept(NamedTuple):
    """Holds a stored event, as a repeat of its call finds it."""

    published: Published
    fanned_out: bool
    woken: int


class Waiting(NamedTuple):
    """Names one wait for an event, and sorts in the order of its lane."""

    since: float
    run: bytes
    step: int


class EventStore(Protocol):
    """Keeps published events, and finds the events for a wait and the waits for an event."""

    async def add(self, event: NewEvent) -> float | None:
        """Store an event and return when it was accepted, or None if it is a repeat.

        It is None too if the triggers are not those that its reactions were decided by.
        """

    async def find(self, namespace: str, name: str, key: str) -> Kept | None:
        """Return the event that was stored under this key."""

    async def get(self, id: bytes) -> Published | None: ...

    async def newest(
        self, namespace: str, name: str, before: tuple[float, bytes], limit: int
    ) -> list[Kept]:
        """List events from below that time and id, up to the one that passes `PAGE_BYTES`."""

    async def overtakes(self, namespace: str, published: Published, terms: Sequence[int]) -> bool:
        """Return whether an earlier event with this name and these terms is not fanned out yet."""

    async def first(self, namespace: str, run: bytes, look: LookBack) -> Published | None:
        """Find the earliest event in the span with all the terms that the run has not taken."""

    async def shapes(self, topic: str) -> list[str]:
        """List one lane for each set of paths, among the lanes that begin with `topic`."""

    async def waits(self, lane: str, after: Waiting | None, limit: int) -> list[Waiting]:
        """List the lane's items in order."""

    async def fan_out(self, event: bytes, woken: int = 0, done: bool = True) -> int:
        """Record, if `done`, that all the waits that the event fits are woken.

        The first count that is given stays, and is returned.
        """

    async def not_fanned_out(
        self, before: float, after: float = 0.0
    ) -> list[tuple[str, Published]]:
        """List the first few events in that span that are not fanned out, with their namespaces."""

    async def forget(self, before: float, limit: int) -> int:
        """Delete some events that old which have no pending reaction, and say how many."""

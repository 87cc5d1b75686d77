"""Published events, and the waits that they may end."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from retoma.v1.history_pb2 import Event
from retoma.v1.storage_pb2 import LookBack
from retoma_server.core.events import Published


class NewEvent(NamedTuple):
    id: bytes
    namespace: str
    name: str
    # Of two events with the same name and key, only the first is stored.
    key: str | None
    terms: Sequence[int]
    body: bytes


class Kept(NamedTuple):
    """A stored event, as a repeat of its call finds it."""

    published: Published
    spread: bool


class Waiting(NamedTuple):
    since: float
    run: bytes
    step: int


class EventStore(Protocol):
    async def add(self, event: NewEvent) -> float | None:
        """When it was accepted, or None if it is a repeat."""

    async def find(self, namespace: str, name: str, key: str) -> Kept | None:
        """The event that was stored under this key."""

    async def overtakes(self, namespace: str, published: Published, terms: Sequence[int]) -> bool:
        """Whether an earlier event of the same name, with all the terms, is not spread yet."""

    async def first(self, namespace: str, run: bytes, look: LookBack) -> Published | None:
        """The earliest event in the span that has all the terms, and no receipt from the run."""

    async def shapes(self, topic: str) -> list[str]:
        """Of the lanes that begin with `topic`, one for each set of paths."""

    async def waits(self, lane: str, after: Waiting | None, limit: int) -> list[Waiting]:
        """The lane's items in order."""

    async def fan_out(self, event: bytes, defaults: bytes = b"", done: bool = True) -> Event | None:
        """Record, if `done`, that all the waits that the event fits are woken. Returns the event.

        `defaults` goes before the stored body, and so sets only the fields that are still unset.
        """

    async def not_fanned_out(
        self, before: float, after: float = 0.0
    ) -> list[tuple[str, Published]]:
        """The first few events in that span that are not spread yet, each with its namespace."""

    async def forget(self, before: float, limit: int) -> int:
        """Delete some events that old, and say how many."""

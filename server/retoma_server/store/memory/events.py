"""Keeps published events in memory."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count
from math import inf

from retoma.v1.history_pb2 import Event
from retoma.v1.storage_pb2 import LookBack
from retoma.v1.triggers_pb2 import REACTION_STATE_PENDING
from retoma_server.core.events import Published
from retoma_server.core.lanes import shape_of
from retoma_server.store.events import PAGE_BYTES, Kept, NewEvent, Waiting
from retoma_server.store.memory.clock import SkippableClock
from retoma_server.store.memory.members import MemoryMembers
from retoma_server.store.memory.tables import Tables
from retoma_server.store.reactions import ReactionRow, Subject


@dataclass(slots=True)
class _Row:
    """Holds a stored event, and says whether it has been fanned out."""

    new: NewEvent
    at: float
    fanned_out: bool = False
    woken: int | None = None

    def published(self) -> Published:
        return Published(self.new.id, self.at, Event.FromString(self.new.body))


class MemoryEvents:
    """Implements `EventStore` in memory."""

    def __init__(self, tables: Tables, members: MemoryMembers, clock: SkippableClock) -> None:
        self._tables = tables
        self._members = members
        self._numbers = count(1)
        self._clock = clock
        self.rows: dict[bytes, _Row] = {}

    async def add(self, event: NewEvent) -> float | None:
        if event.key and any(row.new[1:4] == event[1:4] for row in self.rows.values()):
            return None
        if event.triggers not in (None, self._members.triggers_of(event.namespace)):
            return None
        row = self.rows[event.id] = _Row(event, at := self._clock.now())
        for id, workflow, run_id, state, delay, body in event.reactions:
            subject = Subject(event.namespace, workflow, run_id)
            self._tables.reactions[id] = ReactionRow(
                id, event.id, subject, next(self._numbers), at, at + delay, state, body
            )
        return row.at

    def delete(self, id: bytes) -> None:
        """Delete an event with its reactions."""
        for reaction in self.rows.pop(id).new.reactions:
            del self._tables.reactions[reaction.id]

    async def get(self, id: bytes) -> Published | None:
        return self.rows[id].published() if id in self.rows else None

    async def newest(
        self, namespace: str, name: str, before: tuple[float, bytes], limit: int
    ) -> list[Kept]:
        named = {
            (it.at, id): it for id, it in self.rows.items() if it.new[1:3] == (namespace, name)
        }
        page, size = [], 0
        for place in sorted((it for it in named if it < before), reverse=True)[:limit]:
            row = named[place]
            page.append(Kept(row.published(), row.fanned_out, row.woken or 0))
            if (size := size + len(row.new.body)) >= PAGE_BYTES:
                break
        return page

    async def find(self, namespace: str, name: str, key: str) -> Kept | None:
        rows = (row for row in self.rows.values() if row.new[1:4] == (namespace, name, key))
        return next((Kept(row.published(), row.fanned_out, row.woken or 0) for row in rows), None)

    async def overtakes(self, namespace: str, published: Published, terms: Sequence[int]) -> bool:
        return any(
            not row.fanned_out
            and row.at <= published.at
            and row.new.id != published.id
            and (row.new.namespace, row.new.name) == (namespace, published.event.name)
            and set(terms) <= set(row.new.terms)
            for row in self.rows.values()
        )

    async def first(self, namespace: str, run: bytes, look: LookBack) -> Published | None:
        dedupe_keys = self._tables.runs[run].dedupe_keys if run in self._tables.runs else {}
        for row in self.rows.values():
            if (
                (row.new.namespace, row.new.name) == (namespace, look.name)
                and look.since <= row.at <= (look.until or inf)
                and set(look.terms) <= set(row.new.terms)
                and look.receipt + row.new.id.hex() not in dedupe_keys
            ):
                return row.published()
        return None

    async def shapes(self, topic: str) -> list[str]:
        lanes = (lane for lane, _ in self._waits() if lane.startswith(topic))
        return list({shape_of(lane): lane for lane in lanes}.values())

    async def waits(self, lane: str, after: Waiting | None, limit: int) -> list[Waiting]:
        found = (wait for name, wait in self._waits() if name == lane)
        return sorted(wait for wait in found if after is None or wait > after)[:limit]

    async def fan_out(self, event: bytes, woken: int = 0, done: bool = True) -> int:
        if (row := self.rows.get(event)) is None:
            return woken
        row.fanned_out |= done
        row.woken = woken if row.woken is None else row.woken
        return row.woken

    async def not_fanned_out(
        self, before: float, after: float = 0.0
    ) -> list[tuple[str, Published]]:
        rows = (row for row in self.rows.values() if not row.fanned_out and after < row.at < before)
        return [(row.new.namespace, row.published()) for row in rows]

    async def forget(self, before: float, limit: int) -> int:
        reactions = self._tables.reactions.values()
        needed = {it.event for it in reactions if it.state == REACTION_STATE_PENDING}
        old = [key for key, row in self.rows.items() if row.fanned_out and row.at < before]
        old = [key for key in old if key not in needed][:limit]
        for key in old:
            self.delete(key)
        return len(old)

    def _waits(self) -> list[tuple[str, Waiting]]:
        return [
            (item.lane, Waiting(item.since, key, step))
            for key, run in self._tables.waiting.items()
            for step, item in run.items.items()
            if item.lane
        ]

"""Bringing events and waits together, from either side."""

import asyncio
import json

from retoma._errors import RunNotFound
from retoma.v1.storage_pb2 import Message
from retoma_server.core import events
from retoma_server.core.events import Published
from retoma_server.engine.committer import Committer
from retoma_server.engine.jobs import Job
from retoma_server.store.events import EventStore

_PAGE = 500
# An event that is this old and not spread has been left by its server.
_ABANDONED_AFTER = 2.0


class Events:
    def __init__(self, store: EventStore, committer: Committer) -> None:
        self._store = store
        self._committer = committer
        self._spreading: set[bytes] = set()

    async def spread(self, namespace: str, published: Published) -> int:
        """Wake every wait that a stored event fits, and say how many. Harmless to repeat."""
        self._spreading.add(published.id)
        try:
            fields = events.fields_of(json.loads(published.event.payload.json or "null"))
            topic = events.topic_of(namespace, published.event.name)
            woken = 0
            for shape in await self._store.shapes(topic):
                if (lane := events.lane_of(topic, events.paths_of(shape), fields)) is not None:
                    woken += await self._wake(lane, published)
            await self._store.spread(published.id)
            return woken
        finally:
            self._spreading.discard(published.id)

    async def look_back(self, run: bytes, message: Message) -> None:
        look = message.look_back
        found = await self._store.first(message.namespace, run, look)
        command = events.LookedBack(message.step, message.claim, look, found)
        await self._committer.apply(Job(run, command))

    async def recover(self, now: float) -> None:
        for namespace, published in await self._store.unspread(now - _ABANDONED_AFTER):
            if published.id not in self._spreading:
                await self.spread(namespace, published)

    async def _wake(self, lane: str, published: Published) -> int:
        woken, last, size = 0, None, published.event.ByteSize()
        while waits := await self._store.waits(lane, last, _PAGE):
            jobs = [Job(w.run, events.Wake(w.step, lane, published), size=size) for w in waits]
            results = await asyncio.gather(
                *map(self._committer.apply, jobs), return_exceptions=True
            )
            for result in results:
                if isinstance(result, BaseException) and not isinstance(result, RunNotFound):
                    raise result
                woken += result is True
            if len(waits) < _PAGE:
                break
            last = waits[-1]
        return woken

"""Brings published events and waits together, whichever of the two came first."""

import asyncio
from dataclasses import dataclass, field
from typing import NamedTuple

from retoma._payloads import wire
from retoma._shared.errors import RunNotFound, Unavailable
from retoma.v1.storage_pb2 import Message
from retoma_server.core import events
from retoma_server.core.events import Published
from retoma_server.engine.jobs import Job
from retoma_server.engine.runtime import Runtime
from retoma_server.engine.service import Service
from retoma_server.engine.tasks import log
from retoma_server.parsing import parsing
from retoma_server.store.events import Waiting

_PAGE = 500
# An event that is this old and not fanned out has been left by its server.
_ABANDONED_AFTER = 2.0
# A connection that was cut is replaced at once, so a few quick tries often finish the job.
_PAUSES = (0.01, 0.05, 0.2)
# By then, another server has finished an event that this one could not.
_COUNT_KEPT = 600.0


@dataclass(slots=True)
class _Progress:
    """Remembers the waits that an event has ended or is about to, over all tries here."""

    at: float
    woken: set[Waiting] = field(default_factory=set)


class Count(NamedTuple):
    """Says how many waits an event ended."""

    woken: int
    # Whether a repeat of the call is sure to get the same number.
    is_stored: bool


class Events(Service):
    """Wakes the waits that a published event fits, and finds earlier events for a new wait."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._store = runtime.store.events
        self._committer = runtime.committer
        self._fanning_out: set[bytes] = set()
        self._unfinished: dict[bytes, _Progress] = {}

    def start(self) -> None:
        self._runtime.tasks.every(2 * self._runtime.config.heartbeat, self.recover)

    async def fan_out(self, namespace: str, published: Published) -> Count:
        """Wake every wait that a stored event fits, and say how many. It is safe to repeat.

        What cannot be done now is left to `recover`, and no later event overtakes this one.
        """
        woken = self._unfinished.setdefault(published.id, _Progress(published.at)).woken
        self._fanning_out.add(published.id)
        try:
            for pause in (*_PAUSES, None):
                try:
                    await self._fan_out(namespace, published, woken)
                    count = await self._record(published, len(woken), done=True)
                except Unavailable:
                    if pause is None:
                        break
                    await asyncio.sleep(pause)
                except Exception:
                    log.exception("an event could not wake its waits", name=published.event.name)
                    break
                else:
                    self._unfinished.pop(published.id, None)
                    return count
            try:
                return await self._record(published, len(woken), done=False)
            except Unavailable:
                return Count(len(woken), is_stored=False)
        finally:
            self._fanning_out.discard(published.id)

    async def look_back(self, run: bytes, message: Message) -> None:
        look = message.look_back
        found = await self._store.first(message.namespace, run, look)
        operation = events.LookedBack(message.step, message.claim, look, found)
        await self._committer.apply(Job(run, operation))

    async def recover(self) -> None:
        """Finish the events that a server stored and did not fan out."""
        now = self._runtime.clock.now()
        # Page by page, so that events which keep failing hide no later one.
        after = 0.0
        while left := await self._store.not_fanned_out(now - _ABANDONED_AFTER, after):
            after = max(published.at for _, published in left)
            for namespace, published in left:
                if published.id not in self._fanning_out:
                    await self.fan_out(namespace, published)
        for key in [key for key, it in self._unfinished.items() if it.at < now - _COUNT_KEPT]:
            del self._unfinished[key]

    async def _fan_out(self, namespace: str, published: Published, woken: set[Waiting]) -> None:
        name = published.event.name
        fields = await parsing(events.fields_in, wire.text_of(published.event.payload))
        topic = events.topic_of(namespace, name)
        # One run that cannot be written must not keep the event from the others.
        errors: list[BaseException] = []
        for shape in await self._store.shapes(topic):
            paths = events.paths_of(shape)
            if (lane := events.lane_of(topic, paths, fields)) is None:
                continue
            terms = events.terms_of(namespace, name, {path: fields[path] for path in paths})
            last = None
            while waits := await self._store.waits(lane, last, _PAGE):
                overtaking = await self._store.overtakes(namespace, published, terms)
                wakes = {it: events.Wake(it.step, lane, published, overtaking) for it in waits}
                errors += await self._wake(wakes, published.event.ByteSize(), woken)
                if len(waits) < _PAGE:
                    break
                last = waits[-1]
        if errors:
            raise errors[0]

    async def _record(self, published: Published, woken: int, *, done: bool) -> Count:
        """Store a count with the event unless it has one, and return the one that it has."""
        return Count(await self._store.fan_out(published.id, woken, done), is_stored=True)

    async def _wake(
        self, wakes: dict[Waiting, events.Wake], size: int, woken: set[Waiting]
    ) -> list[BaseException]:
        """Commit the wakes, add to `woken` those that count, and return the errors."""
        # Counted beforehand: a commit may succeed although its answer is never heard.
        fresh = wakes.keys() - woken
        woken |= fresh
        jobs = [Job(wait.run, wake, size=size) for wait, wake in wakes.items()]
        results = await asyncio.gather(*map(self._committer.apply, jobs), return_exceptions=True)
        errors = []
        for wait, result in zip(wakes, results, strict=True):
            if result is False or isinstance(result, RunNotFound):
                woken -= fresh & {wait}
            elif isinstance(result, BaseException):
                errors.append(result)
        return errors

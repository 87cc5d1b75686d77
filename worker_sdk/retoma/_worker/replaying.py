"""Rebuilds a run's code from its history."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator
from contextlib import aclosing
from functools import partial
from time import monotonic
from typing import Any

from retoma._client.connection import Connection
from retoma._replay.instance import Instance
from retoma._replay.loop.event_loop import WorkflowFault
from retoma._replay.reads import Reread
from retoma._replay.state import SEMANTICS
from retoma._replay.transcript import Transcript
from retoma._replay.turns import replay
from retoma._shared.errors import RunNotFound
from retoma._shared.yielding import after_the_work
from retoma._worker.registry import Registry
from retoma.v1.history_pb2 import Record, Start
from retoma.v1.worker_service_pb2 import Activation, ReplayRequest

# Other work gets the event loop at least this often during a long replay.
_SLICE = 0.01
_AT_ONCE = 64


class Replayer:
    """Makes a worker's instances: new ones, and those of runs that have a history."""

    def __init__(self, connection: Connection, registry: Registry, verify: bool) -> None:
        self._connection = connection
        self.registry = registry
        self._workflows = registry.workflows
        self._verify = verify
        self._room = asyncio.Semaphore(_AT_ONCE)

    def fresh(self, key: bytes, start: Start) -> Instance:
        if start.workflow not in self._workflows:
            raise WorkflowFault(f"This worker has no workflow {start.workflow!r}.")
        # A copy, or the run would keep the whole delivery that it came in.
        own = Start()
        own.CopyFrom(start)
        instance = Instance(self._workflows[start.workflow], key, own, self.registry)
        if self._verify:
            instance.transcript = Transcript()
        return instance

    async def rebuild(self, where: Activation) -> Instance:
        """Replay a run's history into a new instance.

        Raises `WorkflowFault` if the code does not fit, and `RunNotFound` if the run is gone.
        """
        earlier = None
        while True:
            try:
                return await self._replay(where, earlier)
            except Reread as reread:
                earlier = reread

    async def _replay(self, where: Activation, earlier: Reread | None) -> Instance:
        instance: Instance | None = None
        try:
            async with self._room, aclosing(self._pages(where)) as pages:
                async for bodies in pages:
                    if instance is None:
                        first = Record.FromString(bodies[0])
                        instance = self.fresh(where.run, first.events[0].start)
                        if earlier is not None:
                            instance.reads.resume(earlier)
                    instance.replayed_bytes += sum(map(len, bodies))
                    while bodies:
                        instance.loop.stay_for(partial(_replay_a_slice, instance, bodies))
                        if bodies:
                            await after_the_work()
            if instance is None or instance.turns != where.turns:
                raise RunNotFound("the run's history has been deleted")
        except BaseException:
            if instance is not None:
                instance.close()
            raise
        return instance

    async def _pages(self, where: Activation) -> AsyncGenerator[deque[bytes], None]:
        """Yield the history's pages, and fetch the next while one is being replayed."""

        def fetch(start: int) -> "asyncio.Task[Any]":
            request = ReplayRequest(
                run=where.run, start=start, end=where.records, semantics=SEMANTICS
            )
            return asyncio.create_task(self._connection.call("Replay", request, forever=True))

        at = where.first_record
        coming = fetch(at)
        try:
            while at < where.records and (bodies := deque((await coming).records[:])):
                if (at := at + len(bodies)) < where.records:
                    coming = fetch(at)
                    await after_the_work()
                yield bodies
        finally:
            if not coming.cancel() and not coming.cancelled():
                coming.exception()  # nobody is left to hear of it


def _replay_a_slice(instance: Instance, bodies: deque[bytes]) -> None:
    pause_at = monotonic() + _SLICE
    while bodies and monotonic() < pause_at:
        replay(instance, Record.FromString(bodies.popleft()))

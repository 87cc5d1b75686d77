"""Hands suspects to workers, as the workers have room to try them apart.

Suspects wait in lanes of their own, so that one which cannot start yet holds up no other work.
"""

import asyncio
from operator import attrgetter

from retoma.v1.storage_pb2 import Hints
from retoma_server.core import lanes
from retoma_server.core.lanes import LaneKind
from retoma_server.core.placement import Claim
from retoma_server.core.run import Changes, Run
from retoma_server.engine.jobs import Job
from retoma_server.engine.runtime import Runtime
from retoma_server.engine.service import Service

# It looks this often in case a hint was lost.
_LOOK_HEARTBEATS = 10
_MOST_LANES = 200
_MOST_CLAIMS = 256
_SHORTEST_PAUSE = 0.02
_LONGEST_PAUSE = 0.2


class Suspects(Service):
    """Looks at the suspects' lanes when asked to, and then often until they are empty."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._store = runtime.store
        self._committer = runtime.committer
        self._dispatcher = runtime.dispatcher
        self._alarm: asyncio.TimerHandle | None = None
        self._pause = _SHORTEST_PAUSE

    def start(self) -> None:
        self.look_soon = self._runtime.tasks.when(self._look)
        self._runtime.tasks.every(_LOOK_HEARTBEATS * self._runtime.config.heartbeat, self._remind)

    def on_commit(self, run: Run, changes: Changes) -> None:
        if changes.lanes and LaneKind.SUSPECT in map(lanes.kind_of, changes.lanes):
            self.look_soon()
            self._runtime.hints.send(Hints(lanes=[LaneKind.SUSPECT]))

    def on_hint(self, hints: Hints) -> None:
        if LaneKind.SUSPECT in hints.lanes:
            self.look_soon()

    async def _remind(self) -> None:
        self.look_soon()

    async def _look(self) -> None:
        if not self._dispatcher.sessions:
            return
        backlogs = await self._store.stats.backlogs(lanes.of_suspects(""), _MOST_LANES, 1)
        self._pause, waiting = min(_LONGEST_PAUSE, 2 * self._pause), False
        for backlog in sorted(backlogs, key=attrgetter("oldest")):
            if self._dispatcher.serving(lanes.home_of(backlog.lane)):
                waiting |= not await self._empty(backlog.lane)
        if self._alarm is not None:
            self._alarm.cancel()
        if waiting:
            self._alarm = asyncio.get_running_loop().call_later(self._pause, self.look_soon)

    async def _empty(self, lane: str) -> bool:
        """Start the lane's suspects in order. Returns False at the first that must wait."""
        count = 1
        while rows := await self._store.runs.queued([(lane, 0.0, count)], 0):
            claims = [self._committer.apply(Job(row.run, Claim(row.step))) for row in rows]
            results = await asyncio.gather(*claims, return_exceptions=True)
            if True in results:
                self._pause = _SHORTEST_PAUSE
            if any(result is not True for result in results):
                return False
            count = min(_MOST_CLAIMS, 2 * count)
        return True

"""Handing suspects to workers, as the workers have room to try them apart.

Suspects wait in lanes of their own, so that one which cannot start yet holds up no other work.
"""

import asyncio
from operator import attrgetter

from retoma_server.core import lanes
from retoma_server.core.placement import Claim
from retoma_server.engine.committer import Committer
from retoma_server.engine.dispatch import Dispatcher
from retoma_server.engine.jobs import Job
from retoma_server.engine.tasks import Tasks
from retoma_server.store.base import Store

_MOST_LANES = 200
_MOST_CLAIMS = 256
_SHORTEST_PAUSE = 0.02
_LONGEST_PAUSE = 0.2


class Probation:
    """Looks at the suspects' lanes when asked to, and then often until they are empty."""

    def __init__(self, store: Store, committer: Committer, dispatcher: Dispatcher) -> None:
        self._store = store
        self._committer = committer
        self._dispatcher = dispatcher
        self._alarm: asyncio.TimerHandle | None = None
        self._pause = _SHORTEST_PAUSE

    def start(self, tasks: Tasks) -> None:
        self.look_soon = tasks.when(self._look)

    async def _look(self) -> None:
        if not self._dispatcher.sessions:
            return
        backlogs = await self._store.overview.backlogs(lanes.of_suspects(""), _MOST_LANES, 1)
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

"""Lets attempts through their limits, as permits and workers have room."""

import asyncio
from functools import partial
from math import inf

from retoma.v1.storage_pb2 import Hints
from retoma_server.core import lanes, permits
from retoma_server.core.lanes import LaneKind
from retoma_server.core.placement import Admit
from retoma_server.core.run import Changes, Run
from retoma_server.engine.jobs import Job
from retoma_server.engine.runtime import Runtime
from retoma_server.engine.service import Occasion, Service

_LANES = 200
_EACH = 25
# Lanes are read in the order of their names, but may share a limit or workers. So this many
# waiters are gathered before the oldest are served.
_COMPARED = 50_000
# How soon to look again when the permits may be there but the workers are full.
_CROWDED_PAUSE = 0.05
_SWEEP_EVERY = 60
_MOST_WATCHED = 100_000


class PermitGranter(Service):
    """Finds the attempts that wait for permits, and admits those that their limits allow."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._store = runtime.store.permits
        self._clock = runtime.clock
        self._committer = runtime.committer
        self._dispatcher = runtime.dispatcher
        self._hints = runtime.hints
        # The steps admitted here, by run. A change to one may have freed a slot.
        self._admitted: dict[bytes, set[int]] = {}
        self._alarm: asyncio.TimerHandle | None = None
        # When a rate that holds somebody up next has room.
        self._next_due = inf

    def start(self) -> None:
        self.look_soon = self._runtime.tasks.when(self._look)
        self._runtime.tasks.every(_SWEEP_EVERY * self._runtime.config.heartbeat, self._sweep)

    def on_commit(self, run: Run, changes: Changes) -> None:
        self._watch_slots(run, changes)
        if changes.lanes and LaneKind.PERMIT in map(lanes.kind_of, changes.lanes):
            self._announce()

    def on_hint(self, hints: Hints) -> None:
        if LaneKind.PERMIT in hints.lanes and self._dispatcher.sessions:
            self.look_soon()

    def rescan(self, occasion: Occasion) -> None:
        if occasion in (Occasion.HEARTBEAT, Occasion.TIME_SKIPPED) and self._dispatcher.sessions:
            self.look_soon()

    async def next_due(self) -> float:
        return self._next_due

    def _announce(self) -> None:
        self.look_soon()
        self._hints.send(Hints(lanes=[LaneKind.PERMIT]))

    def _watch_slots(self, run: Run, changes: Changes) -> None:
        """Look for waiters when a commit frees a slot.

        The heartbeat finds those freed elsewhere.
        """
        if not self._admitted or (steps := self._admitted.get(run.key)) is None:
            return
        ended = {step for step in steps if not (item := run.items.get(step)) or not item.worker}
        if ended & (changes.dropped | changes.items.keys()):
            steps -= ended
            if not steps:
                del self._admitted[run.key]
            self._announce()

    async def _sweep(self) -> None:
        await self._store.sweep()
        if len(self._admitted) > _MOST_WATCHED:
            self._admitted.clear()

    async def _look(self) -> None:
        after, due = "", inf
        waiters: list[permits.Waiter] = []
        while page := await self._store.waiting(after, _LANES, _EACH):
            if len(waiters) >= _COMPARED:
                due, waiters = min(due, await self._admit(waiters)), []
            waiters += page
            names = {waiter.item.gate for waiter in page}
            if len(names) < _LANES:
                break
            after = max(names)
        if waiters:
            due = min(due, await self._admit(waiters))
        self._next_due = due
        if self._alarm is not None:
            self._alarm.cancel()
        if due < inf:
            delay = max(0.001, due - self._clock.now())
            self._alarm = asyncio.get_running_loop().call_later(delay, self.look_soon)

    async def _admit(self, waiters: list[permits.Waiter]) -> float:
        # No permit is taken while no worker can start the attempt, or a rate would be saved up.
        homes = {waiter.item.home for waiter in waiters}
        room = {home: self._dispatcher.room_in(home) for home in homes}
        crowded = any(not room[home] and self._dispatcher.serving(home) for home in homes)
        due = self._clock.now() + _CROWDED_PAUSE if crowded else inf
        if not (waiters := [waiter for waiter in waiters if room[waiter.item.home]]):
            return due
        keys = {key for waiter in waiters for key in permits.keys_of(waiter.item)}
        choose = partial(permits.choose, waiters, room)
        grants = await self._store.grant(keys, waiters, choose)
        jobs = [Job(run, Admit(item.step, item.claim)) for run, item in grants.admitted]
        for run, item in grants.admitted:
            self._admitted.setdefault(run, set()).add(item.step)
        results = await asyncio.gather(*map(self._committer.apply, jobs), return_exceptions=True)
        if any(result is True for result in results):
            self.look_soon()
        return min(due, grants.next_due)

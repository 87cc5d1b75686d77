"""Fills the timer wheel from commits and from the store, and fires what comes due."""

import asyncio
from math import inf

from retoma_server.core.decide import Tick
from retoma_server.core.run import Changes, Run
from retoma_server.engine.jobs import Job
from retoma_server.engine.runtime import Runtime
from retoma_server.engine.service import Service
from retoma_server.engine.services.wheel import TimerWheel

_HORIZON = 3.0
_SCAN_LIMIT = 5000
# Another server's timer is taken over once it is this late.
_TAKEOVER = 0.5
# Scans resume near where the last one began, so that index entries which an old transaction keeps
# from being vacuumed are not walked each time. Every so many, one starts from the beginning.
_OVERLAP = 5.0
_FULL_SCAN_EVERY = 30
_TICK = Tick()


class Timers(Service):
    """Keeps the timers of the next few seconds in a wheel, and fires them."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._store = runtime.store.runs
        self._clock = runtime.clock
        self._committer = runtime.committer
        self._membership = runtime.membership
        self._late = runtime.metrics.timer_lateness.observe
        self.wheel = TimerWheel(runtime.clock, self._fire, self._late)
        self._after = self._fired_at = 0.0
        self._scans = 0

    def start(self) -> None:
        self._runtime.tasks.every(self._runtime.config.heartbeat, self.scan)

    def on_commit(self, run: Run, changes: Changes) -> None:
        horizon = self._clock.now() + _HORIZON
        for step, item in changes.items.items():
            if 0 < (due := item.due) < horizon:
                self.wheel.add(run.key, step, due)
            else:
                self.wheel.remove(run.key, step)
        for step in changes.dropped:
            self.wheel.remove(run.key, step)

    async def scan(self) -> None:
        """Fire what is overdue, and put in the wheel what will soon be due."""
        self._scans += 1
        after = self._after if self._scans % _FULL_SCAN_EVERY else 0.0
        while True:
            now = self._clock.now()
            rows = await self._store.due(after, now + _HORIZON, _SCAN_LIMIT)
            self._after = min(rows[0][0], now) - _OVERLAP if rows else now - _OVERLAP
            overdue = {key for due, key, _ in rows if due < now - _TAKEOVER}
            for due, key, step in rows:
                if key not in overdue:
                    # What the wheel has just fired is still stored until its commit.
                    mine = due > self._fired_at and self._membership.is_mine(key)
                    self.wheel.offer(key, step, due if mine else due + _TAKEOVER)
            self.wheel.wind()
            if overdue:
                self._late(now - rows[0][0])
            ticks = [self._committer.apply(Job(key, _TICK)) for key in overdue]
            failed = any(await asyncio.gather(*ticks, return_exceptions=True))
            if len(rows) < _SCAN_LIMIT or not overdue or failed:
                return

    async def next_due(self) -> float:
        rows = await self._store.due(0.0, inf, 1)
        return rows[0][0] if rows else inf

    def _fire(self, runs: set[bytes]) -> None:
        self._fired_at = self._clock.now()
        for key in runs:
            self._committer.submit(Job(key, _TICK, may_speculate=True))

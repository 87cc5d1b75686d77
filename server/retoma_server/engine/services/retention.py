"""Deletes what has outlived the retention period, a small batch at a time."""

from math import inf

from retoma_server.engine.runtime import KEYS_LAST_AT_LEAST, Runtime
from retoma_server.engine.service import Service

_RUNS = 250
_ROWS = 2000
_LONGEST_PAUSE = 10.0
_SHORTEST_PAUSE = 0.05


class Retention(Service):
    """Sweeps away the runs, histories and keys that are older than `period` seconds."""

    def __init__(self, runtime: Runtime, period: float, decisions_period: float = inf) -> None:
        self._runtime = runtime
        self._period = runtime.retention = period
        self._decisions_period = decisions_period
        # The sweep of usage has come this far. It passes over that of runs which are still kept.
        self._usage_from = 0.0

    def start(self) -> None:
        pause = min(_LONGEST_PAUSE, max(_SHORTEST_PAUSE, self._period / 4))
        self._runtime.tasks.every(pause, lambda: sweep(self._runtime, self._period))
        self._runtime.tasks.every(pause, self._sweep_usage)
        if self._decisions_period < inf:
            pause = min(_LONGEST_PAUSE, max(_SHORTEST_PAUSE, self._decisions_period / 4))
            self._runtime.tasks.every(pause, self._sweep_decisions)

    async def _sweep_decisions(self) -> None:
        before = self._runtime.clock.now() - self._decisions_period
        while await self._runtime.store.approvals.forget(before, _ROWS) == _ROWS:
            pass

    async def _sweep_usage(self) -> None:
        runtime, deleted = self._runtime, 1
        before = max(0.0, runtime.clock.now() - self._period)
        await runtime.store.usage.forget_budgets(before)
        while deleted:
            deleted, until = await runtime.store.usage.forget(self._usage_from, before, _ROWS)
            self._usage_from = until or 0.0
            if until is None:
                return


async def sweep(runtime: Runtime, period: float) -> None:
    """Delete all that is older than `period`, batch by batch until nothing is left."""
    store, more = runtime.store.retention, True
    while more:
        now = runtime.clock.now()
        # Also with an infinite period, runs deleted on request may have left records.
        before = max(0.0, now - period)
        more = await store.expire_runs(before, _RUNS) == _RUNS
        more |= await store.trim_history(before, _ROWS) == _ROWS
        # Events go first, or a run that lost its dedupe key for one would see it again.
        before = min(before, now - KEYS_LAST_AT_LEAST)
        if await runtime.store.events.forget(before, _ROWS) == _ROWS:
            more = True
        else:
            more |= await store.expire_dedupe_keys(before, _ROWS) == _ROWS
    await runtime.store.bulks.forget(before)

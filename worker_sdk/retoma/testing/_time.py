"""Skips the time in which nothing would happen."""

import asyncio
from collections.abc import Callable
from math import inf
from time import monotonic

from retoma._shared.errors import RetomaError
from retoma.testing._calls import WatchedApi
from retoma.v1.history_pb2 import STATUS_BLOCKED
from retoma.v1.run_service_pb2 import RunRequest
from retoma.v1.storage_pb2 import ITEM_KIND_ATTACHMENT, Item
from retoma_server.api.caller import Caller
from retoma_server.core import lanes
from retoma_server.store.memory import MemoryStore

# A reply, and the call that its reader makes next, pass through fewer loop iterations than this.
_QUIET_ITERATIONS = 30
# After this many iterations, what goes on is an activity, which is waited for without spinning.
_SPINS = 300
_MOST_SKIPS = 10_000
# A scheduled run may be what ends a wait, but a schedule comes due for ever.
_MOST_FIRINGS = 100
_MOST_NAMED = 3


class TimeSkipper:
    """Moves the clock to the next due time once all is idle, and fails waits that cannot end."""

    def __init__(
        self, store: MemoryStore, api: WatchedApi, worker_idle: Callable[[], bool], patience: float
    ) -> None:
        self._store = store
        self._api = api
        self._engine = api.engine
        self._worker_idle = worker_idle
        self._patience = patience
        # While the test itself settles or advances, nobody's wait moves the clock.
        self._manual_calls = 0

    async def settle(self) -> None:
        self._manual_calls += 1
        try:
            await self._next_due()
        finally:
            self._manual_calls -= 1
            self._api.moves += 1

    async def advance(self, seconds: float) -> None:
        # Only skipped time counts, or the real time that code takes would cost the last timer.
        self._manual_calls += 1
        try:
            while True:
                pause = await self._next_due() - self._store.clock.now()
                if reason := await self._stuck(may_park=True):
                    raise RetomaError(reason)
                if seconds <= 0:
                    return
                seconds -= await self._skip(min(pause, seconds))
        finally:
            self._manual_calls -= 1
            self._api.moves += 1

    async def serve_waits(self) -> None:
        """Skip from one due time to the next for as long as somebody waits."""
        api = self._api
        while True:
            while not api.waits:
                api.waited_for.clear()
                await api.waited_for.wait()
            due = await self._next_due()
            if self._manual_calls or not api.waits:
                await asyncio.sleep(0.001 if api.waits else 0)
            elif reason := await self._stuck():
                self._fail_waits(reason)
            elif due < inf and await self._only_schedules_are_due():
                await self._fire_for_waits(due)
            elif due < inf:
                await self._skip_for_waits(due)
            elif not await self._call_arrives():
                self._fail_waits(await self._report("Nothing is due, so this would wait for ever."))

    async def _only_schedules_are_due(self) -> bool:
        others = [part for part in self._engine.services if part is not self._engine.schedules]
        return min([await part.next_due() for part in others]) == inf

    async def _fire_for_waits(self, due: float) -> None:
        if any(wait.firings < _MOST_FIRINGS for wait in self._api.waits):
            for wait in self._api.waits:
                wait.firings += 1
            await self._skip_for_waits(due)
        elif not await self._call_arrives():
            problem = (
                f"Only schedules are due, and {_MOST_FIRINGS} firings have not ended the wait. "
                "`env.advance` goes further."
            )
            self._fail_waits(await self._report(problem))

    async def _skip_for_waits(self, due: float) -> None:
        await self._skip(due - self._store.clock.now())
        for wait in list(self._api.waits):
            wait.skips += 1
            if wait.skips == _MOST_SKIPS:
                problem = f"Time was skipped {_MOST_SKIPS:,} times, and the wait has not ended."
                wait.fail(await self._report(problem))

    async def _skip(self, seconds: float) -> float:
        seconds = max(0.0, seconds)
        self._store.skip(seconds)
        await self._engine.catch_up()
        return seconds

    def _fail_waits(self, reason: str) -> None:
        for wait in self._api.waits:
            wait.fail(reason)

    async def _call_arrives(self) -> bool:
        """Give the test's other tasks and threads their time to make a call."""
        moves, end = self._api.moves, monotonic() + self._patience
        while monotonic() < end:
            await asyncio.sleep(0.005)
            if self._api.moves != moves:
                return True
        return False

    # Idleness

    async def _next_due(self) -> float:
        """Wait until nothing happens unless time passes, and say until when."""
        quiet = spins = 0
        while True:
            moves = self._api.moves
            spins += 1
            await asyncio.sleep(0 if quiet or spins < _SPINS else 0.001)
            idle = self._engine.idle and self._worker_idle() and not self._api.busy
            quiet = quiet + 1 if idle and moves == self._api.moves else 0
            if quiet < _QUIET_ITERATIONS:
                continue
            due = await self._engine.next_due()
            if due > self._store.clock.now() and not self._is_work_out():
                return due
            quiet, spins = 0, _SPINS

    def _is_work_out(self) -> bool:
        return any(
            item.worker and Item.FromString(item.body).kind != ITEM_KIND_ATTACHMENT
            for _, _, item in self._store.runs.items()
        )

    # Explaining

    async def _stuck(self, *, may_park: bool = False) -> str:
        """Return why some run cannot go on however much time passes, if there is one.

        With `may_park`, one that waits for a retry does not count, since its code asked for that.
        """
        runs, items = self._store.runs.tables.runs, self._store.runs.items
        parked = {key for key, _, it in items() if may_park and Item.FromString(it.body).parked}
        keys = {
            key: None
            for key, _, item in items()
            if (runs[key].status == STATUS_BLOCKED and key not in parked)
            or self._is_unserved(item.lane, item.body)
        }
        return await self._report("A run cannot go on.", list(keys)) if keys else ""

    def _is_unserved(self, lane: str | None, body: bytes) -> bool:
        if not lane:
            return False
        # Work that waits for a limit is in that limit's lane, and has its own as its home.
        home = Item.FromString(body).home or lanes.home_of(lane)
        return lanes.kind_of(home) in lanes.WORK and not self._engine.dispatcher.serving(home)

    async def _report(self, problem: str, keys: list[bytes] | None = None) -> str:
        runs = self._store.runs.tables.runs
        lines = [problem]
        for key in (keys or [key for key in runs if runs[key].closed_at is None])[:_MOST_NAMED]:
            run = await self._api.call("Describe", Caller(), RunRequest(id=runs[key].id))
            lines.append(f"Run {runs[key].id!r}: {run.explanation}")
        return "\n".join(lines)

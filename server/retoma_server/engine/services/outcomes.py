"""Tells waiting callers how their runs ended."""

import asyncio
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress

from retoma._shared.errors import RetomaError, RunNotFound, Unavailable
from retoma._shared.protocol import is_closed
from retoma.v1.history_pb2 import STATUS_COMPLETED, STATUS_TIMED_OUT, Record
from retoma.v1.run_service_pb2 import RunOutcome
from retoma.v1.storage_pb2 import Hints, RunState
from retoma_server.core.run import Changes, Run
from retoma_server.engine.loader import UNREADABLE
from retoma_server.engine.runtime import CUT_OFF, Runtime
from retoma_server.engine.service import Occasion, Service
from retoma_server.engine.tasks import log

Waiter = asyncio.Future[RunOutcome]

# So many small results are read in one statement, and so many of any size at once.
_SMALL_READS = 256
_READS = 4


def outcome_of(state: RunState, last: Record | None) -> RunOutcome:
    """Build the outcome of a run that has ended or passed its deadline.

    `last` is the run's last record, or None if it has not ended yet.
    """
    if last is None:
        return RunOutcome(id=state.id, status=STATUS_TIMED_OUT, failure=state.cancel)
    closed = last.events[-1]
    if state.status == STATUS_COMPLETED:
        return RunOutcome(id=state.id, status=state.status, result=closed.payload)
    return RunOutcome(id=state.id, status=state.status, failure=closed.failure)


class Outcomes(Service):
    """Keeps the callers who wait for each run, and tells them how it ended."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._store = runtime.store.runs
        self._waiters: dict[bytes, list[Waiter]] = {}
        # The runs to ask the database about, and those that another server has said are settled.
        self._unchecked: set[bytes] = set()
        self._hinted: set[bytes] = set()

    def start(self) -> None:
        self._check_soon = self._runtime.tasks.when(self._check)

    def __len__(self) -> int:
        return len(self._waiters)

    @contextmanager
    def watch(self, key: bytes) -> Iterator[Waiter]:
        """Yield a future for the run's outcome.

        It hears only of new commits, so also call `check`.
        """
        waiter: Waiter = asyncio.get_running_loop().create_future()
        waiters = self._waiters.setdefault(key, [])
        waiters.append(waiter)
        try:
            yield waiter
        finally:
            waiters.remove(waiter)
            if not waiters:
                del self._waiters[key]

    def on_hint(self, hints: Hints) -> None:
        if awaited := [key for key in hints.settled if key in self._waiters]:
            self._hinted.update(awaited)
            self._check_soon()

    def rescan(self, occasion: Occasion) -> None:
        if self._runtime.cut_off and occasion is Occasion.HEARTBEAT:
            self.fail_all(CUT_OFF)
        elif occasion is not Occasion.MEMBERSHIP:
            self.check()

    def on_commit(self, run: Run, changes: Changes) -> None:
        if not run.settled or (run.closed and not changes.records):
            return
        if self._runtime.membership.peers:
            # A run seldom has a second caller, or a child any.
            is_awaited_here = run.key in self._waiters or bool(run.state.depth)
            self._runtime.hints.send(Hints(settled=[run.key]), urgent=not is_awaited_here)
        if run.key in self._waiters:
            self._tell(run.key, outcome_of(run.state, changes.records[-1] if run.closed else None))

    def fail_all(self, reason: str) -> None:
        """Send every waiting caller to another server."""
        for key in self._waiters:
            self._fail(key, Unavailable(reason))

    def check(self, keys: Collection[bytes] | None = None) -> None:
        """Ask the database about these runs, or about all that are waited for."""
        self._unchecked |= self._waiters.keys() if keys is None else self._waiters.keys() & keys
        if self._unchecked:
            self._check_soon()

    async def read(self, key: bytes, state: RunState) -> RunOutcome:
        if not is_closed(state.status):
            return outcome_of(state, None)
        if not (last := await self._store.history(key, state.records - 1, state.records)):
            raise RunNotFound(f"run {state.id!r} has been deleted")
        return outcome_of(state, Record.FromString(last[0]))

    async def _check(self) -> None:
        keys, self._unchecked = self._unchecked & self._waiters.keys(), set()
        settled, self._hinted = self._hinted, set()
        try:
            if keys:
                settled |= keys - await self._store.unsettled(keys)
            with suppress(Exception):  # the rest are read one by one, which finds any at fault
                await self._fetch_small(settled)
            left = iter(settled)
            await asyncio.gather(
                *(self._fetch_each(left) for _ in range(min(len(settled), _READS)))
            )
        except BaseException:
            self._unchecked |= keys | settled
            raise

    async def _fetch_small(self, keys: set[bytes]) -> None:
        """Tell the outcomes that are small, and take their runs out of `keys`."""
        asked = list(keys)
        for at in range(0, len(asked), _SMALL_READS):
            for key, header, last in await self._store.short_endings(asked[at : at + _SMALL_READS]):
                self._tell(key, outcome_of(RunState.FromString(header), Record.FromString(last)))
                self._runtime.cache.drop(key)
                keys.discard(key)

    async def _fetch_each(self, keys: Iterator[bytes]) -> None:
        for key in keys:
            await self._fetch(key)

    async def _fetch(self, key: bytes) -> None:
        if key not in self._waiters:
            return
        try:
            if (listed := await self._store.get(key)) is None:
                raise RunNotFound("the run has been deleted")
            if Run(key, listed.state).settled:
                self._tell(key, await self.read(key, listed.state))
        except Unavailable:
            raise
        except RunNotFound as error:
            self._fail(key, error)
        except Exception:
            log.exception("an outcome could not be read", execution=key.hex())
            self._fail(key, RetomaError(UNREADABLE))

    def _fail(self, key: bytes, error: RetomaError) -> None:
        for waiter in self._waiters.get(key, ()):
            if not waiter.done():
                waiter.set_exception(error)

    def _tell(self, key: bytes, outcome: RunOutcome) -> None:
        for waiter in self._waiters.get(key, ()):
            if not waiter.done():
                waiter.set_result(outcome)

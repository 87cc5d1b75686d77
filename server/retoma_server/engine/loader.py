"""Reads the runs that jobs need and the cache lacks, many to a statement."""

from collections.abc import Callable, Container
from contextlib import suppress
from itertools import islice

from google.protobuf.message import DecodeError

from retoma._shared.clock import Clock
from retoma._shared.errors import RunNotFound, Unavailable
from retoma.v1.storage_pb2 import RunState
from retoma_server.core.run import TURN, Run, Wanted
from retoma_server.engine.jobs import Job, Unstorable, fail
from retoma_server.engine.listener import CommitListener
from retoma_server.engine.tasks import Tasks, log
from retoma_server.store.base import Loaded, ShortHistory, Store
from retoma_server.store.errors import may_spare_others

_LOAD_RUNS = 250
# A loaded run has all of its items that are due within this many seconds.
_LOAD_AHEAD = 5.0
UNREADABLE = "the server could not read this run: see its log"


class Loader:
    """Holds jobs back while their runs are read, and then returns them to the commit loop."""

    def __init__(
        self,
        store: Store,
        clock: Clock,
        effects: CommitListener,
        committing: Container[bytes],
        resume: Callable[[list[Job]], None],
    ) -> None:
        self._store = store
        self._clock = clock
        self._effects = effects
        self._committing = committing
        self._resume = resume
        # Jobs of runs that must be loaded first, in their order of arrival.
        self.waiting: dict[bytes, list[Job]] = {}
        self.loaded: dict[bytes, Run] = {}
        self._to_load: dict[bytes, None] = {}

    def start(self, tasks: Tasks) -> None:
        self._load_soon = tasks.when(self._load_all)

    def load(self, key: bytes, jobs: list[Job]) -> None:
        self.waiting[key] = jobs + self.waiting.get(key, [])
        self._to_load[key] = None
        self._load_soon()

    def go_on(self) -> None:
        """Resume the loads that had to wait for a commit to end."""
        if self._to_load:
            self._load_soon()

    async def _load_all(self) -> None:
        # A run in the batch that is being committed is loaded afterwards, or it would be stale.
        while keys := list(
            islice((k for k in self._to_load if k not in self._committing), _LOAD_RUNS)
        ):
            wanted = {key: Wanted() for key in keys}
            for key, rows in wanted.items():
                del self._to_load[key]
                for job in self.waiting[key]:
                    rows.add(job.operation.wants())
                    if job.wanted is not None:
                        rows.add(job.wanted)
            await self._load(wanted)

    async def _load(self, wanted: dict[bytes, Wanted]) -> None:
        due_before = self._clock.now() + _LOAD_AHEAD
        try:
            loaded = await self._store.runs.load(wanted, due_before)
            await self._complete(loaded)
        except Exception as error:
            await self._failed(wanted, error)
            return
        for key, rows in wanted.items():
            jobs = self.waiting.pop(key)
            if key not in loaded:
                fail(jobs, RunNotFound("the run has been deleted"))
                continue
            try:
                self.loaded[key] = loaded[key].as_run(key, rows, due_before)
                if loaded[key].outbox:
                    self._effects.found(key, loaded[key].messages())
            except Exception:
                log.exception("a stored run could not be read", execution=key.hex())
                self.loaded.pop(key, None)
                fail(jobs, Unstorable(UNREADABLE))
            else:
                self._resume(jobs)

    async def _complete(self, loaded: dict[bytes, Loaded]) -> None:
        """Add the lineage of each child that 0.1.0 started, and the start of each run not begun.

        Given its start with the first turn, a worker need not ask for the run's history.
        """
        firsts = []
        for key, rows in loaded.items():
            with suppress(DecodeError):  # which is reported when the run is built
                state = RunState.FromString(rows.header)
                if state.parent and not state.lineage:
                    state.lineage = await self._store.usage.lineage(key)
                    rows.header = state.SerializeToString()
                if not state.turns and TURN in rows.items:
                    first = state.first_record
                    firsts.append(ShortHistory(key, state.namespace, first, first + 1))
        with suppress(Exception):  # a start only saves time, so none is worth a failed load
            found = await self._store.runs.short_histories(firsts) if firsts else []
            for wanted, records in zip(firsts, found, strict=True):
                loaded[wanted.run].first_record = records[0] if records else b""

    async def _failed(self, wanted: dict[bytes, Wanted], error: Exception) -> None:
        """Retry a failed load in halves, so that one unreadable run fails no others."""
        if len(wanted) > 1 and may_spare_others(error):
            rows = list(wanted.items())
            await self._load(dict(rows[: len(rows) // 2]))
            await self._load(dict(rows[len(rows) // 2 :]))
            return
        if not isinstance(error, Unavailable):
            log.error("a run could not be loaded", execution=min(wanted).hex(), exc_info=error)
            error = Unstorable(UNREADABLE)
        for key in wanted:
            fail(self.waiting.pop(key), error)

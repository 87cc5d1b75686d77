"""One server's engine: its parts, and looking after what other servers have left."""

import asyncio
import os
import random
import socket
from collections.abc import Awaitable, Callable
from contextlib import suppress
from secrets import token_hex
from time import monotonic
from typing import Protocol, TypeVar, cast

from retoma._shared.clock import Clock
from retoma._shared.errors import Overloaded, RetomaError, RunNotFound, Unavailable
from retoma.v1.storage_pb2 import Hints
from retoma_server.core import lanes
from retoma_server.core.attachments import Attach, Detach
from retoma_server.core.decision import Command
from retoma_server.core.placement import Redeliver
from retoma_server.core.run import Changes, Run
from retoma_server.engine.cache import RunCache
from retoma_server.engine.catalog import Catalog
from retoma_server.engine.committer import Committer
from retoma_server.engine.config import Config
from retoma_server.engine.database_errors import DatabaseErrors
from retoma_server.engine.dispatch import Dispatcher
from retoma_server.engine.effects import Effects
from retoma_server.engine.hints import HintSender
from retoma_server.engine.jobs import Job
from retoma_server.engine.membership import Directory
from retoma_server.engine.metrics import Metrics
from retoma_server.engine.services.events import Events
from retoma_server.engine.services.gauges import survey
from retoma_server.engine.services.outbox import Courier
from retoma_server.engine.services.outcomes import Outcomes
from retoma_server.engine.services.permits import Gatekeeper
from retoma_server.engine.services.schedules import Scheduler
from retoma_server.engine.services.streams import Followers
from retoma_server.engine.services.suspects import Probation
from retoma_server.engine.services.takeover import Takeover
from retoma_server.engine.services.timers import Timers
from retoma_server.engine.tasks import Tasks, log
from retoma_server.store import keys
from retoma_server.store.base import Found, Store

T = TypeVar("T")

# How often to look for other servers' work when their hints cannot be heard.
_DEAF_POLL = 0.1
# How long a stopping server waits for what it has accepted to be committed.
_DRAIN_LIMIT = 10.0
_STOPPING = "the server is shutting down: call another, or try again shortly"
_CUT_OFF = "the server has lost its database: call another, or try again shortly"
_SURVEY_PULSES = 10


class Timed(Protocol):
    """A part that acts when a time comes. Those in `Engine.timed` work when time is skipped."""

    async def next_due(self) -> float:
        """The earliest time at which it has something to do, or infinity."""

    async def catch_up(self) -> None:
        """The clock has jumped."""


class Engine:
    def __init__(
        self, store: Store, config: Config | None = None, clock: Clock | None = None
    ) -> None:
        self.store = store
        self.config = config = config or Config()
        self.id = f"{socket.gethostname()}-{os.getpid()}-{token_hex(4)}"
        self.clock = clock or Clock()
        self.tasks = Tasks()
        self.metrics = Metrics()
        self.cache = RunCache(config.cache_size)
        self.catalog = Catalog(store.members)
        self.directory = Directory(store.members, self.clock, config, self.id)
        self.dispatcher = Dispatcher(store.runs, self.clock, self.directory)
        self.committer = Committer(store.runs, self.clock, self.cache, self, Effects(self))
        self.timers = Timers(store.runs, self.clock, self.committer, self.directory, self.metrics)
        self.events = Events(store.events, self.committer)
        self.courier = Courier(store.runs, self.committer, self.tasks, self.events)
        self.outcomes = Outcomes(store.runs)
        self.hints = HintSender(store, self.directory)
        self.gates = Gatekeeper(
            store.permits, self.clock, self.committer, self.dispatcher, self.hints
        )
        self.followers = Followers(store.streams, self.hints)
        self.schedules = Scheduler(store, self.clock, self.committer, self.catalog, self.hints)
        self.probation = Probation(store, self.committer, self.dispatcher)
        self.takeover = Takeover(
            store,
            self.clock,
            config.lease,
            self.directory,
            self.dispatcher,
            self.committer,
            self.metrics,
        )
        self.database_errors = DatabaseErrors(self.metrics)
        self.timed: list[Timed] = [self.timers, self.gates, self.schedules]
        # Called after each commit that changes a run, and for each hint from another server.
        self.on_change: list[Callable[[Run, Changes], None]] = []
        self.on_hints: list[Callable[[Hints], None]] = []
        # Called often while other servers are at work and their hints cannot be heard.
        self.on_deaf: list[Callable[[], None]] = []
        # The callers who wait here for runs that care, by call number.
        self.attached: dict[int, tuple[bytes, Attach]] = {}
        # A stopping server's callers have not left: they are about to call another.
        self.stopping = False
        self.listening = False
        self._refreshing = asyncio.Lock()
        self._outage = False
        # What the core asks of the world.
        self.limits, self.lease = config.limits, config.lease
        self.lost_server_grace = config.lost_server_grace
        self.place, self.random = self.dispatcher.place, random.random
        self.has_untried = self.directory.has_untried

    async def start(self) -> None:
        tasks, pulse = self.tasks, self.config.pulse
        self._add_gauges()
        self.committer.start(tasks)
        self.dispatcher.start(tasks, self.committer)
        self.courier.start()
        self.outcomes.start(tasks)
        self.followers.start(tasks)
        self.hints.start(tasks)
        self.gates.start(tasks)
        self.probation.start(tasks)
        self._refresh_soon = tasks.when(self.refresh)
        self._sweep_soon = tasks.when(self.takeover.sweep)
        await self.catalog.refresh()
        await self._pulse()
        self.hints.send(Hints(members=True))
        self.schedules.start(tasks, pulse)
        self.on_hints.append(self.schedules.hear)
        tasks.every(pulse, self._pulse)
        tasks.every(pulse, self.timers.scan)
        tasks.every(pulse, self._mend)
        tasks.every(pulse, self.gates.pulse)
        tasks.every(2 * pulse, lambda: self.events.recover(self.clock.now()))
        tasks.every(pulse, self._look_while_deaf)
        tasks.every(_SURVEY_PULSES * pulse, self._survey)
        tasks.every(_SURVEY_PULSES * pulse, self._detach_the_gone)

    async def drain(self) -> None:
        """Take no new work, commit what was accepted, and send those who wait elsewhere."""
        self.stopping = True
        for session in self.dispatcher.sessions.values():
            session.draining = True
            session.wake()
        end = monotonic() + _DRAIN_LIMIT
        while monotonic() < end:
            if not (self.committer.backlog or (self.courier.busy and not self._outage)):
                break
            await asyncio.sleep(0.005)
        self.outcomes.fail_all(_STOPPING)

    async def stop(self) -> None:
        self.stopping = True
        self.timers.wheel.stop()
        await self.tasks.close()
        with suppress(RetomaError, TimeoutError):
            async with asyncio.timeout(2):
                await self.store.members.leave(self.id, graceful=False)
                await self.store.notify(Hints(server=self.id, members=True).SerializeToString())

    # What the API calls

    def apply(
        self,
        key: bytes,
        command: Command[T],
        *,
        namespace: str = "",
        size: int = 0,
        patient: bool = False,
    ) -> "asyncio.Future[T]":
        """Resolves once the decision is committed. Cancelling the wait does not stop it."""
        job = Job(key, command, namespace=namespace, size=size, patient=patient)
        return cast("asyncio.Future[T]", self.committer.apply(job))

    def check_staying(self) -> None:
        if self.stopping:
            raise Unavailable(_STOPPING)

    @property
    def cut_off(self) -> bool:
        """This server has lost the database, and the others may not have."""
        return self._outage and bool(self.directory.peers)

    def check_connected(self) -> None:
        if self.cut_off:
            raise Unavailable(_CUT_OFF)

    def admit(self) -> None:
        """Refuse new work while too much waits. Work that finishes runs is never refused."""
        self.check_staying()
        if self.committer.backlog >= self.config.max_backlog:
            self.metrics.overloaded.inc()
            raise Overloaded(
                f"the server has {self.committer.backlog:,} commands waiting, and admits "
                f"{self.config.max_backlog:,}: try again shortly"
            )

    async def find(self, namespace: str, run_id: str) -> Found:
        found = await self.store.runs.find(namespace, run_id)
        if found is None:
            raise RunNotFound(f"no run has the id {run_id!r}: `retoma runs` lists those there are")
        return found

    async def by_id(self, namespace: str, run_id: str, act: Callable[[Found], Awaitable[T]]) -> T:
        """Like `act(await find(...))`, and saves a read if the run is cached.

        The cached run may have been deleted elsewhere, and its id used again. Then `act` is
        refused, having changed nothing, and is called once more.
        """
        if (cached := self.cache.find(namespace, run_id)) is None:
            return await act(await self.find(namespace, run_id))
        try:
            return await act(cached)
        except Unavailable:
            raise
        except RetomaError:
            if (found := await self.find(namespace, run_id)).key == cached.key:
                raise
        self.cache.drop(cached.key)
        return await act(found)

    async def refresh(self) -> None:
        """Learn who is there, and what they have registered."""
        directory = self.directory
        async with self._refreshing:
            await directory.pulse()
            if directory.revived:
                directory.revived = False
                for key, attach in self.attached.values():
                    self.committer.submit(Job(key, attach, self._attached_again))
            if directory.ended:
                self._sweep_soon()
            if directory.workers_changed:
                await self.catalog.refresh(directory.workers.values())
                directory.workers_changed = False

    def _attached_again(self, result: object) -> None:
        self.directory.revived |= isinstance(result, Unavailable)

    # Skipping time

    @property
    def idle(self) -> bool:
        """Nothing more happens here until a call arrives or `next_due` comes."""
        return self.tasks.idle and not self.committer.backlog

    async def next_due(self) -> float:
        return min([await part.next_due() for part in self.timed])

    async def catch_up(self) -> None:
        """Do now what the next pulse would, because the clock has jumped."""
        await self.refresh()
        for part in self.timed:
            await part.catch_up()
        self._look_around()

    # The world, for the core

    @property
    def serving_since(self) -> float:
        return self.directory.serving_since if self.directory.healthy else self.clock.now()

    def serves(self, worker: str, lane: str) -> bool:
        known = self.directory.workers.get(worker)
        return known is not None and lane in known.lanes

    def new_key(self) -> bytes:
        return keys.new_key(self.clock.now())

    # Looking after what others have left

    async def _pulse(self) -> None:
        try:
            await self.refresh()
        except Unavailable as error:
            if not self._outage:
                log.warning("lost the database", reason=str(error))
            self._outage = True
            if self.cut_off:
                self.outcomes.fail_all(_CUT_OFF)
            raise
        if self._outage:
            log.info("the database is back")
            self.dispatcher.rewind()
        self._outage = False
        self.listening = self.dispatcher.hinted = await self.store.listen(self._hear)

    async def _mend(self) -> None:
        """Find whatever a lost hint or an unknown commit has left undone."""
        await self.dispatcher.audit()
        await self.courier.recover(self.clock.now())
        self._look_around()

    async def _detach_the_gone(self) -> None:
        """A commit that was given up for lost may have stored a caller after it left."""
        held = await self.store.runs.held_by(self.id)
        gone = [row for row in held if row.claim not in self.attached]
        await asyncio.sleep(0)  # a hang-up of this moment goes first, and gets no time to return
        for row in gone if not self.stopping else ():
            self.committer.submit(Job(row.run, Detach(row.step, row.claim, lost=True)))

    async def _look_while_deaf(self) -> None:
        while self.directory.peers and not self.listening and not self._outage:
            self._look_around()
            for observer in self.on_deaf:
                observer()
            await asyncio.sleep(_DEAF_POLL)

    async def _survey(self) -> None:
        self.probation.look_soon()  # in case a hint was lost
        await survey(self.store, self.directory, self.metrics, self.clock.now())

    def _add_gauges(self) -> None:
        read, directory = self.metrics.read, self.directory
        read("retoma_database_up", "1 while Postgres answers", lambda: directory.healthy)
        read("retoma_backlog", "Commands that wait for a commit", lambda: self.committer.backlog)
        read("retoma_cached_runs", "Runs held in memory", lambda: len(self.cache))
        read("retoma_workers", "Live workers, on any server", lambda: len(directory.workers))

    def _look_around(self) -> None:
        self.dispatcher.probe()
        self.outcomes.check()
        self.followers.check()

    def _hear(self, body: bytes) -> None:
        hints = Hints.FromString(body)
        if hints.server == self.id:
            return
        if hints.members:
            self._refresh_soon()
        self.dispatcher.queued_in(hints.lanes, certain=False)
        if lanes.GATE in hints.lanes and self.dispatcher.sessions:
            self.gates.look_soon()
        if lanes.SUSPECT in hints.lanes:
            self.probation.look_soon()
        if hints.settled:
            self.outcomes.check(set(hints.settled))
        self.followers.hear(hints)
        for mail in hints.mail:
            if (session := self.dispatcher.sessions.get(mail.worker)) is None:
                continue
            if mail.HasField("stop"):
                session.release(mail.run, mail.stop.step)
                session.post(mail.stop)
            else:
                self.committer.submit(Job(mail.run, Redeliver(mail.worker, mail.step)))
        for observer in self.on_hints:
            observer(hints)

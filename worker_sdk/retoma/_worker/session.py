"""Runs a worker under one lease. When the lease ends, all is dropped and a new session begins."""

import asyncio
from collections.abc import Callable, Coroutine
from contextlib import suppress
from contextvars import Context
from dataclasses import dataclass
from time import monotonic
from typing import Any

import structlog

from retoma._client.connection import Backoff, Connection
from retoma._shared.clock import Clock
from retoma._shared.errors import RetomaError
from retoma._shared.protocol import WITH_BUDGETS, WITH_ONE_STREAM
from retoma._shared.yielding import after_the_work
from retoma._worker.apart import CALLS_APART, ApartSender
from retoma._worker.attempts import Attempts
from retoma._worker.calls import Calls
from retoma._worker.lease import LeaseKeeper
from retoma._worker.metering import Meters
from retoma._worker.metrics import WorkerMetrics
from retoma._worker.questions import Questions
from retoma._worker.registry import Registry
from retoma._worker.replaying import Replayer
from retoma._worker.reporter import POLL_TIMEOUT, Reporter, is_transient
from retoma._worker.runs import Runs
from retoma.v1.worker_service_pb2 import (
    Delivery,
    Held,
    Lease,
    LeaveRequest,
    PollRequest,
    Question,
    WorkerInfo,
)

_log = structlog.get_logger("retoma.worker")

# What reports and the `Leave` call get, once the grace for activities is over.
_LEAVE_TIMEOUT = 3.0


@dataclass(frozen=True)
class SessionSettings:
    """Holds the settings and shared objects that a worker passes to each of its sessions."""

    registry: Registry
    cache_size: int
    cache_bytes: int
    verify: bool
    # Holds the worker's resources.
    context: Context
    clock: Clock
    metrics: WorkerMetrics | None


class LeaseSession:
    """Polls for work under one lease, and hands each delivery to the part that handles it."""

    def __init__(
        self, connection: Connection, info: WorkerInfo, granted: Lease, settings: SessionSettings
    ) -> None:
        self.id, lease = info.id, granted.seconds
        # Resolves when the lease has ended, and fails if the worker cannot go on.
        self.over: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._transport = transport = connection.transport
        self._tasks: set[asyncio.Task[None]] = set()
        self._clock = clock = settings.clock
        self._replayer = Replayer(connection, settings.registry, settings.verify)
        self._has_one_stream = granted.protocol >= WITH_ONE_STREAM
        poll = self._next_poll if self._has_one_stream else None
        self.reporter = reporter = Reporter(transport, info.id, self._deliver, poll)
        self._apart = ApartSender(transport, info.id, reporter, self._deliver)
        self._keeper = LeaseKeeper(transport, info.id, lease, self._held, self._renewed, clock)
        self.runs = Runs(
            self._replayer,
            reporter,
            clock,
            self._spawn,
            settings.cache_size,
            settings.cache_bytes,
            info.build,
            settings.metrics,
            protocol=granted.protocol,
        )
        self._questions = Questions(settings.registry, self.runs, self._replayer, clock)
        keeps_usage = granted.protocol >= WITH_BUDGETS
        self._meters = Meters(transport if keeps_usage else None, info.id, self._spawn)
        self.attempts = Attempts(
            Calls(settings.registry, self.runs, clock),
            self.runs,
            reporter,
            clock,
            info.concurrency,
            settings.context,
            self._keeper.renew_soon,
            settings.metrics,
            self._meters,
        )
        if settings.metrics is not None:
            settings.metrics.watch(lambda: self.attempts.running, lambda: len(self.runs))
        self._lease = lease
        self.attempts.leased(monotonic() + lease)
        self._keeper.start()
        self._poll_anew()
        self._spawn(reporter.run())
        for _ in range(CALLS_APART):
            self._spawn(self._apart.run())

    @property
    def idle(self) -> bool:
        """Return whether no code runs, and the server has answered for all that did."""
        return self.runs.idle and self._has_told_all and not self.attempts.runners

    @property
    def _has_told_all(self) -> bool:
        return self.reporter.idle and self._apart.idle and not self._meters.sending

    async def drain(self, grace: float) -> None:
        """Take no more work, finish what fits in `grace`, hand back the rest and leave."""
        attempts = self.attempts
        attempts.hand_back(running=False)
        self._poll_anew()  # replaces the parked poll, and tells the server
        await self._until(lambda: not attempts.running, grace)
        attempts.hand_back(running=True)
        # `Leave` says that every started attempt is reported. Otherwise the lease must run out.
        if await self._until(
            lambda: self._has_told_all and not self.runs.holds_results, _LEAVE_TIMEOUT
        ):
            with suppress(RetomaError):
                await self._transport.call("Leave", LeaveRequest(worker=self.id), _LEAVE_TIMEOUT)

    async def close(self) -> None:
        self.over.cancel()
        self._keeper.stop()
        self._meters.is_closed = True
        self.attempts.close()
        self.runs.close()
        for task in self._tasks:
            task.cancel()
        if tasks := self._tasks | self.attempts.runners:
            await asyncio.wait(tasks, timeout=1)

    async def _until(self, done: Callable[[], bool], limit: float) -> bool:
        end = monotonic() + limit
        while not done() and monotonic() < end and not self.over.done():
            await asyncio.wait([self.over], timeout=0.005)
        return done()

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._finished)

    def _finished(self, task: "asyncio.Task[None]") -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()) and not self.over.done():
            self.over.set_exception(error)

    def _poll_anew(self) -> None:
        if self._has_one_stream:
            self.reporter.poll_again()
        else:
            self._spawn(self._poll())

    def _next_poll(self, is_first: bool) -> PollRequest:
        held = self.attempts.claims() if is_first else None
        draining = self.attempts.draining
        return PollRequest(worker=self.id, draining=draining, is_first=is_first, held=held)

    async def _poll(self) -> None:
        """Poll by calls of their own, which is all that a server of 0.1.0 knows."""
        backoff: Backoff | None = None
        request = PollRequest(worker=self.id, draining=self.attempts.draining)
        while not self.over.done() and request.draining == self.attempts.draining:
            asked_at = monotonic()
            try:
                delivery = await self._transport.call("Poll", request, POLL_TIMEOUT)
            except RetomaError as error:
                if not is_transient(error):
                    raise
                if backoff is None:
                    _log.warning("lost the server, and keeps trying", reason=str(error))
                backoff = backoff or Backoff()
                await backoff.wait()
            else:
                backoff = None
                self._deliver(delivery, asked_at)
                await after_the_work(len(delivery.activations) + len(delivery.tasks))

    def _held(self) -> list[Held]:
        return self.attempts.held() + [Held(run=key) for key in self.runs.answering()]

    def _renewed(self, delivery: Delivery, asked_at: float) -> None:
        if not delivery.expired:
            self.attempts.leased(asked_at + self._lease)
        self._deliver(delivery, asked_at)

    def _deliver(self, delivery: Delivery, asked_at: float) -> None:
        if self.over.done():
            return
        if delivery.expired:
            self.over.set_result(None)
            return
        if delivery.poll_as_first:
            self.reporter.poll_as_first()
        self._clock.observe(delivery.now, asked_at)
        # Slices, because protobuf ends a walk over its own list by raising an exception.
        for stop in delivery.stops[:]:
            self.attempts.stop(stop)
        for task in delivery.tasks[:]:
            self.attempts.accept(task)
        for activation in delivery.activations[:]:
            self.runs.activate(activation)
        for question in delivery.questions[:]:
            self._spawn(self._answer(question))

    async def _answer(self, question: Question) -> None:
        if (report := await self._questions.report_for(question)) is not None:
            self.reporter.send(report)

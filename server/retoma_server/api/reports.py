"""Implements the server's end of a worker's report stream."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial

from retoma._shared.errors import RunNotFound
from retoma._shared.room import ended_by_turn
from retoma._shared.sizes import LARGE
from retoma.v1.worker_service_pb2 import Delivery, PollRequest, Receipts, Reports
from retoma_server.api.caller import Caller
from retoma_server.api.channels import Channel
from retoma_server.api.intake import Intake
from retoma_server.core.activities import ReportChunks, ReportOutcome
from retoma_server.core.blocking import Stall, unstorable
from retoma_server.core.decision import Operation
from retoma_server.core.turns import ReportTurn
from retoma_server.engine.engine import Engine
from retoma_server.engine.jobs import UNSTORABLE_PAUSE, Job, Unstorable
from retoma_server.engine.sessions import Mail, WorkerSession, put_in

Poll = Callable[[Caller, PollRequest], Awaitable[Delivery]]


class ReportsApart:
    """Handles the reports that a worker sends beside its stream."""

    def __init__(self, engine: Engine, intake: Intake) -> None:
        self._engine = engine
        self._intake = intake

    async def report_apart(self, caller: Caller, request: Reports) -> Receipts:
        channel, receipts = ReportChannel(self._engine, self._intake, None), Receipts()
        channel.take(caller, request)
        while len(request.reports) > sum(
            map(len, (receipts.accepted, receipts.refused, receipts.retry))
        ):
            receipts.MergeFrom(await channel.next())
        return receipts


class ReportChannel(Channel[Receipts]):
    """Submits a worker's reports to the commit loop, and answers each with a receipt.

    With `poll` it is the worker's stream, which also carries its polls and its mail.
    """

    def __init__(self, engine: Engine, intake: Intake, poll: Poll | None) -> None:
        # Apart from callers, whose new runs must not hold up the reports that end others.
        super().__init__(Receipts, f"\0{id(self)}")
        self._intake = intake
        self._engine = engine
        self._session: WorkerSession | None = None
        self._poll = poll
        self._polling: asyncio.Task[None] | None = None
        self._latest_poll = PollRequest()

    def take(self, caller: Caller, message: Reports, size: int = 0) -> None:
        engine, worker = self._engine, message.worker
        session = engine.dispatcher.sessions.get(worker)
        if session is not None and session.namespace != caller.namespace:
            session = None
        if self._poll is not None:
            if session is not self._session:
                self._carry_mail_of(session)
            if message.HasField("poll"):
                self._begin_poll(self._poll, caller, message.poll)
            elif not message.reports:
                self._outgoing()  # a greeting, which only asks for a reply
        reply = worker, self._delivery
        size = size or message.ByteSize()
        large = size > engine.limits.payload_bytes
        mixed = size >= LARGE and len(message.reports) > 1
        size //= max(1, len(message.reports))
        for report in message.reports:
            operation: Operation[bool]
            key = report.run
            match report.WhichOneof("body"):
                case "turn":
                    operation = ReportTurn(worker, report.id, report.turn, large)
                    ended = ended_by_turn(operation.listed)
                case "outcome":
                    operation, ended = ReportOutcome(report.outcome), [report.outcome.step]
                case "emission":
                    operation, ended = ReportChunks(report.emission), []
                case _:
                    self._engine.query_relay.answered(caller.namespace, report.answer)
                    self._outgoing().accepted.append(report.id)
                    continue
            # Freed first, so that the same commit can fill the room again.
            for step in ended:
                if session is not None:
                    session.release(key, step)
                else:  # the poll that is opening the session may have read this as held
                    self._latest_poll.ended.add(run=key, step=step)
            job = Job(
                key, operation, None, caller.namespace, report.ByteSize() if mixed else size, reply
            )
            job.done = partial(self._done, report.id, job)
            if job.size >= LARGE:
                job.done = partial(_both, self._intake.hold(self.source, job.size), job.done)
            engine.committer.submit(job)

    def close(self) -> None:
        if self._polling is not None:
            self._polling.cancel()
            if self._session is not None and self._session.with_receipts == self._post:
                self._session.depart()
        self._carry_mail_of(None)

    async def next(self) -> Receipts:
        receipts = await super().next()
        receipts.delivery.now = self._engine.clock.now()
        return receipts

    def _carry_mail_of(self, session: WorkerSession | None) -> None:
        if self._session is not None and self._session.with_receipts == self._post:
            self._session.with_receipts = None
        self._session = session
        if session is not None:
            session.with_receipts = self._post

    def _begin_poll(self, poll: Poll, caller: Caller, given: PollRequest) -> None:
        request = self._latest_poll = PollRequest()
        request.CopyFrom(given)  # or the whole message would be kept for as long

        async def answer() -> None:
            try:
                delivery = await poll(caller, request)
            except Exception as error:
                self._fail(error)
            else:
                self._outgoing(delivery.ByteSize()).polled.MergeFrom(delivery)

        if self._polling is not None:
            self._polling.cancel()
        self._polling = asyncio.get_running_loop().create_task(answer())

    def _post(self, mail: Mail) -> None:
        put_in(self._outgoing(mail.ByteSize()).delivery, mail)

    def _delivery(self) -> Delivery:
        return self._outgoing().delivery

    def _done(self, report: int, job: Job, result: object) -> None:
        job.done = None  # or the job would be left to the garbage collector
        if isinstance(result, Unstorable):
            self._unstorable(report, job, str(result))
            return
        receipts = self._outgoing(job.size)
        if result is True:
            receipts.accepted.append(report)
        elif result is False or isinstance(result, RunNotFound):
            receipts.refused.append(report)
        else:
            receipts.retry.append(report)

    def _unstorable(self, report: int, job: Job, reason: str) -> None:
        """Block the run. A turn can be taken again, but a result is kept by its worker."""
        committer, operation = self._engine.committer, job.operation
        if isinstance(operation, ReportTurn) and not operation.turn.HasField("blocked"):
            why = unstorable(f"The run's next turn cannot be stored: {reason}")
            job = replace(job, operation=operation.as_blocked(why), rejections=0, wanted=None)
            job.done = partial(self._done, report, job)
            committer.submit(job)
            return
        stall = Stall(f"What a worker reports for this run cannot be stored: {reason}")
        committer.submit(Job(job.key, stall, namespace=job.namespace))
        asyncio.get_running_loop().call_later(
            UNSTORABLE_PAUSE, lambda: self._outgoing().retry.append(report)
        )


def _both(let_go: Callable[[], None], done: Callable[[object], None], result: object) -> None:
    let_go()
    done(result)

"""Serves the calls by which a worker joins, renews its lease, polls, replays and leaves."""

import asyncio

from retoma._shared.errors import InvalidArgument, RunNotFound, Unavailable
from retoma._shared.protocol import PROTOCOL
from retoma.v1.history_pb2 import Empty, Record
from retoma.v1.storage_pb2 import Hints
from retoma.v1.worker_service_pb2 import (
    Delivery,
    Lease,
    LeaveRequest,
    PollRequest,
    RenewRequest,
    ReplayPage,
    ReplayRequest,
    WorkerInfo,
)
from retoma_server.api.caller import Caller
from retoma_server.api.checks import Checks
from retoma_server.api.triggers import check_triggers
from retoma_server.core.activities import Heartbeat
from retoma_server.core.blocking import Unblock
from retoma_server.core.decision import Operation
from retoma_server.core.leases import TakeBack
from retoma_server.core.placement import Redeliver
from retoma_server.core.run import TURN
from retoma_server.engine.catalog import WORKFLOW
from retoma_server.engine.engine import Engine
from retoma_server.engine.jobs import Job
from retoma_server.engine.membership import version_of
from retoma_server.engine.services.short_histories import MOST_RECORDS
from retoma_server.engine.sessions import WorkerSession
from retoma_server.store.base import Holding, ShortHistory

_LONG_POLL = 20.0
_REPLAY_PAGE = 1000
# A turn is taken back after this many turn timeouts even from a worker that says it is at it.
_TURN_PATIENCE = 30
_REDELIVERIES = 200


class Workers:
    """Handles workers' unary calls. Their reports arrive through `ReportChannel`."""

    def __init__(self, engine: Engine, checks: Checks) -> None:
        self._engine = engine
        self._checks = checks

    async def join(self, caller: Caller, info: WorkerInfo) -> Lease:
        engine, checks = self._engine, self._checks
        checks.name(info.id, "the worker's id")
        checks.optional_name(info.build, "the build")
        for definition in (*info.workflows, *info.activities):
            checks.name(definition.name, "a workflow's or activity's name")
            checks.name(definition.queue, "the queue")
        for definition in info.workflows:
            check_triggers(definition, checks)
        for name in info.signals:
            checks.name(name, "a signal's name")
        if info.concurrency < 1:
            raise InvalidArgument(f"the concurrency is {info.concurrency}: give at least 1")
        if not info.retiring:  # new runs are checked against the code that will run them
            await engine.catalog.register(caller.namespace, info)
        body = info.SerializeToString()
        if not await engine.store.members.join(
            info.id, engine.config.lease, caller.namespace, body
        ):
            return Lease()
        await engine.heartbeat.refresh()
        engine.hints.send(Hints(members=True))
        known = engine.membership.workers.get(info.id)
        return Lease(
            seconds=engine.config.lease,
            protocol=PROTOCOL,
            has_triggers=True,
            started_at=known.started_at if known else 0.0,
        )

    async def renew(self, caller: Caller, request: RenewRequest) -> Delivery:
        engine, worker = self._engine, self._checks.name(request.worker, "the worker's id")
        if not await engine.store.members.renew(worker, caller.namespace, engine.config.lease):
            return Delivery(expired=True, now=engine.clock.now())
        delivery = Delivery()
        stored = await engine.store.runs.held_by(worker)
        now, timeout = engine.clock.now(), engine.config.turn_timeout
        held = {(each.run, each.step and each.claim) for each in request.held}
        operations: list[tuple[bytes, Operation[object]]] = []
        for row in stored:
            age = now - row.since
            if row.step == TURN and (request.stalled > timeout or age > _TURN_PATIENCE * timeout):
                operations.append((row.run, TakeBack(worker, TURN)))
            elif (
                age > engine.config.heartbeat
                and (row.run, row.step and row.claim) not in held
                and request.stalled < engine.config.heartbeat
                and len(operations) < _REDELIVERIES
            ):
                operations.append((row.run, Redeliver(worker, row.step)))
        current = {(row.run, row.claim) for row in stored}
        for each in request.held:
            if each.step == TURN:
                continue
            if (each.run, each.claim) not in current:
                delivery.stops.add(run=each.run, step=each.step, claim=each.claim)
            elif each.silent or each.HasField("progress"):
                operations.append((each.run, Heartbeat(each)))
        jobs = [
            engine.committer.apply(
                Job(key, operation, namespace=caller.namespace, reply=(worker, lambda: delivery))
            )
            for key, operation in operations
        ]
        # The next renewal finds again whatever else fails here.
        results = await asyncio.gather(*jobs, return_exceptions=True)
        delivery.resend_progress = any(isinstance(result, Unavailable) for result in results)
        # A large input would hold up this reply, and the hint that asks for it may not be heard.
        missed = sum(isinstance(operation, Redeliver) for _, operation in operations)
        if missed > len(delivery.tasks) + len(delivery.activations):
            delivery.poll_as_first = worker not in engine.dispatcher.sessions
        delivery.now = engine.clock.now()
        return delivery

    async def poll(self, caller: Caller, request: PollRequest) -> Delivery:
        engine = self._engine
        session = engine.dispatcher.sessions.get(request.worker)
        if session is None:
            session = await self._open(request, caller.namespace)
        elif request.is_first and session.namespace == caller.namespace:
            self._send_again(request, await engine.store.runs.held_by(request.worker))
        if session is None or session.namespace != caller.namespace:
            return Delivery(expired=True, now=engine.clock.now())
        engine.check_staying()
        session.draining = request.draining
        was_away = not session.usable
        session.arrive()
        for each in request.ended:
            session.release(each.run, each.step)
            engine.dispatcher.room_freed()
        if was_away and not session.draining:
            engine.dispatcher.queued_in(session.lanes, certain=False)
            engine.suspects.look_soon()
        # gRPC rounds the caller's timeout up, so the poll ends well before it.
        delivery = await session.collect(min(_LONG_POLL, 0.95 * (caller.timeout or _LONG_POLL)))
        delivery.now = engine.clock.now()
        return delivery

    async def replay(self, caller: Caller, request: ReplayRequest) -> ReplayPage:
        runs = self._engine.store.runs
        if request.semantics and request.end - request.start <= MOST_RECORDS:
            wanted = ShortHistory(request.run, caller.namespace, request.start, request.end)
            if records := await self._engine.short_histories.read(wanted):
                return ReplayPage(records=records)
        cached = self._engine.cache.get(request.run) if request.semantics else None
        run = cached or await runs.get(request.run)
        if run is None or run.state.namespace != caller.namespace:
            raise RunNotFound("the run has been deleted")
        end = min(request.end, request.start + _REPLAY_PAGE)
        records = await runs.history(request.run, request.start, end)
        state = run.state
        if records and not request.semantics and request.start == state.first_record:
            # A 0.1.0 worker looks only here for rules that it does not know, and then blocks.
            first = Record.FromString(records[0])
            start = first.events[0].start
            # It would also pass over updates, which a history that it began may have by now.
            start.semantics = max(start.semantics, state.semantics, 2 * bool(state.updates))
            records[0] = first.SerializeToString()
        return ReplayPage(records=records)

    async def leave(self, caller: Caller, request: LeaveRequest) -> Empty:
        engine = self._engine
        known = engine.membership.workers.get(request.worker)
        if known is not None and known.namespace == caller.namespace:
            await engine.store.members.leave(request.worker, graceful=True)
            await engine.heartbeat.refresh()
            engine.hints.send(Hints(members=True))
            for member in engine.membership.ended:
                if member.id == request.worker:
                    await engine.takeover.take_back(member)
        return Empty()

    async def _open(self, request: PollRequest, namespace: str) -> WorkerSession | None:
        """Open a session at a worker's first poll here, counting the work that it holds already."""
        engine, worker = self._engine, request.worker
        if worker not in engine.membership.workers:
            await engine.heartbeat.refresh()
        if (known := engine.membership.workers.get(worker)) is None or known.namespace != namespace:
            return None
        held = await engine.store.runs.held_by(worker)
        workflows = [definition.name for definition in known.info.workflows]
        if known.info.activities:  # a run of any workflow may be blocked on one of them
            workflows += engine.catalog.names(namespace, WORKFLOW)
        blocked = await engine.store.runs.blocked(known.namespace, workflows)
        if worker in engine.dispatcher.sessions:
            return engine.dispatcher.sessions[worker]
        session = engine.dispatcher.open(known)
        for row in held:
            session.take(row.run, row.step)
        self._send_again(request, held)
        for key in blocked:
            engine.committer.submit(Job(key, Unblock(version_of(known.info))))
        return session

    def _send_again(self, request: PollRequest, stored: list[Holding]) -> None:
        """Send a worker what it should hold and has not listed."""
        attempts = {(each.run, each.claim) for each in request.held if each.step != TURN}
        for row in stored:
            if row.step == TURN or (row.run, row.claim) not in attempts:
                self._engine.committer.submit(Job(row.run, Redeliver(request.worker, row.step)))

"""Serves the Start, Execute and Fork calls, which create runs."""

from retoma._payloads import wire
from retoma._shared.calls import generated_id
from retoma._shared.errors import (
    InvalidArgument,
    InvalidPayload,
    RetomaError,
)
from retoma._shared.priorities import check_priority
from retoma._shared.trace_headers import bounded_baggage, bounded_tracestate
from retoma.v1.history_pb2 import STATUS_TIMED_OUT, Start
from retoma.v1.run_service_pb2 import (
    IF_ENDED_RESTART,
    ForkRequest,
    IfEnded,
    RunOutcome,
    StartRequest,
    StartResponse,
)
from retoma.v1.storage_pb2 import RunState
from retoma_server.api import executions, time_limits, waiting
from retoma_server.api.caller import Caller
from retoma_server.api.checks import Checks
from retoma_server.api.joining import CreateForCall, Existing, Joining, id_taken
from retoma_server.api.updating import Updating
from retoma_server.api.validating import Validating
from retoma_server.core import fairness, fork, repeats, signals, standing
from retoma_server.core.reading import Inspect
from retoma_server.core.run import Run
from retoma_server.core.updates import SendUpdate
from retoma_server.engine.catalog import WORKFLOW
from retoma_server.engine.engine import Engine
from retoma_server.engine.histories import read_history


class Starting:
    """Checks each call that starts a run, and builds what it asks for."""

    def __init__(
        self, engine: Engine, checks: Checks, validating: Validating, updating: Updating
    ) -> None:
        self._updating = updating
        self._engine = engine
        self._checks = checks
        self._validating = validating
        self._joining = Joining(engine, validating, updating)

    async def start(self, caller: Caller, request: StartRequest) -> StartResponse:
        key = self._engine.new_key()
        create, misfit = await self._prepare(caller, request, key)
        existing = await self._joining.create_or_join(key, create, misfit, request.ByteSize())
        response = _started(create.start.id, key if existing is None else existing.key, True)
        response.updated = bool(request.update)
        if existing is not None:
            # A caller who never heard the reply to its first try did create the run.
            response.created = create.has_made(existing) and bool(request.retries)
        return response

    async def execute(self, caller: Caller, request: StartRequest) -> RunOutcome:
        engine = self._engine
        key = engine.new_key()
        create, misfit = await self._prepare(caller, request, key)
        time_limit = time_limits.fit(create, caller, engine.clock.now())
        rounded = time_limit.seconds if time_limit is not None and time_limit.advance else 0.0
        if not request.HasField("abandon_after"):
            create.abandon_after = 0.0
        attach = create.attach = waiting.attachment(engine, caller, request)
        # Nobody else knows a generated id, and no run has it unless this call is a repeat.
        may_speculate = not request.id and not request.retries
        with waiting.present(engine, key, attach, rounded) as presence:
            existing = await self._joining.create_or_join(
                key, create, misfit, request.ByteSize(), may_speculate
            )
            del request, create  # the wait may be long, and the input large
            caller.let_go()
            if existing is None:
                outcome = await waiting.outcome(engine, key, fresh=True)
            presence.kept = False
        if existing is not None:
            key, existing = existing.key, None
            outcome = await waiting.attached_outcome(engine, key, attach, rounded, time_limit)
        if time_limit is not None and outcome.status == STATUS_TIMED_OUT:
            await time_limit.run_out(engine.clock.now())
        return outcome

    async def fork(self, caller: Caller, request: ForkRequest) -> StartResponse:
        engine, namespace = self._engine, caller.namespace
        engine.admit()
        source_id = self._checks.name(request.id, "the run's id")
        request_id = self._checks.optional_name(request.request_id, "the request id")
        key = engine.new_key()
        new_id = self._checks.optional_name(request.new_id, "the new id")
        # Asked first, since the source may have moved on or been deleted before a repeat.
        if (existing := await self._forked_before(namespace, request)) is not None:
            return _started(existing.start.id, existing.key, False)
        source = await engine.find(namespace, source_id)
        new_id = new_id or generated_id(source.workflow, request_id, key)
        state, _ = await engine.apply(source.key, Inspect())
        records = await read_history(
            engine.store.runs, source.key, state.first_record, state.records
        )
        origin = records[0].events[0].start
        listed = await engine.store.runs.get(source.key)
        start = Start(
            id=new_id,
            workflow=state.workflow,
            queue=state.queue,
            labels=listed.labels if listed else None,
            seed=origin.seed or source.key,
            actor=caller.name,
            namespace=namespace,
            origin=origin.origin,
        )
        if state.budgets:
            standings = await engine.store.usage.standings([it.id for it in state.budgets])
            start.budget.CopyFrom(standing.tightest(list(standings.values())))
        inputs = fork.inherit(start, state.id, records, request.step)
        key_base = b"" if request.new_keys else state.key_base or source.key
        inherited = RunState(
            key_base=key_base, generation=state.generation, rerun_at=engine.clock.now()
        )
        inherited.keys_by_call = state.keys_by_call
        inherited.tree = fairness.tree_of(Run(source.key, state))
        create = CreateForCall(start, inherited=inherited, inputs=inputs, request_id=request_id)
        create.source = source.key
        create.priority, create.fairness_key = state.priority, state.fairness_key
        if await engine.apply(key, create, size=sum(e.ByteSize() for e in inputs)):
            return _started(new_id, key, True)
        await engine.find(namespace, source_id)  # it may have been deleted meanwhile
        existing = await self._joining.join_existing(create)
        if _other_step(existing, request):
            raise id_taken(new_id, f"a fork at step {existing.start.fork.step}")
        made, _ = await engine.apply(existing.key, Inspect())
        if bool(made.key_base) == request.new_keys:
            raise id_taken(new_id, f"{'the same' if made.key_base else 'new'} idempotency keys")
        return _started(new_id, existing.key, False)

    async def _forked_before(self, namespace: str, request: ForkRequest) -> Existing | None:
        """Return the run that an earlier try of this call has made, if any."""
        run_ids = [request.new_id]
        if request.request_id and not request.new_id:
            # A generated id names the source's workflow, which a restart may have changed.
            latest = await self._engine.find(namespace, request.id)
            workflows = await executions.workflows_of(self._engine, latest)
            run_ids = [generated_id(it, request.request_id) for it in sorted(workflows)]
        for run_id in run_ids:
            made = await self._joining.made_by(namespace, run_id, request.request_id)
            if made and made.start.fork.source_id == request.id and not _other_step(made, request):
                return made
        return None

    async def _prepare(
        self, caller: Caller, request: StartRequest, key: bytes
    ) -> tuple[CreateForCall, RetomaError | None]:
        """Check a request, and build its operation.

        An input that does not fit is returned and not raised, because the call may be the repeat
        of one that was accepted before a deploy changed the types.
        """
        checks = self._checks
        self._engine.admit()
        workflow = checks.name(request.workflow, "the workflow's name")
        known = self._engine.catalog.get(caller.namespace, WORKFLOW, workflow)
        request_id = checks.optional_name(request.request_id, "the request id")
        queue = checks.optional_name(request.queue, "the queue")
        start = Start(
            id=checks.optional_name(request.id, "the run's id")
            or generated_id(workflow, request_id, key),
            workflow=workflow,
            queue=queue or (known.queue if known is not None else "default"),
            args=request.args,
            origin=checks.origin(request.origin),
            actor=caller.name,
            namespace=caller.namespace,
            trace=checks.optional_name(request.trace, "the trace context"),
            tracestate=bounded_tracestate(request.tracestate) if request.trace else "",
            baggage=bounded_baggage(request.baggage),
        )
        if request.labels:
            checks.labels(request.labels)
            start.labels.update(request.labels)
        if request.HasField("budget"):
            start.budget.CopyFrom(checks.budget(request.budget))
        delay = checks.seconds(request.delay, "the delay")
        # A generated id follows from the request id, which then need not be stored.
        create = CreateForCall(start, delay=delay, request_id=request.id and request_id)
        create.as_sent, create.has_generated_id = request.args, not request.id
        create.priority = request.priority and check_priority(request.priority)
        create.fairness_key = checks.optional_name(request.fairness_key, "the fairness key")
        if request.HasField("deadline"):
            create.time_limit = checks.seconds(request.deadline, "the deadline")
        if request.HasField("abandon_after") and not request.abandon_after < 0:
            create.abandon_after = checks.seconds(request.abandon_after, "abandon_after")
        if request.HasField("signal_payload") and not request.signal:
            raise InvalidArgument("there is a signal payload but no signal: name the signal")
        if request.if_ended not in IfEnded.values():
            raise InvalidArgument(f"if_ended is {request.if_ended}: choose reuse or restart")
        create.restarts = request.if_ended == IF_ENDED_RESTART and bool(request.id)
        create.by_run = checks.optional_name(request.by_run, "by_run")
        if request.key and not (request.update or (request.signal and request.id)):
            if not create.restarts:
                raise InvalidArgument(
                    "a key is that of a signal to an id, or of a restart of an id: give both, "
                    "or no key"
                )
            create.restart_key = f"restart:{repeats.digest(checks.name(request.key, 'the key'))}"
        misfit: RetomaError | None = None
        try:
            await checks.arguments(start.args, workflow, known, start.origin)
        except InvalidPayload as error:
            misfit = error
        if request.signal:
            given = request.HasField("signal_payload")
            payload = request.signal_payload if given else wire.of_text("true")
            dedupe_key = request_id and repeats.dedupe_key_of(request_id)
            if given_key := checks.optional_name(request.key, "the signal's key"):
                dedupe_key = f"k:{given_key}"
            create.signal = signals.Send(
                request.signal,
                payload,
                dedupe_key,
                caller.name,
                key=given_key,
                require_same=not given_key,
            )
            await self._validating.first_signal(start, create.signal)
            misfit = misfit or create.signal.refusal
        if request.update or request.HasField("update_payload"):
            create.update = await self._first_update(caller, request)
            misfit = misfit or create.update.refusal
        if misfit is not None and not (request.id or request_id):
            raise misfit
        return create, misfit

    async def _first_update(self, caller: Caller, request: StartRequest) -> SendUpdate:
        if request.signal:
            raise InvalidArgument("a start takes a signal or an update: send the other afterwards")
        if not request.key:
            raise InvalidArgument("the update has no key: give one, by which to find its reply")
        payload = request.update_payload if request.HasField("update_payload") else None
        send = self._updating.prepare(caller, request.update, payload, request.key)
        await self._validating.update(caller.namespace, request.workflow, send)
        return send


def _started(run_id: str, key: bytes, created: bool) -> StartResponse:
    return StartResponse(id=run_id, created=created, execution=key.hex())


def _other_step(existing: Existing, request: ForkRequest) -> bool:
    return request.step not in (0, existing.start.fork.step)

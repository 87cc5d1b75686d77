"""Start, Execute and Fork."""

import json
from collections.abc import Sequence
from hashlib import blake2b

from retoma._errors import InvalidArgument, RunExists, RunNotFound, Unavailable
from retoma.v1.history_pb2 import Payload, Record, Start
from retoma.v1.run_service_pb2 import ForkRequest, RunOutcome, StartRequest, StartResponse
from retoma.v1.storage_pb2 import RunState
from retoma_server.api import waiting
from retoma_server.api.caller import Caller
from retoma_server.api.checks import Checks
from retoma_server.core import fork, signals
from retoma_server.core.reading import Inspect
from retoma_server.core.starting import Create
from retoma_server.engine.catalog import WORKFLOW
from retoma_server.engine.engine import Engine

TRUE = Payload(json="true")


class Starting:
    def __init__(self, engine: Engine, checks: Checks) -> None:
        self._engine = engine
        self._checks = checks

    async def start(self, caller: Caller, request: StartRequest) -> StartResponse:
        key = self._engine.new_key()
        create = self._prepare(caller, request, key)
        created = await self._engine.apply(key, create, size=request.ByteSize())
        if not created:
            await self._join_existing(create)
        return StartResponse(id=create.start.id, created=created)

    async def execute(self, caller: Caller, request: StartRequest) -> RunOutcome:
        engine = self._engine
        key = engine.new_key()
        create = self._prepare(caller, request, key)
        rounded = 0.0
        if caller.timeout is not None:
            budget = max(0.0, caller.timeout - create.delay)
            if create.budget is None or budget < create.budget:
                create.budget, rounded = budget, caller.timeout
        if not request.HasField("abandon_after"):
            create.abandon_after = 0.0
        attach = create.attach = waiting.attachment(engine, caller, request)
        # Nobody else knows a generated id, and no run has it unless this call is a repeat.
        patient = not request.id and not request.retries
        with waiting.present(engine, key, attach, rounded) as presence:
            if await engine.apply(key, create, size=request.ByteSize(), patient=patient):
                outcome = await waiting.outcome(engine, key, fresh=True)
                presence.kept = False
                return outcome
            presence.kept = False
        return await waiting.attached_outcome(
            engine, await self._join_existing(create), attach, rounded
        )

    async def fork(self, caller: Caller, request: ForkRequest) -> StartResponse:
        engine = self._engine
        engine.admit()
        self._checks.optional_name(request.new_id, "the new id")
        source = await engine.find(caller.namespace, self._checks.name(request.id, "the run's id"))
        state, _ = await engine.apply(source.key, Inspect())
        records = await self._read(source.key, state.first_record, state.records)
        origin = records[0].events[0].start
        key = engine.new_key()
        listed = await engine.store.runs.get(source.key)
        start = Start(
            id=request.new_id or _generated_id(state.workflow, request.request_id, key),
            workflow=state.workflow,
            queue=state.queue,
            labels=listed.labels if listed else None,
            seed=origin.seed or source.key,
            actor=caller.name,
            namespace=caller.namespace,
        )
        inputs = fork.inherit(start, state.id, records, request.step)
        key_base = b"" if request.new_keys else state.key_base or source.key
        inherited = RunState(key_base=key_base, generation=state.generation)
        create = Create(start, inherited=inherited, inputs=inputs)
        created = await engine.apply(key, create, size=sum(e.ByteSize() for e in inputs))
        if not created:
            await self._join_existing(create, request.step)
        return StartResponse(id=start.id, created=created)

    def _prepare(self, caller: Caller, request: StartRequest, key: bytes) -> Create:
        checks = self._checks
        self._engine.admit()
        workflow = checks.name(request.workflow, "the workflow's name")
        known = self._engine.catalog.get(caller.namespace, WORKFLOW, workflow)
        checks.arguments(request.args, workflow, known)
        request_id = checks.optional_name(request.request_id, "the request id")
        queue = checks.optional_name(request.queue, "the queue")
        start = Start(
            id=checks.optional_name(request.id, "the run's id")
            or _generated_id(workflow, request_id, key),
            workflow=workflow,
            queue=queue or (known.queue if known is not None else "default"),
            args=request.args,
            origin=checks.optional_name(request.origin, "the origin"),
            actor=caller.name,
            namespace=caller.namespace,
            trace=checks.optional_name(request.trace, "the trace context"),
        )
        if request.labels:
            checks.labels(request.labels)
            start.labels.update(request.labels)
        create = Create(start, delay=checks.seconds(request.delay, "the delay"))
        if request.HasField("deadline"):
            create.budget = checks.seconds(request.deadline, "the deadline")
        if request.HasField("abandon_after") and not request.abandon_after < 0:
            create.abandon_after = checks.seconds(request.abandon_after, "abandon_after")
        if request.signal:
            payload = request.signal_payload if request.HasField("signal_payload") else TRUE
            checks.signal(request.signal, payload, known)
            receipt = request_id and f"r:{request_id}"
            create.signal = signals.Send(request.signal, payload, receipt, caller.name)
        elif request.HasField("signal_payload"):
            raise InvalidArgument("there is a signal payload but no signal: name the signal")
        return create

    async def _join_existing(self, create: Create, fork_step: int = 0) -> bytes:
        """The id is in use. That is this very run if the input is the same."""
        engine, start = self._engine, create.start
        try:
            found = await engine.store.runs.find(start.namespace, start.id)
            if found is None:
                raise RunNotFound(start.id)
            existing = (await self._read(found.key, 0, 1))[0].events[0].start
        except RunNotFound:
            raise Unavailable(f"run {start.id!r} was being deleted: try again") from None
        if existing.workflow != start.workflow:
            difference = f"workflow {existing.workflow}"
        elif existing.fork.source_id != start.fork.source_id or not _same(
            existing.args, start.args
        ):
            difference = "another input"
        elif fork_step and fork_step != existing.fork.step:
            difference = f"a fork at step {existing.fork.step}"
        else:
            if create.signal is not None:
                await engine.apply(found.key, create.signal)
            return found.key
        raise RunExists(f"run {start.id!r} exists already, with {difference}: choose another id")

    async def _read(self, key: bytes, start: int, end: int) -> list[Record]:
        records: list[Record] = []
        while (at := start + len(records)) < end:
            if not (page := await self._engine.store.runs.history(key, at, min(end, at + 1000))):
                raise RunNotFound("the run has been deleted")
            records += map(Record.FromString, page)
        return records


def _generated_id(workflow: str, request_id: str, key: bytes) -> str:
    unique = blake2b(request_id.encode(), digest_size=10).digest() if request_id else key[-10:]
    return f"{workflow[:60]}-{unique.hex()}"


def _same(stored: Sequence[Payload], given: Sequence[Payload]) -> bool:
    return len(stored) == len(given) and all(
        a == b or (a.json and b.json and _canonical(a.json) == _canonical(b.json))
        for a, b in zip(stored, given, strict=True)
    )


def _canonical(text: str) -> str:
    try:
        return json.dumps(json.loads(text), sort_keys=True)
    except ValueError:
        return text

"""Refuses a signal, an update, an answer or an event that the worker would drop.

The server checks the JSON Schema. What only the type's own validators can tell, it asks a live
worker. Each payload is stamped with what it was found to fit.
"""

from collections.abc import Iterator

from retoma._payloads import wire
from retoma._payloads.wire import body_of
from retoma._shared.errors import HookClosed, InvalidArgument, InvalidPayload
from retoma.v1.history_pb2 import CHECK_NOTHING, CHECK_TYPE, Payload, Start
from retoma.v1.worker_service_pb2 import Definition, Question, Validation
from retoma_server.api.bodies import check_body
from retoma_server.api.checks import Checks, require_declared
from retoma_server.api.schemas import in_doubt, needs_worker, stamp_for
from retoma_server.core import events, hooks, lanes, signals
from retoma_server.core.lanes import Lane, LaneKind
from retoma_server.core.reading import Addressee
from retoma_server.core.updates import SendUpdate
from retoma_server.engine.catalog import SIGNAL, WORKFLOW
from retoma_server.engine.engine import Engine
from retoma_server.engine.membership import KnownWorker
from retoma_server.parsing import parsing
from retoma_server.store.base import Found

# After this long without a worker's verdict, what fits the schema is accepted.
_PATIENCE = 3.0


class Validating:
    """Checks messages to a run's code.

    A refusal is left in the operation, which raises it unless the call turns out to be a repeat.
    """

    def __init__(self, engine: Engine, checks: Checks) -> None:
        self._engine = engine
        self._checks = checks

    async def signal(self, namespace: str, found: Found, send: signals.Send) -> None:
        """Check a caller's signal to an existing run."""
        try:
            known = self._engine.catalog.get(namespace, WORKFLOW, found.workflow)
            self._checks.signal_name(send.name, known)
        except InvalidArgument as refusal:
            # A wait that is listed can be answered, even if the workflow does not declare it.
            if not send.since:
                send.refusal = refusal
                return
        await self.signal_from_run(namespace, found, send)

    async def signal_from_run(self, namespace: str, found: Found, send: signals.Send) -> None:
        """Check a signal's payload. Runs may send each other signals that are not declared."""
        send.refusal, what = None, f"the payload of signal {send.name!r}"
        declared = self._declared(namespace, found.workflow, send.name)
        try:
            body = await self._read(send.payload, what)
            if declared and not send.since and not self._has_builds(namespace):
                await _check_schema(send.payload, body, declared, what)
                if not in_doubt(send.payload, declared):
                    return
            to = await self._engine.apply(found.key, signals.Preview(send))
            if to is not None:
                await self._check_signal(namespace, send, body, to)
        except (InvalidArgument, signals.WaitOver) as refusal:
            send.refusal = refusal

    async def first_signal(self, start: Start, send: signals.Send) -> None:
        """Check the signal of a signal-with-start."""
        namespace = start.namespace
        to = Addressee(
            start.workflow, Lane(LaneKind.TURN, namespace, start.queue, start.workflow).text
        )
        try:
            known = self._engine.catalog.get(namespace, WORKFLOW, start.workflow)
            self._checks.signal_name(send.name, known)
            body = await self._read(send.payload, f"the payload of signal {send.name!r}")
            await self._check_signal(namespace, send, body, to)
        except InvalidArgument as refusal:
            send.refusal = refusal

    async def update(self, namespace: str, workflow: str, send: SendUpdate) -> None:
        """Check an update against its declared type. The run's code judges the rest in its turn."""
        known, payload = self._engine.catalog.get(namespace, WORKFLOW, workflow), send.payload
        send.refusal, what = None, f"the payload of update {send.name!r}"
        try:
            body = await self._read(payload, what)
            if known is None:
                return
            if self._has_builds(namespace):  # the run may be pinned to any of them
                lists = [it.updates for it in self._live_definitions(namespace, workflow)]
                if all(listed and send.name not in listed for listed in lists):
                    require_declared(workflow, "update", send.name, known.updates)
                return
            require_declared(workflow, "update", send.name, known.updates)
            if send.name in known.updates and (schema := known.updates[send.name].payload):
                await parsing(check_body, body, schema, what, None)
                payload.checked = stamp_for(payload, schema)
        except InvalidArgument as refusal:
            send.refusal = refusal

    async def answer(self, namespace: str, answer: hooks.Answer, to: Addressee) -> None:
        """Check the answer to a hook."""
        payload, what = answer.payload, f"the answer to hook {answer.token!r}"
        try:
            await _check_schema(payload, await self._read(payload, what), to.schema, what)
            if in_doubt(payload, to.schema):
                await self._ask_worker(namespace, answer.token, payload, to)
        except InvalidArgument as refusal:
            answer.refusal = refusal

    async def event(self, namespace: str, name: str, payload: Payload) -> dict[str, str]:
        """Check an event against the `Signal` of its name, and return what waits can match."""
        what = f"the payload of event {name!r}"
        body = await self._read(payload, what)
        if (known := self._engine.catalog.get(namespace, SIGNAL, name)) is not None:
            # One sender has many kinds of event, and each trigger may have a type for its own.
            armed = self._engine.catalog.triggers.on(namespace, name)
            others = {it.trigger.schema for it in armed} - {known.signals[name]}
            try:
                await _check_schema(payload, body, known.signals[name], what)
                if in_doubt(payload, known.signals[name]):
                    await self._ask_about_event(namespace, name, payload)
            except InvalidPayload:
                if not any([await _fits(payload, body, schema) for schema in others]):
                    raise
            if others or self._has_several_types(namespace, name):
                payload.checked = CHECK_NOTHING  # so a reader of another type rejects it
        return await parsing(events.fields_in, wire.text_of(payload))

    async def _ask_about_event(self, namespace: str, name: str, payload: Payload) -> None:
        # The catalog has the schema of the worker that started last.
        for worker in sorted(self._validators(namespace), key=lambda w: -w.started_at):
            served = [lane for lane in worker.lanes if lanes.kind_of(lane) is LaneKind.TURN]
            if served and name in worker.info.signals and not worker.info.retiring:
                to = Addressee("", min(served), holder=worker.info.id)
                await self._ask_worker(namespace, name, payload, to)
                return

    async def _check_signal(
        self, namespace: str, send: signals.Send, body: bytes, to: Addressee
    ) -> None:
        payload, what = send.payload, f"the payload of signal {send.name!r}"
        declared = self._declared(namespace, to.workflow, send.name, to.build)
        schema = to.schema or declared
        await _check_schema(payload, body, schema or "", what)
        if schema is not None:
            doubt = in_doubt(payload, schema)
        else:
            # Another workflow's signal of this name may have another type, so this is only a hint.
            hint = self._engine.catalog.get(namespace, SIGNAL, send.name)
            doubt = hint is None or not await _surely_fits(payload, body, hint.signals[send.name])
            if hint is not None and not doubt and self._is_sole_type(namespace, to, send.name):
                payload.checked = stamp_for(payload, hint.signals[send.name])
        # Only the worker knows whether unread inputs end a wait, and what its `match=` asks for.
        if doubt or to.wait:
            await self._ask_worker(namespace, send.name, payload, to)

    async def _read(self, payload: Payload, what: str) -> bytes:
        """Return the JSON that the worker would validate, and void the caller's own stamp."""
        payload.checked, payload.name = CHECK_NOTHING, ""
        await self._checks.any_payload(payload, what)
        return body_of(payload)

    def _declared(self, namespace: str, workflow: str, signal: str, build: str = "") -> str | None:
        """Return a signal's schema, if the code that will read it declares the signal."""
        known = self._engine.catalog.get(namespace, WORKFLOW, workflow)
        if build:  # the catalog describes the newest code, which a pinned run never meets
            known = next(self._live_definitions(namespace, workflow, build), known)
        return None if known is None else known.signals.get(signal)

    def _live_definitions(
        self, namespace: str, workflow: str, build: str = ""
    ) -> Iterator[Definition]:
        """Yield a workflow as each live worker has it, or each of one build."""
        for worker in self._engine.membership.workers.values():
            if worker.namespace == namespace and build in ("", worker.info.build):
                yield from (it for it in worker.info.workflows if it.name == workflow)

    def _has_several_types(self, namespace: str, signal: str) -> bool:
        """Return whether live workers know more than one type under this signal's name."""
        schemas = {
            signals[signal]
            for worker in self._engine.membership.workers.values()
            if worker.namespace == namespace
            for signals in (worker.info.signals, *(it.signals for it in worker.info.workflows))
            if signal in signals
        }
        return len(schemas) > 1

    def _is_sole_type(self, namespace: str, to: Addressee, signal: str) -> bool:
        """Return whether a name has only one type, and the addressee's own program has it."""
        workers = self._engine.membership.workers.values()
        is_own = any(to.lane in it.lanes and signal in it.info.signals for it in workers)
        return is_own and not self._has_several_types(namespace, signal)

    def _has_builds(self, namespace: str) -> bool:
        """Return whether live workers differ in build, so a pinned run may have other types."""
        workers = self._engine.membership.workers.values()
        return len({worker.info.build for worker in workers if worker.namespace == namespace}) > 1

    def _validators(self, namespace: str) -> list[KnownWorker]:
        """Return the live workers that can be asked about a payload."""
        engine = self._engine
        now, sessions = engine.clock.now(), engine.dispatcher.sessions
        return [
            worker
            for name, worker in engine.membership.workers.items()
            if worker.namespace == namespace
            and worker.info.protocol >= 1
            and worker.member.expires_at > now
            and not (name in sessions and sessions[name].draining)
        ]

    async def _ask_worker(self, namespace: str, name: str, payload: Payload, to: Addressee) -> None:
        if to.is_suspect or not any(
            to.lane in worker.lanes for worker in self._validators(namespace)
        ):
            return
        validation = Validation(payload=payload, step=to.step, wait=to.wait, workflow=to.workflow)
        question = Question(name=name, state=to.where, holder=to.holder, validation=validation)
        answer = await self._engine.query_relay.ask(namespace, question, to.lane, _PATIENCE)
        if answer is None:
            return
        if answer.error.type == InvalidPayload.__name__:
            refusal = InvalidPayload(answer.error.message)
            refusal._problems = tuple((tuple(p.path), p.reason) for p in answer.problems)
            raise refusal
        if answer.error.type == HookClosed.__name__:
            raise signals.WaitOver(answer.error.message)
        if answer.result.checked == CHECK_TYPE:
            payload.checked = CHECK_TYPE


async def _check_schema(payload: Payload, body: bytes, schema: str, what: str) -> None:
    if schema:
        await parsing(check_body, body, schema, what, None)
        payload.checked = stamp_for(payload, schema)
    if body.strip() == b"null" and not needs_worker(schema):
        raise InvalidPayload(f"{what} is null, which is what a timeout returns: send a value")


async def _fits(payload: Payload, body: bytes, schema: str) -> bool:
    try:
        await _check_schema(payload, body, schema, "")
    except InvalidPayload:
        return False
    return True


async def _surely_fits(payload: Payload, body: bytes, schema: str) -> bool:
    try:
        await parsing(check_body, body, schema, "", None)
    except InvalidPayload:
        return False
    return not in_doubt(payload, schema)

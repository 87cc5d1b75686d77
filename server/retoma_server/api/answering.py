"""Serves the Signal and Resume calls, which bring messages to a run's code."""

from secrets import token_hex

from retoma._payloads import wire
from retoma._shared.errors import HookClosed, RetomaError, RunClosed, RunNotFound
from retoma.v1.history_pb2 import Empty, Event, Payload
from retoma.v1.run_service_pb2 import ResumeRequest, ResumeResponse, SignalRequest
from retoma_server.api import past_answers
from retoma_server.api.arrivals import Arrivals
from retoma_server.api.caller import Caller
from retoma_server.api.checks import Checks
from retoma_server.api.roles import APPROVER, authorise
from retoma_server.api.validating import Validating
from retoma_server.core import hooks, repeats, signals
from retoma_server.core.reading import Addressee, Inspect
from retoma_server.engine.engine import Engine
from retoma_server.store.base import Found, Hook


class Answering:
    """Checks signals and answers to hooks, and stores them."""

    def __init__(
        self, engine: Engine, checks: Checks, validating: Validating, arrivals: Arrivals
    ) -> None:
        self._engine = engine
        self._checks = checks
        self._validating = validating
        self._arrivals = arrivals

    async def signal(self, caller: Caller, request: SignalRequest) -> Empty:
        engine, checks = self._engine, self._checks
        engine.admit()
        run_id = checks.name(request.id, "the run's id")
        send = self._send_of(caller, request)
        with self._arrivals.place(caller.namespace, run_id) as place:

            async def accept(found: Found) -> None:
                try:
                    await self._validating.signal(caller.namespace, found, send)
                    await place.reached()
                    stored = engine.apply(found.key, send, size=request.ByteSize())
                    place.leave()
                    await stored
                except (signals.WaitOver, RunClosed) as closed:
                    place.leave()
                    if not send.since:
                        raise
                    raise await self._too_late(found.key, run_id, send, closed) from None

            await engine.by_id(caller.namespace, run_id, accept)
        return Empty()

    async def _too_late(
        self, key: bytes, run_id: str, send: signals.Send, closed: RetomaError
    ) -> RetomaError:
        """Build the refusal of an answer to a wait that is over, which says what became of it."""
        fate = await past_answers.fate_of_wait(self._engine, key, send.name, send.since)
        message = f"the wait of run {run_id!r} for signal {send.name!r} {fate}"
        is_closed = isinstance(closed, RunClosed)
        return RunClosed(f"{message}; {closed}") if is_closed else HookClosed(message)

    async def resume(self, caller: Caller, request: ResumeRequest) -> ResumeResponse:
        engine, checks, namespace = self._engine, self._checks, caller.namespace
        engine.admit()
        token = checks.name(request.token, "the hook's token")
        user = checks.optional_name(request.on_behalf_of, "on_behalf_of")
        request_id = checks.optional_name(request.request_id, "the request id") or token_hex(12)
        payload = _payload_of(request)
        checks.body(payload, f"the answer to hook {token!r}")
        fingerprint = repeats.fingerprint(payload)
        # In this order: if the token has a new owner, the answer was committed before that.
        hook = await engine.store.runs.hook(namespace, token)
        earlier = await engine.store.runs.hook(namespace, hooks.dedupe_token(token, request_id))
        if earlier is not None:
            if earlier.ending != fingerprint:
                raise repeats.answered_otherwise(f"hook {token!r}")
            try:
                state, _ = await engine.apply(earlier.run, Inspect())
            except RunNotFound:
                raise HookClosed(f"hook {token!r} was answered, and its run deleted") from None
            return ResumeResponse(run_id=state.id)
        if hook is None:
            raise HookClosed(f"no hook has the token {token!r}: `retoma approvals` lists open ones")
        answer = hooks.Answer(
            hook.step, token, payload, caller.name, user, request_id, fingerprint, request.since
        )
        if (run_id := await self._answer(namespace, hook, answer)) is not None:
            return ResumeResponse(run_id=run_id)
        # Never passed on to a later hook with the same token: that is another question.
        latest = await engine.store.runs.hook(namespace, token)
        ending = latest.ending if latest is not None and latest[:2] == hook[:2] else hook.ending
        raise HookClosed(f"hook {token!r} {ending or 'is closed'}")

    async def earlier(self, caller: Caller, run_id: str, request_id: str) -> Event | None:
        """Return the answer that this request id gave to the run, or None if it gave none.

        The event has no payload if the run remembers only that the call was made.
        """
        authorise(caller, "Signal")
        engine, checks = self._engine, self._checks
        if not checks.optional_name(request_id, "the request id"):
            return None
        found = await engine.store.runs.find(caller.namespace, checks.name(run_id, "the run's id"))
        return None if found is None else await past_answers.given_by(engine, found.key, request_id)

    async def _answer(self, namespace: str, hook: Hook, answer: hooks.Answer) -> str | None:
        """Return the id of the run that has the answer, or None if the hook is closed."""
        try:
            to = await self._engine.apply(hook.run, hooks.Preview(answer))
            if not isinstance(to, Addressee):
                return to
            answer.since = to.since  # what is checked is for this hook, and for no later one
            await self._validating.answer(namespace, answer, to)
            return await self._engine.apply(hook.run, answer, size=answer.payload.ByteSize())
        except RunNotFound:
            return None

    def _send_of(self, caller: Caller, request: SignalRequest) -> signals.Send:
        key = self._checks.optional_name(request.key, "the signal's key")
        request_id = self._checks.optional_name(request.request_id, "the request id")
        dedupe_key = ""
        if key:
            dedupe_key = f"k:{key}"
        elif request_id and not request.since:  # an answer to one wait has dedupe keys of its own
            dedupe_key = repeats.dedupe_key_of(request_id)
        return signals.Send(
            self._checks.name(request.name, "the signal's name"),
            _payload_of(request),
            dedupe_key,
            caller.name,
            only_if_awaited=caller.role == APPROVER,
            since=request.since,
            request_id=request_id,
            key=key,
            refuse_repeat=request.refuse_repeat,
            require_same=request.require_same,
        )


def _payload_of(request: SignalRequest | ResumeRequest) -> Payload:
    return request.payload if request.HasField("payload") else wire.of_text("true")

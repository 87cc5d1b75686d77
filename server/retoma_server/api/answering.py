"""Signal and Resume: messages to a run's code."""

from collections.abc import Awaitable
from functools import partial
from secrets import token_hex

from retoma._errors import HookClosed, RunNotFound
from retoma.v1.history_pb2 import Empty
from retoma.v1.run_service_pb2 import (
    ResumeRequest,
    ResumeResponse,
    SignalRequest,
)
from retoma_server.api.caller import Caller
from retoma_server.api.checks import Checks
from retoma_server.api.roles import APPROVER
from retoma_server.api.schemas import fits
from retoma_server.api.starting import TRUE
from retoma_server.core import hooks, signals
from retoma_server.core.reading import Inspect
from retoma_server.engine.catalog import WORKFLOW
from retoma_server.engine.engine import Engine
from retoma_server.store.base import Found


class Answering:
    """Checks signals and answers to hooks, and stores them."""

    def __init__(self, engine: Engine, checks: Checks) -> None:
        self._engine = engine
        self._checks = checks

    async def signal(self, caller: Caller, request: SignalRequest) -> Empty:
        engine, checks = self._engine, self._checks
        engine.admit()
        key = checks.optional_name(request.key, "the signal's key")
        request_id = checks.optional_name(request.request_id, "the request id")
        payload = request.payload if request.HasField("payload") else TRUE
        receipt = f"k:{key}" if key else request_id and f"r:{request_id}"
        send = signals.Send(request.name, payload, receipt, caller.name)
        send.only_if_awaited = caller.role == APPROVER

        def accept(found: Found) -> Awaitable[None]:
            known = engine.catalog.get(caller.namespace, WORKFLOW, found.workflow)
            checks.signal(request.name, payload, known)
            return engine.apply(found.key, send, size=request.ByteSize())

        await engine.by_id(caller.namespace, checks.name(request.id, "the run's id"), accept)
        return Empty()

    async def resume(self, caller: Caller, request: ResumeRequest) -> ResumeResponse:
        engine, checks = self._engine, self._checks
        engine.admit()
        token = checks.name(request.token, "the hook's token")
        payload = request.payload if request.HasField("payload") else TRUE
        what = f"the answer to hook {token!r}"
        check = partial(fits, checks.parse(payload, what), what=what)
        user = checks.optional_name(request.on_behalf_of, "on_behalf_of")
        receipt = f"r:{checks.optional_name(request.request_id, 'the request id') or token_hex()}"
        hook = await engine.store.runs.hook(caller.namespace, token)
        if hook is None:
            raise HookClosed(f"no hook has the token {token!r}: `retoma approvals` lists open ones")
        answer = hooks.Answer(hook.step, token, payload, caller.name, user, receipt, check)
        answer.since = request.since
        try:
            if await engine.apply(hook.run, answer, size=request.ByteSize()):
                state, _ = await engine.apply(hook.run, Inspect())
                return ResumeResponse(run_id=state.id)
        except RunNotFound:
            pass
        # Never passed on to a later hook with the same token: that is another question.
        latest = await engine.store.runs.hook(caller.namespace, token)
        ending = latest.ending if latest is not None and latest[:2] == hook[:2] else hook.ending
        raise HookClosed(f"hook {token!r} {ending or 'is closed'}")

"""Serves the Cancel, Terminate, Retry and Result calls, which act on a run that exists."""

from collections.abc import Awaitable, Callable
from secrets import token_hex
from typing import TypeVar

from retoma.v1.history_pb2 import Empty
from retoma.v1.run_service_pb2 import (
    CancelRequest,
    RetryRequest,
    RetryResponse,
    RunOutcome,
    RunRequest,
)
from retoma_server.api import executions, waiting
from retoma_server.api.caller import Caller
from retoma_server.api.checks import Checks
from retoma_server.api.replies import keeps_reply
from retoma_server.api.roles import VIEWER
from retoma_server.core import repeats, steps
from retoma_server.core.attachments import HangUp
from retoma_server.core.cancel import Cancel
from retoma_server.engine import retrying
from retoma_server.engine.engine import Engine
from retoma_server.engine.terminating import terminate_tree
from retoma_server.store.base import Found

T = TypeVar("T")


class RunControl:
    """Stops or retries a run, or waits for its outcome, on a caller's behalf."""

    def __init__(self, engine: Engine, checks: Checks) -> None:
        self._engine = engine
        self._checks = checks

    async def result(self, caller: Caller, request: RunRequest) -> RunOutcome:
        engine = self._engine

        async def wait(latest: Found) -> RunOutcome:
            key = await executions.key_of(engine, caller.namespace, request, latest)
            return await waiting.outcome_for(engine, key, caller, request)

        return await self._on_run(caller, request.id, wait)

    async def hang_up(self, caller: Caller, request: RunRequest) -> Empty:
        if request.request_id and caller.role != VIEWER:  # a viewer is never attached
            leaving = HangUp(waiting.step_of(request.request_id))
            await self._on_run(caller, request.id, lambda it: self._engine.apply(it.key, leaving))
        return Empty()

    @keeps_reply(Empty)
    async def cancel(self, caller: Caller, request: CancelRequest) -> Empty:
        return await self._stop(caller, request, terminate=False)

    @keeps_reply(Empty)
    async def terminate(self, caller: Caller, request: CancelRequest) -> Empty:
        return await self._stop(caller, request, terminate=True)

    @keeps_reply(RetryResponse)
    async def retry(self, caller: Caller, request: RetryRequest) -> RetryResponse:
        engine, checks = self._engine, self._checks
        engine.admit()
        request_id = checks.optional_name(request.request_id, "the request id") or token_hex(12)
        time_limit = (
            checks.seconds(request.deadline, "the deadline")
            if request.HasField("deadline")
            else None
        )
        budget = checks.budget(request.budget) if request.HasField("budget") else None
        dedupe_key = repeats.lasting(f"t:{request_id}")
        order = retrying.Order(dedupe_key, caller.name, request.step, time_limit, budget)
        found = await engine.find(caller.namespace, checks.name(request.id, "the run's id"))
        return RetryResponse(retried=await retrying.retry(engine, found.key, order))

    async def _stop(self, caller: Caller, request: CancelRequest, *, terminate: bool) -> Empty:
        why = steps.stop_by(
            caller.name, request.id, self._checks.reason(request.reason), terminate=terminate
        )

        def stop(found: Found) -> Awaitable[None]:
            if terminate:
                return terminate_tree(self._engine, caller.namespace, found.key, why)
            return self._engine.apply(found.key, Cancel(why))

        await self._on_run(caller, request.id, stop)
        return Empty()

    def _on_run(
        self, caller: Caller, run_id: str, act: Callable[[Found], Awaitable[T]]
    ) -> Awaitable[T]:
        return self._engine.by_id(caller.namespace, self._checks.name(run_id, "the run's id"), act)

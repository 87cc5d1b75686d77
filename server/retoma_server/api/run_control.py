"""Serves the Cancel, Terminate and Result calls, which act on a run that exists."""

from collections.abc import Awaitable, Callable
from typing import TypeVar

from retoma._shared.errors import InvalidArgument
from retoma.v1.history_pb2 import REASON_TERMINATED, Empty
from retoma.v1.run_service_pb2 import (
    CancelRequest,
    RunOutcome,
    RunRequest,
)
from retoma_server.api import waiting
from retoma_server.api.caller import Caller
from retoma_server.api.checks import Checks
from retoma_server.api.replies import keeps_reply
from retoma_server.api.terminating import terminate_tree
from retoma_server.core import steps
from retoma_server.core.cancel import Cancel
from retoma_server.engine.engine import Engine
from retoma_server.store.base import Found

T = TypeVar("T")

_LONGEST_REASON = 2000


class RunControl:
    """Stops a run, or waits for its outcome, on a caller's behalf."""

    def __init__(self, engine: Engine, checks: Checks) -> None:
        self._engine = engine
        self._checks = checks

    async def result(self, caller: Caller, request: RunRequest) -> RunOutcome:
        engine = self._engine

        def wait(found: Found) -> Awaitable[RunOutcome]:
            return waiting.outcome_for(engine, found.key, caller, request)

        return await self._on_run(caller, request.id, wait)

    @keeps_reply(Empty)
    async def cancel(self, caller: Caller, request: CancelRequest) -> Empty:
        return await self._stop(caller, request, terminate=False)

    @keeps_reply(Empty)
    async def terminate(self, caller: Caller, request: CancelRequest) -> Empty:
        return await self._stop(caller, request, terminate=True)

    async def _stop(self, caller: Caller, request: CancelRequest, *, terminate: bool) -> Empty:
        if len(request.reason) > _LONGEST_REASON:
            raise InvalidArgument(
                f"the reason has {len(request.reason):,} characters, "
                f"and the limit is {_LONGEST_REASON:,}"
            )
        message = f"run {request.id!r} was {'terminated' if terminate else 'cancelled'}"
        message += (caller.name and f" by {caller.name}") + (
            request.reason and f": {request.reason}"
        )
        why = steps.cancellation(message, request.id, caller.name)
        if terminate:
            why.reason = REASON_TERMINATED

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

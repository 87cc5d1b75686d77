"""Serves the Query call, which reads a run's state through a worker that has its code."""

import asyncio
from time import monotonic

from retoma._shared.errors import QueryFailed, Unavailable
from retoma.v1.history_pb2 import STATUS_BLOCKED
from retoma.v1.run_service_pb2 import QueryRequest, QueryResponse
from retoma.v1.storage_pb2 import RunState
from retoma.v1.worker_service_pb2 import Activation, Question
from retoma_server.api.caller import Caller
from retoma_server.api.checks import Checks
from retoma_server.core import lanes, suspects
from retoma_server.core.lanes import LaneKind
from retoma_server.core.reading import Backlog
from retoma_server.engine.engine import Engine

_PATIENCE = 20.0
_LOOK_AGAIN_AFTER = 0.1


def _unanswered(state: RunState) -> QueryFailed:
    return QueryFailed(
        f"no worker answered within {_PATIENCE:.0f}s: check that one has workflow "
        f"{state.workflow} on queue {state.queue!r}"
    )


class Queries:
    """Brings a query to a worker, together with the inputs that the run has not read yet."""

    def __init__(self, engine: Engine, checks: Checks) -> None:
        self._engine = engine
        self._checks = checks

    async def query(self, caller: Caller, request: QueryRequest) -> QueryResponse:
        engine, checks = self._engine, self._checks
        engine.admit()
        found = await engine.find(caller.namespace, checks.name(request.id, "the run's id"))
        name = checks.name(request.name, "the query's name")
        if request.HasField("argument"):
            await checks.any_payload(request.argument, f"the argument of query {name!r}")
        give_up_at = monotonic() + _PATIENCE
        while True:
            state, where = await self._caught_up(found.key)
            if suspects.is_suspect(state) and state.status == STATUS_BLOCKED:
                raise QueryFailed(
                    f"run {state.id!r} is blocked because its code kills workers, which a query "
                    "would run again: deploy a fix first"
                )
            question = Question(name=name, state=where, holder=state.holder)
            if request.HasField("argument"):
                question.argument.CopyFrom(request.argument)
            lane = lanes.of_code(LaneKind.TURN, state)
            answer = await engine.query_relay.ask(caller.namespace, question, lane, _PATIENCE)
            if answer is None:
                raise _unanswered(state)
            # The unread inputs make the run continue as new, and its next history has the answer.
            if answer.error.type != Unavailable.__name__ or monotonic() > give_up_at:
                break
            await asyncio.sleep(_LOOK_AGAIN_AFTER)
        if answer.HasField("error"):
            raise QueryFailed(answer.error.message)
        return QueryResponse(result=answer.result)

    async def _caught_up(self, key: bytes) -> tuple[RunState, Activation]:
        """Return where the run stands, with all that it has accepted so far and not read.

        A backlog too large for one question is first left to the run's own turns.
        """
        engine, wanted, consumed, give_up_at = self._engine, Backlog(), -1, 0.0
        while True:
            backlog = await engine.apply(key, wanted)
            state = backlog.state
            if backlog.where is not None:
                return state, backlog.where
            if backlog.stalled:
                raise QueryFailed(
                    f"run {state.id!r} is blocked or has not begun, and has {state.inbox_bytes:,} "
                    "bytes of unread input, which is too much for a query: ask once it is running"
                )
            if state.consumed != consumed:
                consumed, give_up_at = state.consumed, monotonic() + _PATIENCE
            elif monotonic() > give_up_at:
                raise _unanswered(state)
            if wanted.accepted is None or wanted.generation != state.generation:
                wanted = Backlog(state.accepted, state.generation)
            engine.check_staying()
            await asyncio.sleep(_LOOK_AGAIN_AFTER)

"""Query: a question put to a worker that has the run's code."""

import asyncio
from secrets import token_hex

from retoma._errors import QueryFailed
from retoma.v1.run_service_pb2 import QueryRequest, QueryResponse
from retoma.v1.worker_service_pb2 import Answer, Question
from retoma_server.api.caller import Caller
from retoma_server.api.checks import Checks
from retoma_server.core import lanes
from retoma_server.core.placement import Snapshot
from retoma_server.core.reading import Inspect
from retoma_server.engine.engine import Engine

_PATIENCE = 20.0
_ASK_AGAIN_AFTER = 2.0


class Queries:
    def __init__(self, engine: Engine, checks: Checks) -> None:
        self._engine = engine
        self._checks = checks
        self._open: dict[tuple[str, str], asyncio.Future[Answer]] = {}

    async def query(self, caller: Caller, request: QueryRequest) -> QueryResponse:
        engine, checks = self._engine, self._checks
        engine.admit()
        found = await engine.find(caller.namespace, checks.name(request.id, "the run's id"))
        (state, _), snapshot = await asyncio.gather(
            engine.apply(found.key, Inspect()), engine.apply(found.key, Snapshot())
        )
        name = checks.name(request.name, "the query's name")
        question = Question(id=token_hex(16), name=name, state=snapshot)
        lane = lanes.of_code(lanes.TURN, state)
        asking = caller.namespace, question.id
        answered = self._open[asking] = asyncio.get_running_loop().create_future()
        try:
            async with asyncio.timeout(_PATIENCE):
                while not answered.done():
                    asked = self._ask(question, lane, state.holder)
                    await asyncio.wait([answered], timeout=_ASK_AGAIN_AFTER if asked else 0.1)
        except TimeoutError:
            raise QueryFailed(
                f"no worker answered within {_PATIENCE:.0f}s: check that one has workflow "
                f"{state.workflow} on queue {state.queue!r}"
            ) from None
        finally:
            del self._open[asking]
        answer = answered.result()
        if answer.HasField("error"):
            raise QueryFailed(answer.error.message)
        return QueryResponse(result=answer.result)

    def answered(self, caller: Caller, answer: Answer) -> None:
        future = self._open.get((caller.namespace, answer.id))
        if future is not None and not future.done():
            future.set_result(answer)

    def _ask(self, question: Question, lane: str, holder: str) -> bool:
        sessions = self._engine.dispatcher.serving(lane)
        if sessions:
            next((s for s in sessions if s.id == holder), sessions[0]).post(question)
        return bool(sessions)

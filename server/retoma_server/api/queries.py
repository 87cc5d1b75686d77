"""Query: a question put to a worker that has the run's code.

If no such worker polls this server, the question is posted in the store for the others to relay.
"""

import asyncio
from secrets import token_hex
from time import monotonic

from retoma._errors import QueryFailed
from retoma.v1.run_service_pb2 import QueryRequest, QueryResponse
from retoma.v1.storage_pb2 import Hints
from retoma.v1.worker_service_pb2 import Answer, Question
from retoma_server.api.caller import Caller
from retoma_server.api.checks import Checks
from retoma_server.core import lanes
from retoma_server.core.placement import Snapshot
from retoma_server.core.reading import Inspect
from retoma_server.engine.engine import Engine

_PATIENCE = 20.0
_ASK_AGAIN_AFTER = 2.0
_LOOK_AGAIN_AFTER = 0.1


def _name(caller: Caller, question: str) -> str:
    """Only a worker of the asker's namespace can answer."""
    return f"{caller.namespace}/{question}"


class Queries:
    def __init__(self, engine: Engine, checks: Checks) -> None:
        self._engine = engine
        self._checks = checks
        self._open: dict[str, asyncio.Future[Answer]] = {}
        # The open questions that are in the store.
        self._posted: set[str] = set()
        self._relay_soon = engine.tasks.when(self._relay)
        self._collect_soon = engine.tasks.when(self._collect)
        engine.on_hints.append(self._hear)
        engine.on_deaf.append(self._relay_soon)

    async def query(self, caller: Caller, request: QueryRequest) -> QueryResponse:
        engine, checks = self._engine, self._checks
        engine.admit()
        found = await engine.find(caller.namespace, checks.name(request.id, "the run's id"))
        (state, _), snapshot = await asyncio.gather(
            engine.apply(found.key, Inspect()), engine.apply(found.key, Snapshot())
        )
        name = checks.name(request.name, "the query's name")
        question = Question(id=token_hex(16), name=name, state=snapshot, holder=state.holder)
        lane = lanes.of_code(lanes.TURN, state)
        asking = _name(caller, question.id)
        answered = self._open[asking] = asyncio.get_running_loop().create_future()
        try:
            async with asyncio.timeout(_PATIENCE):
                await self._keep_asking(asking, question, lane)
        except TimeoutError:
            raise QueryFailed(
                f"no worker answered within {_PATIENCE:.0f}s: check that one has workflow "
                f"{state.workflow} on queue {state.queue!r}"
            ) from None
        finally:
            del self._open[asking]
            if asking in self._posted:
                self._posted.remove(asking)
                engine.tasks.spawn(engine.store.questions.forget(asking, 2 * _PATIENCE))
        answer = answered.result()
        if answer.HasField("error"):
            raise QueryFailed(answer.error.message)
        return QueryResponse(result=answer.result)

    def answered(self, caller: Caller, answer: Answer) -> None:
        future = self._open.get(name := _name(caller, answer.id))
        if future is not None and not future.done():
            future.set_result(answer)
        elif future is None and self._engine.directory.peers:
            self._engine.tasks.spawn(self._pass_back(name, answer))

    async def _keep_asking(self, name: str, question: Question, lane: str) -> None:
        engine, answered, ask_at = self._engine, self._open[name], 0.0
        while not answered.done():
            engine.check_staying()
            if monotonic() >= ask_at:
                asked = self._ask(question, lane)
                # After a first try too: a worker that fails over answers to another server.
                if engine.directory.peers and (ask_at or not asked):
                    self._posted.add(name)
                    await engine.store.questions.post(name, lane, question.SerializeToString())
                    engine.hints.send(Hints(asked=True))
                    asked = True
                if asked:
                    ask_at = monotonic() + _ASK_AGAIN_AFTER
            await asyncio.wait([answered], timeout=_LOOK_AGAIN_AFTER)
            if name in self._posted and not answered.done():
                self._collect_soon()

    def _hear(self, hints: Hints) -> None:
        if hints.asked:
            self._relay_soon()
        if hints.answered:
            self._collect_soon()

    async def _relay(self) -> None:
        """Put other servers' questions to the workers that poll here."""
        sessions = self._engine.dispatcher.sessions.values()
        served = {lane for session in sessions if session.usable for lane in session.lanes}
        if served := {lane for lane in served if lane.startswith(lanes.TURN)}:
            for lane, body in await self._engine.store.questions.take(served):
                question = Question.FromString(body)
                self._ask(question, lane)

    async def _pass_back(self, name: str, answer: Answer) -> None:
        await self._engine.store.questions.answer(name, answer.SerializeToString())
        self._engine.hints.send(Hints(answered=True))

    async def _collect(self) -> None:
        if self._posted:
            answers = await self._engine.store.questions.answers(set(self._posted))
            for name, body in answers.items():
                if name in self._open and not self._open[name].done():
                    self._open[name].set_result(Answer.FromString(body))

    def _ask(self, question: Question, lane: str) -> bool:
        sessions = self._engine.dispatcher.serving(lane)
        if sessions:
            next((s for s in sessions if s.id == question.holder), sessions[0]).post(question)
        return bool(sessions)

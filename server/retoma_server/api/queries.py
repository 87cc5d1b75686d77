"""Query: a question put to a worker that has the run's code.

If no such worker polls this server, the question is posted in the store for the others to relay.
"""

import asyncio
from contextlib import suppress
from secrets import token_hex
from time import monotonic

from retoma._shared.errors import QueryFailed, Unavailable
from retoma.v1.run_service_pb2 import QueryRequest, QueryResponse
from retoma.v1.storage_pb2 import Hints, RunState
from retoma.v1.worker_service_pb2 import Activation, Answer, Question
from retoma_server.api.caller import Caller
from retoma_server.api.checks import Checks
from retoma_server.core import lanes
from retoma_server.core.reading import Backlog
from retoma_server.engine.engine import Engine

_PATIENCE = 20.0
_ASK_AGAIN_AFTER = 2.0
_VALIDATE_AGAIN_AFTER = 0.7
_LOOK_AGAIN_AFTER = 0.1


def _name(namespace: str, question: str) -> str:
    """Only a worker of the asker's namespace can answer."""
    return f"{namespace}/{question}"


def _unanswered(state: RunState) -> QueryFailed:
    return QueryFailed(
        f"no worker answered within {_PATIENCE:.0f}s: check that one has workflow "
        f"{state.workflow} on queue {state.queue!r}"
    )


class Queries:
    """Puts queries and validations to workers, and brings their answers back."""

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
        name = checks.name(request.name, "the query's name")
        give_up_at = monotonic() + _PATIENCE
        while True:
            state, where = await self._caught_up(found.key)
            question = Question(name=name, state=where, holder=state.holder)
            lane = lanes.of_code(lanes.TURN, state)
            if (answer := await self.ask(caller.namespace, question, lane, _PATIENCE)) is None:
                raise _unanswered(state)
            # The unread inputs make the run continue as new, and its next history has the answer.
            if answer.error.type != Unavailable.__name__ or monotonic() > give_up_at:
                break
            await asyncio.sleep(_LOOK_AGAIN_AFTER)
        if answer.HasField("error"):
            raise QueryFailed(answer.error.message)
        return QueryResponse(result=answer.result)

    async def ask(
        self, namespace: str, question: Question, lane: str, patience: float
    ) -> Answer | None:
        """Put a question to a worker of the lane. Returns None if none has answered in time."""
        engine = self._engine
        question.id = token_hex(16)
        asking = _name(namespace, question.id)
        answered = self._open[asking] = asyncio.get_running_loop().create_future()
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(patience):
                    await self._keep_asking(asking, question, lane)
        finally:
            del self._open[asking]
            if asking in self._posted:
                self._posted.remove(asking)
                engine.tasks.spawn(engine.store.questions.forget(asking, 2 * _PATIENCE))
        return answered.result() if answered.done() else None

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

    def answered(self, caller: Caller, answer: Answer) -> None:
        future = self._open.get(name := _name(caller.namespace, answer.id))
        if future is not None and not future.done():
            future.set_result(answer)
        elif future is None and self._engine.directory.peers:
            self._engine.tasks.spawn(self._pass_back(name, answer))

    async def _keep_asking(self, name: str, question: Question, lane: str) -> None:
        engine, answered, ask_at = self._engine, self._open[name], 0.0
        pause = _VALIDATE_AGAIN_AFTER if question.HasField("validation") else _ASK_AGAIN_AFTER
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
                    ask_at = monotonic() + pause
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
        sessions, workers = self._engine.dispatcher.serving(lane), self._engine.directory.workers
        if question.HasField("validation"):  # which a 0.1.0 worker would take for a query
            sessions = [s for s in sessions if s.id in workers and workers[s.id].info.protocol]
        if sessions:
            next((s for s in sessions if s.id == question.holder), sessions[0]).post(question)
        return bool(sessions)

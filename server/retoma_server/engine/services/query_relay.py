"""Puts a query or a validation to a worker, whichever server that worker polls.

If no fitting worker polls this server, the question is posted in the store for the others to relay.
"""

import asyncio
from contextlib import suppress
from secrets import token_hex
from time import monotonic

from retoma.v1.storage_pb2 import Hints
from retoma.v1.worker_service_pb2 import Answer, Question
from retoma_server.core import lanes
from retoma_server.core.lanes import LaneKind
from retoma_server.engine.runtime import Runtime
from retoma_server.engine.service import Occasion, Service

_ASK_AGAIN_AFTER = 2.0
_VALIDATE_AGAIN_AFTER = 0.7
_LOOK_AGAIN_AFTER = 0.1
# No asker waits this long, so an older question was left by a server that died.
_STALE_AFTER = 40.0


def _name(namespace: str, question: str) -> str:
    """Prefix a question's id with its namespace, so that no other's worker can answer it."""
    return f"{namespace}/{question}"


class QueryRelay(Service):
    """Sends questions to workers, and brings their answers back."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._open: dict[str, asyncio.Future[Answer]] = {}
        # The open questions that are in the store.
        self._posted: set[str] = set()

    def start(self) -> None:
        self._relay_soon = self._runtime.tasks.when(self._relay)
        self._collect_soon = self._runtime.tasks.when(self._collect)

    def rescan(self, occasion: Occasion) -> None:
        if occasion is Occasion.POLL_FALLBACK:
            self._relay_soon()

    async def ask(
        self, namespace: str, question: Question, lane: str, patience: float
    ) -> Answer | None:
        """Put a question to a worker of the lane. Returns None if none has answered in time."""
        runtime = self._runtime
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
                runtime.tasks.spawn(runtime.store.query_relay.forget(asking, _STALE_AFTER))
        return answered.result() if answered.done() else None

    def answered(self, namespace: str, answer: Answer) -> None:
        future = self._open.get(name := _name(namespace, answer.id))
        if future is not None and not future.done():
            future.set_result(answer)
        elif future is None and self._runtime.membership.peers:
            self._runtime.tasks.spawn(self._pass_back(name, answer))

    async def _keep_asking(self, name: str, question: Question, lane: str) -> None:
        runtime, answered, ask_at = self._runtime, self._open[name], 0.0
        pause = _VALIDATE_AGAIN_AFTER if question.HasField("validation") else _ASK_AGAIN_AFTER
        while not answered.done():
            runtime.check_staying()
            if monotonic() >= ask_at:
                asked = self._ask(question, lane)
                # After a first try too: a worker that fails over answers to another server.
                if runtime.membership.peers and (ask_at or not asked):
                    self._posted.add(name)
                    await runtime.store.query_relay.post(name, lane, question.SerializeToString())
                    runtime.hints.send(Hints(asked=True))
                    asked = True
                if asked:
                    ask_at = monotonic() + pause
            await asyncio.wait([answered], timeout=_LOOK_AGAIN_AFTER)
            if name in self._posted and not answered.done():
                self._collect_soon()

    def on_hint(self, hints: Hints) -> None:
        if hints.asked:
            self._relay_soon()
        if hints.answered:
            self._collect_soon()

    async def _relay(self) -> None:
        """Put other servers' questions to the workers that poll here."""
        sessions = self._runtime.dispatcher.sessions.values()
        served = {lane for session in sessions if session.usable for lane in session.lanes}
        if served := {lane for lane in served if lanes.kind_of(lane) is LaneKind.TURN}:
            for lane, body in await self._runtime.store.query_relay.take(served):
                question = Question.FromString(body)
                self._ask(question, lane)

    async def _pass_back(self, name: str, answer: Answer) -> None:
        await self._runtime.store.query_relay.answer(name, answer.SerializeToString())
        self._runtime.hints.send(Hints(answered=True))

    async def _collect(self) -> None:
        if self._posted:
            answers = await self._runtime.store.query_relay.answers(set(self._posted))
            for name, body in answers.items():
                if name in self._open and not self._open[name].done():
                    self._open[name].set_result(Answer.FromString(body))

    def _ask(self, question: Question, lane: str) -> bool:
        sessions, workers = self._runtime.dispatcher.serving(lane), self._runtime.membership.workers
        if question.HasField("validation"):  # which a 0.1.0 worker would take for a query
            sessions = [s for s in sessions if s.id in workers and workers[s.id].info.protocol]
        if sessions:
            next((s for s in sessions if s.id == question.holder), sessions[0]).post(question)
        return bool(sessions)

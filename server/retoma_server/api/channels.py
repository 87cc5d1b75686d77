"""The server's end of the two streams: a worker's reports, and a client's calls."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from functools import partial
from typing import Any, Generic, TypeVar

from google.protobuf.message import DecodeError

from retoma._errors import InvalidArgument, RetomaError, RunNotFound, Unavailable
from retoma._failures import error_message
from retoma._methods import METHODS
from retoma.v1.run_service_pb2 import Calls, Replies
from retoma.v1.worker_service_pb2 import Answer, Delivery, Receipts, Reports
from retoma_server.api.caller import Caller
from retoma_server.core.activities import ReportChunks, ReportOutcome
from retoma_server.core.decision import Command
from retoma_server.core.run import TURN
from retoma_server.core.turns import ReportTurn
from retoma_server.engine.engine import Engine
from retoma_server.engine.jobs import Job
from retoma_server.engine.sessions import Mail, Session, put_in
from retoma_server.engine.tasks import log
from retoma_server.store.errors import Aborted

M = TypeVar("M")

_MESSAGE_BYTES = 16 * 1024 * 1024


class Channel(Generic[M]):
    """Gathers what is to be sent while the last message is on its way."""

    def __init__(self, empty: Callable[[], M]) -> None:
        self._empty = empty
        self._messages: deque[M] = deque()
        self._size = 0
        self._ready = asyncio.Event()

    def take(self, caller: Caller, message: Any) -> None:
        raise NotImplementedError

    def close(self) -> None:
        """The other end has gone."""

    async def next(self) -> M:
        while not self._messages:
            self._ready.clear()
            await self._ready.wait()
        return self._messages.popleft()

    def _outgoing(self, size: int = 0) -> M:
        if not self._messages or self._size > _MESSAGE_BYTES:
            self._messages.append(self._empty())
            self._size = 0
            self._ready.set()
        self._size += size
        return self._messages[-1]


class ReportChannel(Channel[Receipts]):
    def __init__(self, engine: Engine, answered: Callable[[Caller, Answer], None]) -> None:
        super().__init__(Receipts)
        self._engine = engine
        self._answered = answered
        self._session: Session | None = None

    def take(self, caller: Caller, message: Reports) -> None:
        engine, worker = self._engine, message.worker
        session = engine.dispatcher.sessions.get(worker)
        if session is not None and session.namespace != caller.namespace:
            session = None
        if session is not self._session:
            self.close()
            self._session = session
            if session is not None:
                session.with_receipts = self._post
        reply = worker, self._delivery
        size = message.ByteSize()
        large = size > engine.limits.payload_bytes
        size //= max(1, len(message.reports))
        for report in message.reports:
            command: Command[bool]
            key = report.run
            match report.WhichOneof("body"):
                case "turn":
                    command = ReportTurn(worker, report.id, report.turn, large)
                    ended = [TURN, *[event.step for event in command.listed if event.claim]]
                case "outcome":
                    command, ended = ReportOutcome(report.outcome), [report.outcome.step]
                case "emission":
                    command, ended = ReportChunks(report.emission), []
                case _:
                    self._answered(caller, report.answer)
                    self._outgoing().accepted.append(report.id)
                    continue
            # Freed first, so that the same commit can fill the room again.
            for step in ended if session is not None else ():
                session.release(key, step)  # type: ignore[union-attr]
            done = partial(self._done, report.id, size)
            engine.committer.submit(Job(key, command, done, caller.namespace, size, reply))

    def close(self) -> None:
        if self._session is not None and self._session.with_receipts == self._post:
            self._session.with_receipts = None

    async def next(self) -> Receipts:
        receipts = await super().next()
        receipts.delivery.now = self._engine.clock.now()
        return receipts

    def _post(self, mail: Mail) -> None:
        put_in(self._outgoing(mail.ByteSize()).delivery, mail)

    def _delivery(self) -> Delivery:
        return self._outgoing().delivery

    def _done(self, report: int, size: int, result: object) -> None:
        receipts = self._outgoing(size)
        if result is True:
            receipts.accepted.append(report)
        elif result is False or isinstance(result, RunNotFound):
            receipts.refused.append(report)
        else:
            receipts.retry.append(report)


class CallChannel(Channel[Replies]):
    def __init__(self, engine: Engine, call: Callable[[str, Caller, Any], Any]) -> None:
        super().__init__(Replies)
        self._engine = engine
        self._call = call
        self._running: dict[int, asyncio.Task[None]] = {}
        # The calls that stream back, and wait to be asked for their next page.
        self._paused: dict[int, asyncio.Future[None]] = {}

    def take(self, caller: Caller, message: Calls) -> None:
        self._engine.check_connected()  # only the stream's end sends a client to another server
        create_task = asyncio.get_running_loop().create_task
        for call in message.calls:
            if call.more:
                if (paused := self._paused.get(call.id)) is not None and not paused.done():
                    paused.set_result(None)
                continue
            if (earlier := self._running.pop(call.id, None)) is not None:
                earlier.cancel()
            if call.method:
                self._running[call.id] = create_task(
                    self._serve(call.id, call.method, caller, call.request)
                )

    def close(self) -> None:
        for task in self._running.values():
            task.cancel()

    async def _serve(self, number: int, name: str, caller: Caller, request: bytes) -> None:
        try:
            if (method := METHODS.get(name)) is None or method.streams_in:
                raise InvalidArgument(f"this server has no method {name!r:.80}: upgrade it")
            answer = self._call(name, caller, method.request.FromString(request))
            if method.streams_back:
                await self._page_through(number, answer)
            else:
                self._reply(number, await answer)
        except Exception as error:
            self._outgoing().replies.add(id=number, error=error_message(as_refusal(error)))
        self._running.pop(number, None)

    async def _page_through(self, number: int, pages: AsyncGenerator[Any, None]) -> None:
        """A page at a time, so that a slow reader costs no memory and holds up no other call."""
        async with aclosing(pages):
            async for page in pages:
                self._reply(number, page)
                paused = self._paused[number] = asyncio.get_running_loop().create_future()
                try:
                    await paused
                finally:
                    if self._paused.get(number) is paused:
                        del self._paused[number]

    def _reply(self, number: int, message: Any) -> None:
        response = message.SerializeToString()
        self._outgoing(len(response)).replies.add(id=number, response=response)


def as_refusal(error: Exception) -> RetomaError:
    """What to tell a caller. Our own faults go to the log, not to the caller."""
    if isinstance(error, Aborted):
        return Unavailable(f"{error}: try again shortly")  # the class that clients know to repeat
    if isinstance(error, RetomaError):
        return error
    if isinstance(error, DecodeError):
        return InvalidArgument("the request is not the method's protobuf message")
    log.error("a call failed", exc_info=error)
    return RetomaError("the server failed on this request: see its log")

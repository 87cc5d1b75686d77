"""Implements the server's end of two-way streams, including the one for a client's calls."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from dataclasses import replace
from typing import Any, Generic, TypeVar

from google.protobuf.message import DecodeError

from retoma._payloads.failures import error_message
from retoma._shared.errors import InvalidArgument, RetomaError, Unavailable
from retoma._shared.methods import METHODS, PING
from retoma._shared.sizes import LARGE
from retoma.v1.run_service_pb2 import Calls, Replies
from retoma_server.api.caller import HUNG_UP, Caller
from retoma_server.api.intake import Intake
from retoma_server.engine.engine import Engine
from retoma_server.engine.tasks import log
from retoma_server.store.errors import Aborted

M = TypeVar("M")

_MESSAGE_BYTES = 4 * 1024 * 1024


class Channel(Generic[M]):
    """Gathers what is to be sent while the last message is on its way."""

    def __init__(self, empty: Callable[[], M], source: str) -> None:
        # What the `Intake` counts its requests under.
        self.source = source
        self._empty = empty
        self._messages: deque[M] = deque()
        self._size = 0
        self._ready = asyncio.Event()
        self._failure: RetomaError | None = None

    def take(self, caller: Caller, message: Any, size: int = 0) -> None:
        """Act on a message from the other end. `size` is its length, if that is known."""
        raise NotImplementedError

    def close(self) -> None:
        """Clean up once the other end has gone."""

    async def next(self) -> M:
        """Return the next message to send, or raise the error that is to end the stream."""
        while not self._messages:
            if self._failure is not None:
                raise self._failure
            self._ready.clear()
            await self._ready.wait()
        return self._messages.popleft()

    def _fail(self, error: Exception) -> None:
        self._failure = as_refusal(error)
        self._ready.set()

    def _outgoing(self, size: int = 0) -> M:
        if not self._messages or self._size > _MESSAGE_BYTES:
            self._messages.append(self._empty())
            self._size = 0
            self._ready.set()
        self._size += size
        return self._messages[-1]


class CallChannel(Channel[Replies]):
    """Serves the many calls that a client makes at once over one Session stream."""

    def __init__(
        self,
        engine: Engine,
        call: Callable[[str, Caller, Any], Any],
        intake: Intake,
        namespace: str,
    ) -> None:
        super().__init__(Replies, namespace)
        self._intake = intake
        self._engine = engine
        self._call = call
        self._running: dict[int, asyncio.Task[None]] = {}
        # The calls that stream back, and wait to be asked for their next page.
        self._paused: dict[int, asyncio.Future[None]] = {}

    def take(self, caller: Caller, message: Calls, size: int = 0) -> None:
        self._engine.check_connected()  # only the stream's end sends a client to another server
        create_task = asyncio.get_running_loop().create_task
        for call in message.calls:
            if call.more:
                if (paused := self._paused.get(call.id)) is not None and not paused.done():
                    paused.set_result(None)
                continue
            if (earlier := self._running.pop(call.id, None)) is not None:
                earlier.cancel(HUNG_UP)
            if call.method == PING:
                self._outgoing().replies.add(id=call.id)
            if call.method in ("", PING):
                continue
            if len(request := call.request) < LARGE:
                task = create_task(self._serve(call.id, call.method, caller, request))
            else:
                let_go = self._intake.hold(self.source, len(request))
                heavy = replace(caller, let_go=let_go)
                task = create_task(self._serve(call.id, call.method, heavy, request))
                task.add_done_callback(lambda _, let_go=let_go: let_go())  # type: ignore[misc]
            self._running[call.id] = task

    def close(self) -> None:
        for task in self._running.values():
            task.cancel()

    async def next(self) -> Replies:
        replies = await super().next()
        if self._engine.dispatcher.are_workers_elsewhere(self.source):
            replies.workers_are_elsewhere = True
        return replies

    async def _serve(self, number: int, name: str, caller: Caller, request: bytes) -> None:
        try:
            if (method := METHODS.get(name)) is None or method.streams_in:
                raise InvalidArgument(f"this server has no method {name!r:.80}: upgrade it")
            answer = self._call(name, caller, method.request.FromString(request))
            del request
            if method.streams_back:
                await self._page_through(number, answer)
            else:
                self._reply(number, await answer)
        except Exception as error:
            self._outgoing().replies.add(id=number, error=error_message(as_refusal(error)))
        self._running.pop(number, None)

    async def _page_through(self, number: int, pages: AsyncGenerator[Any, None]) -> None:
        """Send one page at a time, so a slow reader costs no memory and delays no other call."""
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
    """Turn an exception into the error that a caller sees. Our own faults go only to the log."""
    if isinstance(error, Aborted):
        return Unavailable(f"{error}: try again shortly")  # the class that clients know to repeat
    if isinstance(error, RetomaError):
        return error
    if isinstance(error, DecodeError):
        return InvalidArgument("the request is not the method's protobuf message")
    log.error("a call failed", exc_info=error)
    return RetomaError("the server failed on this request: see its log")

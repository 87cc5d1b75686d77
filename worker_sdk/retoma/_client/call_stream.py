"""Carries many calls at once over one `Session` stream."""

import asyncio
import itertools
from collections.abc import AsyncGenerator
from contextlib import suppress

from retoma._client.allowance import Allowance
from retoma._client.grpc_errors import StreamCut
from retoma._client.transport import Transport
from retoma._payloads.codec import MAX_PAYLOAD_BYTES
from retoma._payloads.failures import refusal
from retoma._shared.errors import PayloadTooLarge, RetomaError, Unavailable
from retoma._shared.methods import PING
from retoma.v1.run_service_pb2 import Calls

# About what a call adds to its request.
_CALL_BYTES = 24
# A retired stream stays open this long, to deliver its last hang-ups.
_LINGER = 1.0
# While calls wait, a server that has said nothing for this long is asked, and gets as long again.
PING_AFTER = 10.0
# It gets this many times as long while the question still waits behind a large call.
_WHILE_SENDING = 6
_MESSAGE_BYTES = 4 * 1024 * 1024
# A server ends the stream, and every call on it, at a message that is much larger.
_LARGEST_CALL = max(128 * 1024 * 1024, 2 * MAX_PAYLOAD_BYTES)
# The callers of these may keep a run alive, and have only a moment to come back in after a cut.
_ATTACHING = ("Execute", "Result", "Stream", "Update", "ReplyResult", "ReplyStream")

# A call's number, its method, its request, and whether it asks for another page.
_Outgoing = tuple[int, str, bytes, bool]


class WentSilent(Unavailable):
    """A server has answered on a stream, and then stopped. The link may only be slow."""


class CallStream:
    """Carries calls over one `Session` stream. When the stream ends, every call on it fails."""

    def __init__(self, transport: Transport, allowance: Allowance) -> None:
        self.loop = asyncio.get_running_loop()
        self.ended = self.was_cut = False
        # What its server last said.
        self.workers_are_elsewhere = False
        # The bytes of all its requests.
        self.carried = 0
        self._allowance = allowance
        # While the server may not have heard of a hang-up, a number that only later calls exceed.
        self._hung_up_at = 0
        self._is_retired = False
        self._readers = 0
        self._duplex = transport.duplex("Session")
        self._numbers = itertools.count(1)
        self._waiting: dict[int, asyncio.Future[bytes]] = {}
        self._outgoing: list[_Outgoing] = []
        self._ready = asyncio.Event()
        self._messages_heard = 0
        # After a silence, a stream begins with a ping, and other calls wait for its answer. That
        # tells a slow link from a frozen server, and lets the link clear of what was on its way.
        self._held_back: dict[int, _Outgoing] | None = {} if allowance.factor > 1 else None
        self._tasks = [self.loop.create_task(it()) for it in (self._read, self._write, self._watch)]

    async def call(self, method: str, request: bytes) -> bytes:
        if len(request) > _LARGEST_CALL:
            raise PayloadTooLarge(
                f"the call's payloads are {len(request):,} bytes together, over the limit of "
                f"{_LARGEST_CALL:,}: store them elsewhere and pass references"
            )
        number = next(self._numbers)
        reply: asyncio.Future[bytes] = self.loop.create_future()
        self._waiting[number] = reply
        self._send(number, method, request)
        try:
            return await reply
        finally:
            if self._waiting.pop(number, None) is not None:
                self._hang_up(number)
            self._end_if_done()

    async def stream(self, method: str, request: bytes) -> AsyncGenerator[bytes, None]:
        """Yield a call's pages until the caller stops.

        A page is asked for once the last one has been used.
        """
        number, more = next(self._numbers), False
        self._readers += 1
        try:
            while not self.ended:
                reply = self._waiting[number] = self.loop.create_future()
                self._send(number, "" if more else method, b"" if more else request, more=more)
                more = True
                yield await reply
            raise Unavailable("the connection was closed")
        finally:
            self._waiting.pop(number, None)
            self._readers -= 1
            self._hang_up(number)
            self._end_if_done()

    def retire(self) -> None:
        """End the stream once it has no call left, and the server has heard of every hang-up."""
        self._is_retired = True
        self._end_if_done()

    async def say_goodbye(self) -> None:
        """Hang up every call, and wait until the server has heard. A cut it would wait out."""
        self._fail_all(RetomaError("the client was closed"), hang_up=True)
        if self._hung_up_at and not self.ended:
            with suppress(RetomaError):
                await self.call(PING, b"")

    def end(self, error: RetomaError) -> None:
        self.ended = True
        self._duplex.close()
        for task in self._tasks:
            task.cancel()
        self._fail_all(error, hang_up=False)

    def _fail_all(self, error: RetomaError, *, hang_up: bool) -> None:
        waiting, self._waiting = self._waiting, {}
        for number, reply in waiting.items():
            if hang_up:
                self._hang_up(number)
            if not reply.done():
                reply.set_exception(type(error)(str(error)))

    def _hang_up(self, number: int) -> None:
        if not (self._held_back and self._held_back.pop(number, None)):
            self._hung_up_at = next(self._numbers)
            self._send(number, "", b"")

    def _end_if_done(self, has_lingered: bool = False) -> None:
        is_idle = self._is_retired and not (self._waiting or self._readers or self.ended)
        if is_idle and (has_lingered or not self._hung_up_at):
            self.end(Unavailable("the connection was closed"))
        elif is_idle:
            self.loop.call_later(_LINGER, self._end_if_done, True)

    def _send(self, number: int, method: str, request: bytes, *, more: bool = False) -> None:
        self.carried += len(request) + _CALL_BYTES
        if self._held_back is None or method in ("", *_ATTACHING):
            self._outgoing.append((number, method, request, more))
            self._ready.set()
        else:
            self._held_back[number] = number, method, request, more

    def _send_held_back(self) -> None:
        held_back, self._held_back = self._held_back, None
        if held_back:
            self._outgoing += held_back.values()
            self._ready.set()

    async def _watch(self) -> None:
        """End a stream whose server is silent. A proxy answers gRPC's own pings in its place."""
        silent_for = 0  # in pauses
        while True:
            heard = self._messages_heard
            await asyncio.sleep(PING_AFTER)
            if self._messages_heard > heard or not self._waiting:
                silent_for = 0
                continue
            if (silent_for := silent_for + 1) == 1:
                self._send(next(self._numbers), PING, b"")
            factor = self._allowance.factor if heard else 1
            if silent_for >= 2 * factor * (_WHILE_SENDING if self._outgoing else 1):
                self._allowance.ran_out(factor)
                self.end((WentSilent if heard else Unavailable)("the server has stopped answering"))

    async def _write(self) -> None:
        if self._held_back is not None:
            greeting = Calls()
            greeting.calls.add(id=0, method=PING)
            await self._duplex.write(greeting)
        while True:
            await self._ready.wait()
            message, size = Calls(), 0
            for number, method, request, more in self._outgoing:
                message.calls.add(id=number, method=method, request=request, more=more)
                if (size := size + len(request)) > _MESSAGE_BYTES:
                    break
            del self._outgoing[: len(message.calls)]
            if not self._outgoing:
                self._ready.clear()
            await self._duplex.write(message)

    async def _read(self) -> None:
        error: RetomaError = Unavailable("the connection was closed")
        try:
            while True:
                message = await self._duplex.read()
                replies, self.workers_are_elsewhere = message.replies, message.workers_are_elsewhere
                self._messages_heard += 1
                self._send_held_back()
                if self._hung_up_at and any(it.id > self._hung_up_at for it in replies):
                    self._hung_up_at = 0
                for reply in replies:
                    waiter = self._waiting.pop(reply.id, None)
                    if waiter is None or waiter.done():
                        continue
                    if not reply.HasField("error"):
                        waiter.set_result(reply.response)
                        continue
                    waiter.set_exception(refusal(reply.error.type, reply.error.message))
        except RetomaError as ending:
            error, self.was_cut = ending, isinstance(ending, StreamCut)
        finally:
            self.end(error)

"""Batches a client's calls over one stream, and repeats them when that stream breaks."""

import asyncio
import itertools
import math
import random
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from time import monotonic
from typing import Any, cast

from retoma._client.allowance import Allowance
from retoma._client.call_stream import CallStream, WentSilent
from retoma._client.seeking import Seeker
from retoma._client.transport import Transport, check_not_forked
from retoma._shared.calls import generated_id
from retoma._shared.errors import RetomaError, Unavailable
from retoma._shared.methods import METHODS
from retoma._shared.sizes import SAFE_BYTES, WARY_SECONDS
from retoma.v1.run_service_pb2 import RunRequest, StartRequest

# How long a client that closes waits to tell the server of the calls that it has given up.
_GOODBYE_SECONDS = 0.5


class Backoff:
    """Spaces out retries. The pauses are short at first, since the next address may be fine."""

    def __init__(self) -> None:
        self._pause = 0.01

    async def wait(self, longest: float = math.inf) -> None:
        await asyncio.sleep(min(longest, self._pause * random.uniform(0.5, 1)))
        self._pause = min(0.5, self._pause * 2)


class Connection:
    """Makes calls over a transport, and retries them while no server is available."""

    def __init__(self, transport: Transport, patience: float) -> None:
        self.transport = transport
        self.patience = patience
        # Whether a server has ever answered, so that the address is known to be right.
        self.proven = False
        # The server is known to enforce budgets.
        self.has_budgets = False
        self._session: CallStream | None = None
        # Earlier streams that still have calls, and the `HangUp` calls that are on their way.
        self._retired: list[CallStream] = []
        self._goodbyes: set[asyncio.Task[None]] = set()
        self._wary_until = 0.0
        self._allowance = Allowance()
        self._seeker = Seeker(lambda: CallStream(self.transport, self._allowance), self._move_to)
        # The ids of the runs that calls of their own wait for, by request id.
        self._executing: dict[str, str] = {}
        self._closed = False

    async def call(self, method: str, request: Any, *, forever: bool = False) -> Any:
        """Repeat the call through an outage: for `patience`, or `forever` at a proven address."""
        body, tries = request.SerializeToString(), itertools.count()

        def attempt() -> Any:
            if (retries := next(tries)) and hasattr(request, "retries"):
                request.retries = retries
                return self.once(method, request)
            return self._send(method, body)

        return METHODS[method].response.FromString(await self.repeat(attempt, forever=forever))

    async def once(self, method: str, request: Any) -> bytes:
        """Make one try at a call, and return its serialized response."""
        return await self._send(method, request.SerializeToString())

    def stream(self, method: str, request: Any) -> AsyncGenerator[bytes, None]:
        """Make one try at a call that streams back. The caller closes it after the last page."""
        return self._open().stream(method, request.SerializeToString())

    async def apart(self, method: str, request: Any, timeout: float | None) -> Any:
        """Make one try at a call that is not on the stream. Closing the client fails it."""
        self._check_usable()
        try:
            reply = await self.transport.call(method, request, timeout)
        except asyncio.CancelledError:
            # gRPC cancels the calls of a channel that is closed, though nobody cancelled the task.
            if not self._closed or ((task := asyncio.current_task()) and task.cancelling()):
                raise
        except RetomaError:
            if not self._closed:
                raise
        else:
            # A client that closes hangs up first, and the run that this cancels may still answer.
            if not self._closed:
                return reply
        raise RetomaError("the client was closed")

    @contextmanager
    def hanging_up(self, request: StartRequest) -> Iterator[None]:
        """Tell the server if an `Execute` that is not on the stream is given up in the block."""
        request_id = request.request_id
        self._executing[request_id] = request.id or generated_id(request.workflow, request_id)
        try:
            yield
        except asyncio.CancelledError:
            self._hang_up(request_id)
            raise
        finally:
            self._executing.pop(request_id, None)

    async def repeat(
        self, attempt: Callable[[], Any], *, forever: bool = False, end: float = math.inf
    ) -> Any:
        """Call `attempt` until it is not `Unavailable`. No pause between tries goes past `end`."""
        backoff: Backoff | None = None
        give_up = 0.0
        while True:
            self._check_usable()
            began = monotonic()
            try:
                result = await attempt()
            except Unavailable as error:
                waited = monotonic() - began
                # A call that stayed open was being served, so this outage is a new one.
                was_served = isinstance(error, WentSilent) or (forever and waited > self.patience)
                if backoff is None or was_served:
                    backoff, give_up = Backoff(), monotonic() + self.patience
                    self.proven |= forever and waited > 4
                if monotonic() >= give_up and not (forever and self.proven):
                    raise
                await backoff.wait(end - monotonic())
            else:
                self.proven |= result is not None
                return result

    async def close(self) -> None:
        self._closed = True
        for request_id in list(self._executing):
            self._hang_up(request_id)
        loop = asyncio.get_running_loop()
        streams = [it for it in (self._session, *self._retired) if it and it.loop is loop]
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(_GOODBYE_SECONDS):
                    await self._seeker.stop()
                    for stream in streams:
                        await stream.say_goodbye()
                    await asyncio.gather(*(it for it in self._goodbyes if it.get_loop() is loop))
        finally:
            for stream in streams:
                stream.end(RetomaError("the client was closed"))
        await self.transport.close()

    def _hang_up(self, request_id: str) -> None:
        """Say that a call of its own was given up, and not cut. Unsaid, that only takes longer."""

        async def say(request: RunRequest) -> None:
            with suppress(RetomaError):
                await self.transport.call("HangUp", request, _GOODBYE_SECONDS)

        if run_id := self._executing.pop(request_id, ""):
            task = asyncio.create_task(say(RunRequest(id=run_id, request_id=request_id)))
            self._goodbyes.add(task)
            task.add_done_callback(self._goodbyes.discard)

    def _send(self, method: str, body: bytes) -> Awaitable[bytes]:
        stream = self._open()
        if self._wary_until and len(body) > SAFE_BYTES:
            return self._send_apart(method, body)
        return stream.call(method, body)

    async def _send_apart(self, method: str, body: bytes) -> bytes:
        """Make a call by itself, which a proxy can refuse with its reason, and harm no other."""
        request = METHODS[method].request.FromString(body)
        with self.hanging_up(request) if method == "Execute" else nullcontext():
            reply = await self.apart(method, request, None)
        return cast("bytes", reply.SerializeToString())

    def _check_usable(self) -> None:
        if self._closed:
            raise RetomaError("the client was closed: make a new one")
        check_not_forked()

    def _open(self) -> CallStream:
        """Return the stream for the next call.

        One that a proxy has cut may have met a limit on its bytes. Its calls would break the
        next one too, so for a while each carries only a few.
        """
        stream = self._session
        if self._wary_until and monotonic() > self._wary_until:
            self._wary_until = 0.0
        if stream is not None and stream.loop is asyncio.get_running_loop():
            is_used = stream.carried > SAFE_BYTES
            if not (stream.ended or (is_used and self._wary_until)):
                if stream.workers_are_elsewhere:
                    self._seeker.note_call()
                return stream
        self._move_to(stream := CallStream(self.transport, self._allowance))
        return stream

    def _move_to(self, stream: CallStream) -> None:
        """Make later calls on this stream. Those on the last one go on there."""
        last, self._session = self._session, stream
        if last is not None and last.loop is stream.loop:
            if last.was_cut and last.carried > SAFE_BYTES:
                self._wary_until = monotonic() + WARY_SECONDS
            last.retire()
            self._retired = [it for it in (*self._retired, last) if not it.ended]

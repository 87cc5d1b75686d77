"""Defines ASGI middleware that cancels a handler when its time is up or its caller has gone."""

import asyncio
import json
import re
import threading
from collections import deque
from collections.abc import Awaitable, Callable, MutableMapping
from typing import Any

from retoma._shared.durations import MAX_SECONDS, Duration, seconds
from retoma._shared.errors import DeadlineExceeded
from retoma._shared.time_left import caller_gone, current_deadline, limited_to, time_left
from retoma.propagation._wire import BUDGET_KEY, SMALLEST_BUDGET

Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]
App = Callable[[Message, Receive, Send], Awaitable[None]]

_HEADER = BUDGET_KEY.encode()
_MILLISECONDS = re.compile(rb"[0-9]+(\.[0-9]+)?")
_READ_AHEAD_BYTES = 1024 * 1024
_EXPIRED = "the request's deadline passed"


class DeadlineMiddleware:
    """Runs each HTTP handler within the budget in its `Retoma-Budget-Ms` header.

    `default` is the budget of a request without the header, and `limit` caps every budget. The
    handler is cancelled when the budget ends or its client disconnects. Expiry, or an escaping
    `DeadlineExceeded`, gives a 504; a response that has already begun is broken off instead. Work
    after a complete response, such as a background task, is not cancelled.

    With Starlette or FastAPI use `app.add_middleware(DeadlineMiddleware)`, which sees errors before
    they become a 500. A disconnect is not seen behind more than 1 MiB of unread request body.
    """

    def __init__(
        self, app: App, *, default: Duration | None = None, limit: Duration | None = None
    ) -> None:
        self._app = app
        self._default = None if default is None else seconds(default, "default")
        self._limit = None if limit is None else seconds(limit, "limit")

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        budgets = [value.strip() for name, value in scope["headers"] if name.lower() == _HEADER]
        if len(budgets) > 1 or not all(map(_MILLISECONDS.fullmatch, budgets)):
            problem = f"{BUDGET_KEY.title()} must be one number of milliseconds, such as 2500"
            return await _answer(send, 400, problem)
        asked = min(float(budgets[0]) / 1000, MAX_SECONDS) if budgets else self._default
        exchange = _Exchange(scope, receive, send)
        with limited_to(asked), limited_to(self._limit):
            await exchange.serve(self._app)


class _Exchange:
    """Serves one request. It alone reads the server's `receive`, which is how it sees a hang-up."""

    def __init__(self, scope: Message, receive: Receive, send: Send) -> None:
        self._scope = scope
        self._receive = receive
        self._send = send
        self._outer_deadline = current_deadline.get()
        self._unread: deque[Message] = deque()
        self._unread_bytes = 0
        self._arrived = asyncio.Event()
        self._wanted = asyncio.Event()
        self._hung_up = threading.Event()
        self._gone = self._started = self._complete = self._abandoned = False

    async def serve(self, app: App) -> None:
        if _spent():
            return await _answer(self._send, 504, _EXPIRED)
        token = caller_gone.set(self._hung_up)
        try:
            handler = asyncio.ensure_future(app(self._scope, self._next_message, self._forward))
        finally:
            caller_gone.reset(token)
        listener = asyncio.create_task(self._listen())
        try:
            await self._supervise(handler, listener)
        finally:
            listener.cancel()
            if not self._abandoned:
                handler.cancel()
            await asyncio.gather(handler, listener, return_exceptions=True)
        if self._abandoned and not handler.cancelled() and not _is_timeout(handler.exception()):
            handler.result()  # an error in its cleanup belongs in the server's log

    async def _supervise(self, handler: asyncio.Future[None], listener: asyncio.Task[None]) -> None:
        # A loop, because timers can fire early.
        while not (handler.done() or listener.done() or time_left() == 0):
            await asyncio.wait(
                (handler, listener), timeout=time_left(), return_when=asyncio.FIRST_COMPLETED
            )
        if self._complete:
            return await handler
        # An outgoing call that was given the same deadline may fail first, in its own way.
        if handler.done():
            error = handler.exception()
            if error is None or not (_is_timeout(error) or _spent()):
                return handler.result()
        self._abandoned = True
        handler.cancel()
        if listener.done():
            self._hung_up.set()
            return listener.result()
        if self._started:
            raise DeadlineExceeded(f"{_EXPIRED} in the middle of its response")
        # The caller hears now, however long the handler takes to clean up.
        await _answer(self._send, 504, _EXPIRED)

    async def _listen(self) -> None:
        if any(name.lower() == b"expect" for name, _ in self._scope["headers"]):
            await self._wanted.wait()  # reading would send "100 Continue" on the handler's behalf
        try:
            while (message := await self._receive())["type"] != "http.disconnect":
                self._unread.append(message)
                self._unread_bytes += len(message.get("body", b""))
                self._arrived.set()
                while self._unread_bytes > _READ_AHEAD_BYTES and message.get("more_body"):
                    self._wanted.clear()
                    await self._wanted.wait()
                await asyncio.sleep(0)  # some servers' `receive` need not yield
        finally:
            self._gone = True
            self._arrived.set()

    async def _next_message(self) -> Message:
        self._wanted.set()
        while not self._unread:
            if self._gone:
                await asyncio.sleep(0)  # lets the cancel come first, as it does anywhere else
                return {"type": "http.disconnect"}
            self._arrived.clear()
            await self._arrived.wait()
        message = self._unread.popleft()
        self._unread_bytes -= len(message.get("body", b""))
        return message

    async def _forward(self, message: Message) -> None:
        if self._abandoned:
            return
        self._started = True
        sends_body = message["type"] in ("http.response.body", "http.response.pathsend")
        if sends_body and not message.get("more_body"):
            # Servers report a disconnect once the response ends; what runs on has no caller.
            self._complete = True
            current_deadline.set(self._outer_deadline)
        await self._send(message)


def _spent() -> bool:
    left = time_left()
    return left is not None and left < SMALLEST_BUDGET


def _is_timeout(error: BaseException | None) -> bool:
    if isinstance(error, BaseExceptionGroup):
        return error.split(DeadlineExceeded)[1] is None
    return isinstance(error, DeadlineExceeded)


async def _answer(send: Send, status: int, detail: str) -> None:
    body = json.dumps({"detail": detail}).encode()
    headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
    await send({"type": "http.response.start", "status": status, "headers": headers})
    await send({"type": "http.response.body", "body": body})

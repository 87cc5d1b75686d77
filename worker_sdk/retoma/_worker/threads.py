"""Runs plain `def` activities on daemon threads, so that a hung one never holds up an exit."""

import asyncio
import threading
from collections.abc import Callable
from contextlib import suppress
from contextvars import copy_context
from queue import Empty, SimpleQueue
from typing import Any

_IDLE_LIFE = 60.0

_idle: list["SimpleQueue[Callable[[], None]]"] = []


async def in_thread(call: Callable[[], Any]) -> Any:
    loop, context = asyncio.get_running_loop(), copy_context()
    outcome: asyncio.Future[tuple[Any, BaseException | None]] = loop.create_future()

    def deliver(value: Any, error: BaseException | None) -> None:
        if not outcome.done():
            outcome.set_result((value, error))

    def work() -> None:
        value, error = None, None
        try:
            value = context.run(call)
        except BaseException as raised:
            error = raised
        with suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(deliver, value, error)

    try:
        inbox = _idle.pop()
    except IndexError:
        inbox = SimpleQueue()
        threading.Thread(target=_serve, args=(inbox,), name="retoma-activity", daemon=True).start()
    inbox.put(work)
    value, error = await outcome
    if error is not None:
        raise error
    return value


def _serve(inbox: "SimpleQueue[Callable[[], None]]") -> None:
    while True:
        try:
            inbox.get(timeout=_IDLE_LIFE)()
            _idle.append(inbox)
        except Empty:
            with suppress(ValueError):  # just taken, so work is on its way
                _idle.remove(inbox)
                return

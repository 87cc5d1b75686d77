"""Background tasks, each with an owner that sees it fail."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

import structlog

from retoma._errors import Unavailable

log = structlog.get_logger("retoma.server")

RETRY_PAUSE = 0.2


class Tasks:
    def __init__(self) -> None:
        self._running: set[asyncio.Task[Any]] = set()

    def spawn(self, work: Coroutine[Any, Any, Any]) -> None:
        task = asyncio.create_task(work)
        self._running.add(task)
        task.add_done_callback(self._finished)

    def every(self, pause: float, work: Callable[[], Awaitable[object]]) -> None:
        """Do `work` again and again. A failure only delays it."""

        async def repeat() -> None:
            while True:
                await _attempt(work)
                await asyncio.sleep(pause)

        self.spawn(repeat())

    def when(self, work: Callable[[], Awaitable[object]]) -> Callable[[], None]:
        """Returns a trigger. Triggers during `work` make it run once more, not once each."""
        wanted = asyncio.Event()

        async def serve() -> None:
            while True:
                await wanted.wait()
                wanted.clear()
                if not await _attempt(work):
                    await asyncio.sleep(RETRY_PAUSE)
                    wanted.set()

        self.spawn(serve())
        return wanted.set

    async def close(self) -> None:
        while self._running:
            for task in self._running:
                task.cancel()
            await asyncio.wait(self._running)

    def _finished(self, task: asyncio.Task[Any]) -> None:
        self._running.discard(task)
        error = None if task.cancelled() else task.exception()
        if error is not None and not isinstance(error, Unavailable):
            log.error("background task failed", exc_info=error)


async def _attempt(work: Callable[[], Awaitable[object]]) -> bool:
    try:
        await work()
    except Unavailable:
        return False  # the engine logs an outage once, not for each task that meets it
    except Exception:
        log.exception("background task failed", task=getattr(work, "__qualname__", ""))
        return False
    return True

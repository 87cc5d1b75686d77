"""Runs background tasks under an owner that sees them fail."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, TypeVar

import structlog

from retoma._shared.errors import Unavailable

log = structlog.get_logger("retoma.server")

T = TypeVar("T")

RETRY_PAUSE = 0.2


class Tasks:
    """Owns a server's background tasks: it starts them, logs their failures and cancels them."""

    def __init__(self) -> None:
        self._running: set[asyncio.Task[Any]] = set()
        # How many of those only wait for their time or their trigger.
        self._resting = 0
        self._triggers: list[asyncio.Event] = []
        self._released = asyncio.Event()

    def release(self) -> None:
        """Let repeated work begin. It waits until the server knows the database's time."""
        self._released.set()

    @property
    def idle(self) -> bool:
        """Return whether no task is at work, and none has been asked to be."""
        return len(self._running) == self._resting and not any(t.is_set() for t in self._triggers)

    def spawn(self, work: Coroutine[Any, Any, Any]) -> None:
        task = asyncio.create_task(work)
        self._running.add(task)
        task.add_done_callback(self._finished)

    def every(self, pause: float, work: Callable[[], Awaitable[object]]) -> None:
        """Do `work` again and again. A failure only delays it."""

        async def repeat() -> None:
            await self._released.wait()
            while True:
                await _attempt(work)
                await self._rest(asyncio.sleep(pause))

        self.spawn(repeat())

    def when(
        self, work: Callable[[], Awaitable[object]], *, chore: bool = False
    ) -> Callable[[], None]:
        """Return a trigger that runs `work`. Triggers during `work` make it run just once more.

        No run waits for a `chore`, so it has no bearing on `idle`.
        """
        wanted = asyncio.Event()
        if not chore:
            self._triggers.append(wanted)

        async def serve() -> None:
            while True:
                await self._rest(wanted.wait())
                wanted.clear()
                if not await (self._rest(_attempt(work)) if chore else _attempt(work)):
                    await asyncio.sleep(RETRY_PAUSE)
                    wanted.set()

        self.spawn(serve())
        return wanted.set

    async def close(self) -> None:
        while self._running:
            for task in self._running:
                task.cancel()
            await asyncio.wait(self._running)

    async def _rest(self, wait: Awaitable[T]) -> T:
        self._resting += 1
        try:
            return await wait
        finally:
            self._resting -= 1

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

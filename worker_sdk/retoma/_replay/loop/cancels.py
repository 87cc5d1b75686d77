"""Keeps a cancel that a task group's error has taken the place of.

A task group raises its children's errors in preference to a cancel from outside. Code that handles
those errors would then go on as if it had never been cancelled. Instead, the task owes the cancel,
and gets it at its first wait outside the `except` and `finally` blocks that handle the error.

Python 3.13 cancels the task again at once, which interrupts those blocks, and also does so in
cleanup for a cancel that has been delivered already. Workflows act alike on every version.
"""

import asyncio
import gc
from collections.abc import Awaitable, Callable, Iterable
from functools import partial
from typing import Any

from retoma._replay.loop.base import RepeatableLoop
from retoma._replay.loop.failing import Branch
from retoma._replay.loop.frames import Place, await_chain
from retoma._shared.groups import leaves

_ANYIO_MESSAGE = "Cancelled via cancel scope "


def is_anyio_message(message: object) -> bool:
    """Say whether a cancel's message is the one by which anyio recognises its own."""
    return isinstance(message, str) and message.startswith(_ANYIO_MESSAGE)


class NumberedTask(asyncio.Task[Any]):
    """Runs a workflow's coroutine. It has a repeatable hash, and can owe cancels."""

    __slots__ = ("branch", "number")
    number: int
    branch: Branch
    _loop: RepeatableLoop
    _fut_waiter: Any
    # Where the task was created, if its coroutine is a library's and so cannot say.
    origin: tuple[Place, ...] = ()
    # Owed cancels are left out of `cancelling()`, or a timeout that is entered meanwhile would
    # take them for delivered. They come above the first `_floor` of those that it counts.
    _owed = 0
    _floor = 0
    _displaced_by: tuple[BaseException, ...] = ()
    _message: Any = None

    def __hash__(self) -> int:
        return self.number

    def exception(self) -> BaseException | None:
        if (error := super().exception()) is not None:
            self._loop.responses.inspected(error)
        return error

    def cancel(self, msg: Any = None) -> bool:
        floor, waiter = self.cancelling(), self._fut_waiter
        if not super().cancel(msg):
            return False
        if not ((floor or self._owed) and is_anyio_message(self._message)):
            self._message = msg
        if waiter is not None and not waiter.done() and self._loop.semantics >= 2:
            # The cancel was passed to the tasks that this one awaits, and they may end owing it.
            _call_first(waiter, partial(self._inherit, floor))
        return True

    def uncancel(self) -> int:
        if self._owed and self.cancelling() <= self._floor:
            self._owed -= 1
            return self.cancelling() + self._owed
        return super().uncancel()

    def owe(self, floor: int, errors: Iterable[BaseException]) -> None:
        """Note that `errors` are raised in place of every cancel after the first `floor`."""
        if self.cancelling() <= floor:
            return
        if self._owed:
            self._floor = min(floor, self._floor)
            self._displaced_by += tuple(errors)
        else:
            self._floor, self._displaced_by = floor, tuple(errors)
            self._loop.call_soon(self._deliver)
        while self.cancelling() > floor:
            super().uncancel()
            self._owed += 1

    def _inherit(self, floor: int, waiter: "asyncio.Future[Any]") -> None:
        if waiter.cancelled() or isinstance(waiter._exception, asyncio.CancelledError):
            return
        if errors := [e for t in tasks_behind(waiter) if t._owed for e in t._displaced_by]:
            self.owe(floor, errors)

    def _deliver(self, _: object = None) -> None:
        if self.done() or not self._owed:
            return
        if not self._is_handling():
            owed, self._owed, self._displaced_by = self._owed, 0, ()
            for _ in range(owed):
                self.cancel(self._message)
        elif self._fut_waiter is None:
            self._loop.call_soon(self._deliver)
        else:
            self._fut_waiter.add_done_callback(self._deliver)

    def _is_handling(self) -> bool:
        """Say whether the task waits in a block that handles what displaced the cancel."""
        displacing = set(map(id, self._displaced_by))
        # A suspended coroutine has no attribute for its exception, but that is its last referent.
        unseen = [
            last
            for link, frame in await_chain(self.get_coro())
            if frame is not None and isinstance(last := gc.get_referents(link)[-1], BaseException)
        ]
        seen = set()
        while unseen:
            if id(error := unseen.pop()) in displacing:
                return True
            if id(error) not in seen:
                seen.add(id(error))
                unseen += [each for each in (error.__cause__, error.__context__) if each]
                if isinstance(error, BaseExceptionGroup):
                    unseen += error.exceptions
        return False


def tasks_behind(future: Any) -> list[NumberedTask]:
    """List the tasks that cancelling a future cancels directly: itself, or those it gathers."""
    if isinstance(future, NumberedTask):
        return [future]
    return [task for child in getattr(future, "_children", ()) for task in tasks_behind(child)]


def _call_first(future: Any, callback: Callable[[Any], None]) -> None:
    others = list(future._callbacks or ())
    for other, _ in others:
        future.remove_done_callback(other)
    future.add_done_callback(callback)
    for other, context in others:
        future.add_done_callback(other, context=context)


def note_entry(group: Any) -> None:
    """Remember how often the task that enters a group has been cancelled before."""
    if (task := asyncio.current_task()) is not None:
        group._retoma_floor = task.cancelling()


async def leave_group(group: Any, leaving: Awaitable[Any]) -> Any:
    """Await a group's exit. If it raises errors, the task owes the cancels that came inside."""
    task: Any = asyncio.current_task()
    try:
        return await leaving
    except BaseExceptionGroup as errors:
        if isinstance(task, NumberedTask) and task._loop.semantics >= 2:
            task.owe(getattr(group, "_retoma_floor", task.cancelling()), leaves(errors))
        raise


class NeverCancelling:
    """Stands in for the parent of a `TaskGroup`, so that Python 3.13 does not cancel it again."""

    def __init__(self, task: NumberedTask) -> None:
        self._task = task

    def __getattr__(self, name: str) -> Any:
        return getattr(self._task, name)

    def cancelling(self) -> int:
        return 0

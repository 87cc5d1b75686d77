"""Blocks a run that waits for, or wakes, something that belongs to another.

No history records what one run does to another through a module-level lock, queue or future. Such
a wait would never end, or would end differently on replay. Taking a shared lock that is free does
no harm, and libraries do it, so only waiting and waking are refused.
"""

import asyncio
import gc
import sys
from asyncio import _get_running_loop
from collections.abc import Iterable
from types import FrameType
from typing import Any, NoReturn, cast

from retoma._replay.attempt import current_activity
from retoma._replay.loop.base import RepeatableLoop, WorkflowFault
from retoma._replay.loop.frames import await_chain, calling_frames, format_user_frames, located

_REMEDY = (
    "Make it inside the workflow. To limit work across runs, give the activity "
    "limits=[Concurrency(...)]; to tell another run something, send it a signal."
)


def _waits_for(kind: str) -> str:
    return (
        f"Workflow code cannot wait for a shared {kind}, such as one at module level, because "
        f"what others do to it cannot be replayed. {_REMEDY}"
    )


def refuse_shared(loop: RepeatableLoop, kind: str) -> NoReturn:
    """Block the run, whose code is about to wait for a shared object of this kind."""
    loop.refuse(_waits_for(kind))


def require_own(loop: RepeatableLoop, awaitables: Iterable[Any]) -> None:
    """Block the run if one of these is an unfinished future of another loop."""
    for each in awaitables:
        if isinstance(each, asyncio.Future) and each.get_loop() is not loop and not each.done():
            refuse_shared(loop, "future or task")


def fault_in_step(task: "asyncio.Task[Any]", step: Any) -> WorkflowFault | None:
    """Make a fault if a task's next step is to raise that it awaited another loop's future."""
    # asyncio keeps the error inside the callback, and tells the loop in no other way.
    error = gc.get_referents(step)[-1]
    if type(error) is not RuntimeError or "attached to a different loop" not in str(error):
        return None
    stack = format_user_frames(frame for _, frame in await_chain(task.get_coro()))
    return WorkflowFault(located(_waits_for("future or task"), stack), stack)


def fault_in_waking(loop: RepeatableLoop) -> WorkflowFault | None:
    """Make a fault if what schedules work on an idle loop is another run or an activity."""
    if isinstance(_get_running_loop(), RepeatableLoop):
        who = "One run's code"
    elif current_activity.get() is not None and loop.semantics >= 2 and not _is_called_by_host():
        who = "An activity or a step"
    else:
        return None
    stack = format_user_frames(calling_frames(sys._getframe()))
    message = (
        f"{who} cannot wake a workflow through a shared future, lock, event or queue, because "
        "that cannot be replayed. Return a value, or send a signal."
    )
    return WorkflowFault(located(message, stack), stack)


def _is_called_by_host() -> bool:
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        module = str(frame.f_globals.get("__name__"))
        if not module.startswith(("asyncio.", f"{__package__}.")):
            return module.startswith("retoma.")
        frame = frame.f_back
    return True


def adapt_primitives() -> None:
    """Have asyncio's locks, events and queues remember which run made them."""
    mixin = cast(Any, asyncio).mixins._LoopBoundMixin
    stock_get_loop = mixin._get_loop

    def new(kind: type, *args: object, **kwargs: object) -> Any:
        made: Any = object.__new__(kind)
        if isinstance(loop := _get_running_loop(), RepeatableLoop):
            made._retoma_maker = loop
        return made

    # Each of them calls this just before it waits.
    def get_loop(self: Any) -> Any:
        loop = _get_running_loop()
        if (
            isinstance(loop, RepeatableLoop)
            and getattr(self, "_retoma_maker", None) is not loop
            # A history of the first semantics may have such a wait in it, and must still replay.
            and (loop.semantics >= 2 or self._loop not in (None, loop))
        ):
            refuse_shared(loop, f"asyncio.{type(self).__name__}")
        return stock_get_loop(self)

    mixin.__new__ = staticmethod(new)
    mixin._get_loop = get_loop

"""Defines one run's event loop, which runs callbacks in order, on virtual time, with no I/O."""

import asyncio
import itertools
import logging
import math
import sys
import threading
import traceback
from asyncio import Handle, _get_running_loop, _set_running_loop
from collections import deque
from collections.abc import Callable
from concurrent.futures import Executor
from contextvars import Context, copy_context
from typing import Any, NoReturn, Protocol

from retoma._replay.loop import failing, watchdog
from retoma._replay.loop.asyncio_patches import NumberedFuture, adapt_asyncio
from retoma._replay.loop.base import RepeatableLoop
from retoma._replay.loop.base import WorkflowFault as WorkflowFault
from retoma._replay.loop.cancels import NumberedTask
from retoma._replay.loop.closing import park, unawaited_coroutines_allowed, unwind, unwind_generator
from retoma._replay.loop.frames import (
    Place,
    await_chain,
    calling_frames,
    format_places,
    format_user_frames,
    is_library_coroutine,
    located,
    user_places,
)
from retoma._replay.loop.sharing import fault_in_step, fault_in_waking

_log = logging.getLogger("retoma.workflow")

# From 3.14 a thread has one current task, where it had one for each loop.
_ONE_TASK_PER_THREAD = sys.version_info >= (3, 14)
_MOST_TASKS_SHOWN = 50
_MOST_PLACES_KEPT = 100
_FEWEST_GENERATORS_SWEPT = 32

# For libraries that hand every plain function to an executor: this one needs no thread.
IN_PLACE = Executor()


class Host(Protocol):
    """Declares what a loop needs of the run that it belongs to."""

    semantics: int
    steps: int

    def elapsed(self) -> float:
        """Return the virtual seconds since the run began."""

    def start_timer(self, delay: float, fire: Callable[[], None]) -> Callable[[], None]:
        """Call `fire` between drains after a positive, finite delay. Returns what cancels that."""


class _Timer(asyncio.TimerHandle):
    """Links an asyncio timer to the durable timer behind it, so that both are cancelled."""

    __slots__ = ("cancel_at_host",)
    cancel_at_host: Callable[[], None] | None


class WorkflowLoop(RepeatableLoop):
    """Runs stock asyncio code so that the same inputs always give the same effects, in order.

    Nothing is left to the garbage collector, whose timing differs on replay: tasks and async
    generators are held until they end. So the `finally` of a generator that is abandoned half way
    runs only at eviction, where it can issue nothing; `contextlib.aclosing` runs it on time.
    """

    def __init__(self, host: Host) -> None:
        adapt_asyncio()
        self.host = host
        self.responses = failing.Responses()
        self.sealed = False
        self.fault: WorkflowFault | None = None
        self._ready = deque()
        self._running = self._between_drains = False
        self._thread = threading.get_ident()
        self._task_count = 0
        self._latest_due = 0.0
        self._future_numbers = itertools.count(1)
        self._tasks: dict[int, tuple[asyncio.Task[Any], Context]] = {}  # by id()
        self._generators: list[tuple[Any, Context]] = []
        self._sweep_generators_at = _FEWEST_GENERATORS_SWEPT

    @property
    def semantics(self) -> int:
        return self.host.semantics

    @property
    def steps(self) -> int:
        return self.host.steps

    # What the host calls

    def drain(self) -> None:
        """Run callbacks until none is ready. After a fault, every call raises that fault."""
        if self._ready and self.fault is None:
            if self._between_drains:
                self._between_drains = False
                try:
                    self._run_ready()
                finally:
                    self._between_drains = True
            else:
                self._run_as_current_loop(self._run_ready)
        if (fault := self.fault) is not None:
            raise fault

    def stay_for(self, work: Callable[[], None]) -> None:
        """Call `work`, which drains often, entering the loop and its watchdog only once."""
        self._require_idle()
        self._between_drains = True
        try:
            self._run_as_current_loop(work)
        finally:
            self._between_drains = False
        if (fault := self.fault) is not None:
            raise fault

    def fail(self, fault: WorkflowFault) -> NoReturn:
        """Raise `fault` here and, even if it is caught, from `drain` after this callback."""
        self._record(fault)
        raise fault

    def tasks(self) -> list[asyncio.Task[Any]]:
        """Return the unfinished tasks, in the order of their creation."""
        return [task for task, _ in self._tasks.values() if not task.done()]

    def stack(self) -> str:
        """Return where each unfinished task waits, in the workflow's own frames."""
        tasks = self.tasks()
        parts = []
        for task in tasks[:_MOST_TASKS_SHOWN]:
            if frames := format_user_frames(frame for _, frame in await_chain(task.get_coro())):
                parts.append(f"{task.get_name()}:\n{frames}")
        if len(tasks) > _MOST_TASKS_SHOWN:
            parts.append(f"... and {len(tasks) - _MOST_TASKS_SHOWN} more tasks\n")
        return "".join(parts)

    @property
    def is_empty(self) -> bool:
        """Whether none of the run's code is left to run, or to unwind."""
        return not (self._tasks or self._generators)

    def seal_and_close(self) -> None:
        """End all of the run's code without letting it schedule anything. Not during a drain."""
        self._require_idle()
        self.sealed = True
        self._ready.clear()
        if self.is_empty:
            return
        earlier_fault, self.fault = self.fault, None  # from here on, it means "out of time"
        try:
            with unawaited_coroutines_allowed():
                self._run_as_current_loop(self._unwind_everything)
        finally:
            self.fault = earlier_fault
            for task, _ in self._tasks.values():
                park(task.get_coro())
            for generator, _ in self._generators:
                park(generator)
            self._tasks.clear()
            self._generators.clear()

    # Running

    def _require_idle(self) -> None:
        if self._running:
            raise RuntimeError("This workflow loop is already running")

    def _run_as_current_loop(self, work: Callable[[], None]) -> None:
        self._require_idle()
        outer_loop = _get_running_loop()
        outer_hooks = sys.get_asyncgen_hooks()
        outer_task = None
        if _ONE_TASK_PER_THREAD and outer_loop and (outer_task := asyncio.current_task()):
            asyncio._leave_task(outer_loop, outer_task)
        self._running = True
        _set_running_loop(self)
        sys.set_asyncgen_hooks(self._hold_generator, _never_finalize)
        try:
            watchdog.guard(work, self._on_hang)
        finally:
            if self.fault is not None:
                self._recover_from_fault(self.fault)
            sys.set_asyncgen_hooks(*outer_hooks)
            _set_running_loop(outer_loop)
            self._running = False
            if outer_task is not None:
                asyncio._enter_task(outer_task.get_loop(), outer_task)

    def _run_ready(self) -> None:
        ready = self._ready
        try:
            while ready and self.fault is None:
                handle = ready.popleft()
                if not handle._cancelled:
                    handle._context.run(handle._callback, *handle._args)
        except WorkflowFault as fault:
            self._record(fault)
        except (SystemExit, KeyboardInterrupt) as error:
            self._record(_exit_fault(error))
        except BaseException:
            if self.fault is None:  # otherwise the fault is the cause, and is raised instead
                raise

    def _record(self, fault: WorkflowFault) -> None:
        if self.fault is None and not self.sealed:
            self.fault = fault

    def _on_hang(self, reason: str, stack: str) -> None:
        if self.fault is None:
            self.fault = _Hang(located(reason, stack), stack)

    def _recover_from_fault(self, fault: WorkflowFault) -> None:
        if interrupted := asyncio.current_task(self):
            asyncio._leave_task(self, interrupted)
        if isinstance(fault, _Hang) and not fault.stack:  # it was sampled between two callbacks
            fault.stack = self.stack()

    def refuse(self, message: str) -> NoReturn:
        stack = format_places(self._places_here()) or self.stack()
        self.fail(WorkflowFault(located(message, stack), stack))

    def _places_here(self) -> tuple[Place, ...]:
        """Return the calling code's places, after those that created its task if a library did."""
        origin: tuple[Place, ...] = getattr(asyncio.current_task(self), "origin", ())
        return (*origin[-_MOST_PLACES_KEPT:], *user_places(calling_frames(sys._getframe())))

    def _unwind_everything(self) -> None:
        def out_of_time() -> bool:
            return self.fault is not None

        # Cleanup code can add to both. An entry stays until it is dealt with, so that what an
        # interruption leaves behind gets parked.
        while (self._tasks or self._generators) and not out_of_time():
            for task, context in list(self._tasks.values()):
                if not task.done():
                    asyncio._enter_task(self, task)
                    if not context.run(unwind, task.get_coro(), out_of_time):
                        park(task.get_coro())
                    asyncio._leave_task(self, task)
                del self._tasks[id(task)]
            held = self._generators[:]
            for generator, context in held:
                if not context.run(unwind_generator, generator, out_of_time):
                    park(generator)
            del self._generators[: len(held)]

    # Callbacks and timers

    def call_soon(self, callback: Any, *args: Any, context: Context | None = None) -> Handle:  # type: ignore[override]
        handle = Handle(callback, args, self, context)
        if not args and isinstance(task := getattr(callback, "__self__", None), asyncio.Task):
            if type(task) is asyncio.Task:
                self._adopt(task, context)
            if (fault := fault_in_step(task, callback)) is not None:
                self._record(fault)
        if not self.sealed:
            if not self._running and (fault := fault_in_waking(self)) is not None:
                self._record(fault)
                if isinstance(waker := _get_running_loop(), WorkflowLoop):
                    waker._record(fault)
                raise fault
            self._ready.append(handle)
        return handle

    def call_soon_threadsafe(  # type: ignore[override]
        self, callback: Any, *args: Any, context: Context | None = None
    ) -> Handle:
        if threading.get_ident() != self._thread and _get_running_loop() is not self:
            self.refuse_io("use threads", "call_soon_threadsafe")
        return self.call_soon(callback, *args, context=context)

    def run_in_executor(self, executor: Any, func: Any, *args: Any) -> asyncio.Future[Any]:  # type: ignore[override]
        if executor is not IN_PLACE:
            self.refuse_io("use threads", "run_in_executor")
        future = self.create_future()
        try:
            future.set_result(func(*args))
        except Exception as error:
            future.set_exception(error)
        return future

    def call_later(  # type: ignore[override]
        self, delay: float, callback: Any, *args: Any, context: Context | None = None
    ) -> asyncio.TimerHandle:
        return self._start(_Timer(self.time() + delay, callback, args, self, context), delay)

    def call_at(  # type: ignore[override]
        self, when: float, callback: Any, *args: Any, context: Context | None = None
    ) -> asyncio.TimerHandle:
        # Rounded, so that `asyncio.timeout(5)` is a timer of 5 s and not of 4.999999999.
        delay = round(when - self.time(), 6)
        return self._start(_Timer(when, callback, args, self, context), delay)

    def _start(self, timer: _Timer, delay: float) -> _Timer:
        def fire() -> None:
            timer.cancel_at_host = None
            if self.host.semantics >= 2:
                self._latest_due = max(self._latest_due, timer.when())
            if not self.sealed:
                self._ready.append(timer)

        if math.isnan(delay):
            raise ValueError("Invalid delay: NaN (not a number)")
        timer.cancel_at_host = None
        if delay <= 0:
            fire()
        elif delay != math.inf and not self.sealed and self.fault is None:
            timer.cancel_at_host = self.host.start_timer(delay, fire)
        return timer

    def _timer_handle_cancelled(self, timer: _Timer) -> None:
        cancel, timer.cancel_at_host = timer.cancel_at_host, None
        if cancel is not None and not self.sealed:
            cancel()

    def time(self) -> float:
        # Rounding can leave the run's clock just short of a timer that has fired. Code that then
        # waits for the rest, as anyio does, would spin.
        return max(self.host.elapsed(), self._latest_due)

    # Futures, tasks and async generators

    def create_future(self) -> asyncio.Future[Any]:
        return NumberedFuture(loop=self)

    def create_task(
        self,
        coro: Any,
        *,
        name: object = None,
        context: Context | None = None,
        eager_start: bool | None = None,
    ) -> asyncio.Task[Any]:
        if eager_start:
            self.refuse("Workflow code cannot start a task eagerly. Leave out `eager_start`.")
        failing.date_handled(self.steps)
        self.responses.acted()
        number = self._task_count + 1
        context = copy_context() if context is None else context
        task = NumberedTask.__new__(NumberedTask)
        # asyncio files all of a process's tasks in one weak set, which keeps the hash that it first
        # saw. Were that the number, every cached run would collide with every other.
        task.number = object.__hash__(task)
        name = f"Task-{number}" if name is None else str(name)
        NumberedTask.__init__(task, coro, loop=self, name=name, context=context)
        task.number = self._task_count = number
        task.branch = failing.Branch.below(failing.current_branch(), getattr(coro, "__name__", ""))
        if is_library_coroutine(coro):
            task.origin = self._places_here()
        self._hold(task, context)
        return task

    def _hold(self, task: asyncio.Task[Any], context: Context) -> None:
        self._tasks[id(task)] = task, context
        task.add_done_callback(self._on_task_done, context=context)

    def _adopt(self, task: asyncio.Task[Any], context: Context | None) -> None:
        """Hold a task that was built with `asyncio.Task(...)`, as it schedules its first step."""
        if id(task) not in self._tasks and task.get_loop() is self and context is not None:
            self._hold(task, context)

    def _on_task_done(self, task: Any) -> None:
        del self._tasks[id(task)]
        if isinstance(task._exception, WorkflowFault):
            raise task.exception()
        if task._exception is not None and not self.sealed:
            failing.date(task._exception, self.steps)

    def _hold_generator(self, generator: Any) -> None:
        if len(self._generators) >= self._sweep_generators_at and not self.sealed:
            self._generators = [held for held in self._generators if held[0].ag_frame is not None]
            self._sweep_generators_at = max(_FEWEST_GENERATORS_SWEPT, 2 * len(self._generators))
        owner = self._tasks.get(id(asyncio.current_task(self)))
        self._generators.append((generator, owner[1] if owner else copy_context()))

    # The rest of what asyncio asks of a loop

    def call_exception_handler(self, context: dict[str, Any]) -> None:
        # Only a log line, because the garbage collector decides when most of these happen.
        if not self.sealed and self.fault is None:
            _log.error("%s", context.get("message"), exc_info=context.get("exception"))

    default_exception_handler = call_exception_handler

    def get_exception_handler(self) -> None:
        return None

    def get_task_factory(self) -> None:
        return None

    def get_debug(self) -> bool:
        return False

    def set_debug(self, enabled: bool) -> None:
        """There is no debug mode to turn on."""

    def is_running(self) -> bool:
        return self._running

    def is_closed(self) -> bool:
        return self.sealed


class _Hang(WorkflowFault):
    """The watchdog found that the code computed, or blocked, for too long."""


def _exit_fault(error: BaseException) -> WorkflowFault:
    stack = format_user_frames(frame for frame, _ in traceback.walk_tb(error.__traceback__))
    message = (
        f"Workflow code raised {error!r}, which would stop the worker. "
        "Return, or raise an ordinary exception, to end the run."
    )
    fault = WorkflowFault(located(message, stack), stack)
    fault.__cause__ = error
    return fault


def _never_finalize(generator: object) -> None:
    """Without a finalizer hook, collecting an async generator would resume it."""

"""Stops workflow code that never yields, so that the other runs on its thread go on.

One daemon thread samples each guarded call. Once a call is over a limit, every further sample
takes a harder measure:

1. Tell the caller, which stops between two callbacks if the code ever gets there.
2. Raise `Interrupted` in the thread. The code's `finally` blocks run as usual.
3. Raise it again on every line of the code's frames, which no `except` can outlast.

CPython cannot interrupt a computation inside C code, nor a blocking call off the main thread.
Those end as faults when they return.
"""

import ctypes
import gc
import logging
import math
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from types import FrameType

from retoma._replay.loop.frames import calling_frames, format_user_frames, is_user_frame
from retoma._replay.loop.tripwires import Interrupted, Tripwires


def _limit_from(variable: str, default: float) -> float:
    text = os.environ.get(variable, "").strip()
    with suppress(ValueError):
        if (limit := float(text or default)) >= 0:
            return limit or math.inf
    raise ValueError(f"{variable} is {text!r}: give a number of seconds, or 0 for no limit")


cpu_limit = _limit_from("RETOMA_TURN_CPU_LIMIT", 2.0)
"""Seconds of its own thread's CPU time that one guarded call may use."""

blocked_limit = _limit_from("RETOMA_TURN_BLOCKED_LIMIT", 10.0)
"""Seconds that one guarded call may spend in blocking calls."""

_SAMPLE_INTERVAL = 0.1
# A pause of the whole process (SIGSTOP, a garbage collection) counts as no more than this.
_LONGEST_SAMPLE = 0.25
# A thread with more of a core than this is slowed by load, not blocked.
_BLOCKED_CPU_SHARE = 0.02
_STRIKES_BEFORE_LOGGING = 20
# Ignored by default and all but unused, so it is free to wake the main thread from a system call.
_WAKE_SIGNAL: int | None = getattr(signal, "SIGURG", None)

_log = logging.getLogger("retoma.worker")

OnHang = Callable[[str, str], None]
"""Takes the reason and the stack. It is called on the watchdog's thread."""


class _InterruptedForGood(Interrupted):
    """Interrupts code that caught the first interruption, by laying tripwires in its frames."""

    def __init__(self) -> None:
        # Python builds the exception on the interrupted thread, the only one that can trace it.
        watch: _Watch = _local.watch
        if watch.call is not None and watch.call.strikes:
            for frame in filter(is_user_frame, calling_frames(sys._getframe(1))):
                watch.tripwires.lay(frame)


def _on_wake_signal(number: int, frame: FrameType | None) -> None:
    """Entering any Python function is enough for a pending exception to be raised."""


def _raise_in_thread(thread: int, exception: type[BaseException]) -> None:
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), ctypes.py_object(exception))


def _stack_of(thread: int) -> str:
    """Format the workflow's frames on another thread, which goes on running."""
    # On Python 3.11, making a frame object can start a collection. If a finalizer then lets that
    # thread return from the frame, the object points at freed memory.
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        frames = calling_frames(sys._current_frames().get(thread))
    finally:
        if was_enabled:
            gc.enable()
    return format_user_frames(frames)


class _Call:
    """Holds the measurements of one guarded call. Only the watchdog's thread writes them."""

    cpu = 0.0
    blocked = 0.0
    strikes = 0
    last_sample: tuple[float, float] | None = None
    on_hang: OnHang


class _Watch:
    """Holds what one thread shares with the watchdog."""

    def __init__(self) -> None:
        self.call: _Call | None = None
        self.struck = False
        self.tripwires = Tripwires()
        self._striking = threading.Lock()
        self._thread = threading.get_ident()
        self._cpu_time: Callable[[], float] = time.process_time
        if sys.platform == "linux" and hasattr(time, "pthread_getcpuclockid"):
            self._cpu_time = partial(time.clock_gettime, time.pthread_getcpuclockid(self._thread))
        self._is_main = threading.current_thread() is threading.main_thread()
        if self._is_main and _WAKE_SIGNAL and signal.getsignal(_WAKE_SIGNAL) == signal.SIG_DFL:
            signal.signal(_WAKE_SIGNAL, _on_wake_signal)

    def sample(self) -> None:
        if (call := self.call) is None:
            return
        if call.strikes:
            self._strike(call)
        elif reason := self._measure(call):
            stack = _stack_of(self._thread)
            self.struck = True
            with self._striking:
                if self.call is call:
                    call.strikes = 1
                    call.on_hang(reason, stack)

    def _measure(self, call: _Call) -> str | None:
        """Add the time since the last sample, and name the limit that the call is over."""
        now, cpu_now = time.monotonic(), self._cpu_time()
        then, cpu_then = call.last_sample or (now, cpu_now)
        call.last_sample = now, cpu_now
        # Where only the whole process's CPU time is known, other threads add to it.
        call.cpu += min(cpu_now - cpu_then, now - then, _LONGEST_SAMPLE)
        if cpu_now - cpu_then < (now - then) * _BLOCKED_CPU_SHARE:
            call.blocked += min(now - then, _LONGEST_SAMPLE)
        if call.cpu >= cpu_limit:
            return (
                f"Workflow code computed for {cpu_limit:g} s without waiting for anything. "
                "End the loop, move the work into an activity, or raise RETOMA_TURN_CPU_LIMIT."
            )
        if call.blocked >= blocked_limit:
            return (
                f"Workflow code sat in a blocking call for {blocked_limit:g} s. Move the call into "
                "an activity, or use `await asyncio.sleep(...)` to wait. Under a debugger, set "
                "RETOMA_TURN_BLOCKED_LIMIT=0."
            )
        return None

    def _strike(self, call: _Call) -> None:
        # `struck` is set before `call` is read, and `guard` does the reverse, so either this sees
        # that the call has ended or `guard` goes through `stand_down`.
        self.struck = True
        with self._striking:
            if self.call is not call:
                return
            call.strikes += 1
            _raise_in_thread(
                self._thread, Interrupted if call.strikes == 2 else _InterruptedForGood
            )
            if self._is_main and _WAKE_SIGNAL and signal.getsignal(_WAKE_SIGNAL) is _on_wake_signal:  # noqa: SIM102
                if sys.platform != "win32":
                    signal.pthread_kill(self._thread, _WAKE_SIGNAL)
        if call.strikes == _STRIKES_BEFORE_LOGGING:
            _log.error(
                "Workflow code cannot be interrupted, and holds up this worker's other runs:\n%s",
                _stack_of(self._thread),
            )

    def stand_down(self) -> None:
        """Wait out a strike under way, so that its exception is raised here and not later."""
        # Withdrawing the exception instead can hang a traced thread on Python 3.11.
        # The lock is not taken: Python 3.14 may raise before `with` is ready to release it.
        while self._striking.locked():
            pass
        self.struck = False
        self.tripwires.lift()


def guard(work: Callable[[], None], on_hang: OnHang) -> None:
    """Call `work`. If it goes over a limit, call `on_hang`, interrupt it and return."""
    try:
        watch: _Watch = _local.watch
    except AttributeError:
        watch = _watch_this_thread()
    call = _Call()
    call.on_hang = on_hang
    outer = watch.call
    try:
        try:
            watch.call = call
            work()
        finally:
            watch.call = outer
            if watch.struck:
                watch.stand_down()
    except Interrupted:
        # It may have been raised in the `finally` above, but no other can follow it.
        watch.call = outer
        watch.stand_down()


def _watch_this_thread() -> _Watch:
    watch = _local.watch = _Watch()
    with _starting:
        if not _watches:
            threading.Thread(target=_sample_forever, name="retoma-watchdog", daemon=True).start()
        _watches[threading.get_ident()] = watch
    return watch


def _sample_forever() -> None:
    pause = threading.Event()  # unlike `time.sleep`, applications' tests do not replace it
    while not pause.wait(_SAMPLE_INTERVAL):
        for watch in list(_watches.values()):
            try:
                watch.sample()
            except Exception:
                if watch.call is not None:  # otherwise its thread has just ended
                    _log.exception("The watchdog could not check a thread")


def _forget_parent_threads() -> None:
    global _local, _starting
    _local, _starting = threading.local(), threading.Lock()
    _watches.clear()


_local = threading.local()
_starting = threading.Lock()
_watches: dict[int, _Watch] = {}
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_parent_threads)

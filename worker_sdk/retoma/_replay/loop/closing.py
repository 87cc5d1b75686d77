"""Ends the coroutines of an evicted run at once and quietly, even if they resist."""

import ctypes
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import AsyncGeneratorType, CoroutineType
from typing import Any, cast

from retoma._replay.loop.frames import await_chain

# Each `await` in cleanup code takes one round. Code that needs more is taken to be looping.
_ROUNDS = 100
_IGNORE_NEVER_AWAITED = ("ignore", re.compile(".* was never awaited"), RuntimeWarning, None, 0)


def unwind(awaitable: Any, give_up: Callable[[], bool]) -> bool:
    """Raise `GeneratorExit` at each `await` that the code reaches. Says whether it ended.

    `close()` will not do: it abandons an inner coroutine that awaits in a `finally` to the garbage
    collector, and hands the outer one a `RuntimeError` that it may take for a failure.
    """
    for _ in range(_ROUNDS):
        for link, frame in reversed(await_chain(awaitable)):
            if give_up():
                return False
            try:
                link.throw(GeneratorExit())
            except BaseException:  # how an evicted run ends is of no consequence
                if frame and isinstance(link, CoroutineType) and link.cr_frame is None:
                    frame.clear()  # or a kept traceback leaves its locals to the collector
                continue
            break
        else:
            return True
    return False


def unwind_generator(
    generator: "AsyncGeneratorType[Any, Any]", give_up: Callable[[], bool]
) -> bool:
    """Unwind an async generator that is suspended at a `yield`, and return whether it ended."""
    for _ in range(_ROUNDS):
        if generator.ag_frame is None or generator.ag_running or give_up():
            break
        step = generator.athrow(GeneratorExit())
        with suppress(BaseException):
            step.send(None)
            unwind(step, give_up)
    return generator.ag_frame is None


def park(suspended: object) -> None:
    """Leak code that will not end, since collecting it would resume it, even at exit."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(suspended))


@contextmanager
def unawaited_coroutines_allowed() -> Iterator[None]:
    # `warnings.catch_warnings` would undo what other threads do to the filters meanwhile.
    filters = cast(list[object], warnings.filters)
    filters.insert(0, _IGNORE_NEVER_AWAITED)
    try:
        yield
    finally:
        with suppress(ValueError):
            filters.remove(_IGNORE_NEVER_AWAITED)

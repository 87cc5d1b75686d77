"""Finding, and showing, the workflow's own frames among those of asyncio and Retoma."""

import gc
import sys
import traceback
from collections.abc import Iterable
from types import AsyncGeneratorType, CoroutineType, FrameType, GeneratorType
from typing import Any

_LIBRARIES = sys.stdlib_module_names | {"retoma"}
_RESUMABLE = (CoroutineType, GeneratorType, AsyncGeneratorType)
_DEEPEST_SHOWN = 30


def is_user_frame(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).partition(".")[0] not in _LIBRARIES


def calling_frames(frame: FrameType | None) -> list[FrameType]:
    """The frames that led to `frame`, outermost first, back to where the watchdog took over."""
    frames = []
    while frame is not None and (frame.f_code.co_name != "guard" or is_user_frame(frame)):
        frames.append(frame)
        frame = frame.f_back
    return frames[::-1]


def await_chain(awaitable: Any) -> list[tuple[Any, FrameType | None]]:
    """What a suspended coroutine awaits, and so on down: outermost first, each with its frame."""
    chain = []
    while awaitable is not None:
        frame, awaited = _look_inside(awaitable)
        chain.append((awaitable, frame))
        awaitable = awaited
    return chain


def _look_inside(link: Any) -> tuple[FrameType | None, Any]:
    # Asking running code what it awaits reads a stale stack slot on Python 3.11.
    if isinstance(link, CoroutineType):
        return link.cr_frame, None if link.cr_running else link.cr_await
    if isinstance(link, GeneratorType):
        return link.gi_frame, None if link.gi_running else link.gi_yieldfrom
    if isinstance(link, AsyncGeneratorType):
        return link.ag_frame, link.ag_await
    if type(link).__module__ == "builtins":
        # What `__await__()`, `asend()` and `anext()` return has no attribute for what it wraps.
        for wrapped in gc.get_referents(link)[:1]:
            if isinstance(wrapped, _RESUMABLE) or hasattr(wrapped, "throw"):
                return _look_inside(wrapped)
    return None, None


def format_user_frames(frames: Iterable[FrameType | None]) -> str:
    # Between two lines, as on the jump that closes a loop, a frame has no line number.
    lines = [(f, f.f_lineno or f.f_code.co_firstlineno) for f in frames if f and is_user_frame(f)]
    return "".join(traceback.StackSummary.extract(iter(lines[-_DEEPEST_SHOWN:])).format())

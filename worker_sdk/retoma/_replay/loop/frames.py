"""Finds and formats the workflow's own frames among those of asyncio and Retoma."""

import gc
import os
import sys
import traceback
from collections.abc import Iterable, Sequence
from functools import lru_cache
from pathlib import Path
from types import AsyncGeneratorType, CoroutineType, FrameType, GeneratorType
from typing import Any

_LIBRARIES = sys.stdlib_module_names | {"retoma"}
_RESUMABLE = (CoroutineType, GeneratorType, AsyncGeneratorType)
_DEEPEST_SHOWN = 30
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
_RETOMA = str(Path(__file__).parents[2]) + os.sep

Place = tuple[str, int, str]
"""A file, a line in it, and the name of the function."""


def is_user_frame(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).partition(".")[0] not in _LIBRARIES


def calling_frames(frame: FrameType | None) -> list[FrameType]:
    """List the frames that led to `frame`, outermost first, back to the watchdog's `guard`."""
    frames = []
    while frame is not None and (frame.f_code.co_name != "guard" or is_user_frame(frame)):
        frames.append(frame)
        frame = frame.f_back
    return frames[::-1]


def await_chain(awaitable: Any) -> list[tuple[Any, FrameType | None]]:
    """List what a suspended coroutine awaits, outermost first, each with its frame."""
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


def is_library_coroutine(coroutine: Any) -> bool:
    """Say whether a coroutine is from the standard library or an installed package but Retoma."""
    return type(coroutine) is CoroutineType and _is_library(coroutine.cr_code.co_filename)


@lru_cache(maxsize=1024)
def _is_library(file: str) -> bool:
    return not file.startswith(_RETOMA) and (
        file.startswith(_STANDARD_LIBRARY) or "site-packages" in file or "dist-packages" in file
    )


def user_places(frames: Iterable[FrameType | None]) -> list[Place]:
    # Between two lines, as on the jump that closes a loop, a frame has no line number.
    return [
        (
            frame.f_code.co_filename,
            frame.f_lineno or frame.f_code.co_firstlineno,
            frame.f_code.co_name,
        )
        for frame in frames
        if frame and is_user_frame(frame)
    ]


def format_user_frames(frames: Iterable[FrameType | None]) -> str:
    return format_places(user_places(frames))


def format_places(places: Sequence[Place]) -> str:
    """Format the deepest places as a traceback, always with the application's own deepest."""
    shown = list(places[-_DEEPEST_SHOWN:])
    if len(shown) < len(places) and all(_is_library(file) for file, _, _ in shown):
        shown[:0] = [place for place in places if not _is_library(place[0])][-1:] or places[:1]
    return "".join(traceback.StackSummary.from_list([(*place, None) for place in shown]).format())


def located(message: str, stack: str) -> str:
    """Add the application's own deepest line in a formatted stack to a message."""
    lines = [line.strip() for line in stack.splitlines() if line.startswith('  File "')]
    # If the application is itself installed, its line is the outermost.
    own = [line for line in lines if not _is_library(line.split('"')[1])] or lines[:1]
    return f"{message} ({own[-1]})" if own else message


def last_line(stack: str) -> str:
    """Return the innermost frame of a formatted stack, as `File "...", line 1, in f`."""
    lines = [line.strip() for line in stack.splitlines() if line.lstrip().startswith("File ")]
    return lines[-1] if lines else ""

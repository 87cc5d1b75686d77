"""Tracks the time left to the code that is running now, outside workflows."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from threading import Event

# An absolute time on `time.monotonic()`. Threads see it only through a copied context.
current_deadline: ContextVar[float | None] = ContextVar("retoma_deadline", default=None)
# Set once the HTTP client that is being served has gone, for threads, which no cancel reaches.
caller_gone: ContextVar[Event | None] = ContextVar("retoma_caller_gone", default=None)


def time_left() -> float | None:
    """Return the seconds until the current deadline, never negative, or None if there is none."""
    deadline = current_deadline.get()
    return None if deadline is None else max(0.0, deadline - time.monotonic())


@contextmanager
def limited_to(seconds: float | None) -> Iterator[None]:
    """Shrink the budget to at most `seconds` inside the block. This interrupts nothing itself."""
    deadline = current_deadline.get()
    if seconds is not None:
        asked = time.monotonic() + seconds
        deadline = asked if deadline is None else min(deadline, asked)
    token = current_deadline.set(deadline)
    try:
        yield
    finally:
        current_deadline.reset(token)

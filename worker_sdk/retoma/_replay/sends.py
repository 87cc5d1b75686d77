"""Tells a run's equal signals or cancels apart, so that a retry knows them at any step."""

import asyncio
from collections import Counter
from typing import Any
from weakref import WeakKeyDictionary

# The id of the run that it is for, the signal's name, and the digest of its value.
Send = tuple[str, str, bytes]


class Sends:
    """Counts the occurrences of each signal and cancel."""

    def __init__(self) -> None:
        self._counts = Counter[Send]()
        self._last: WeakKeyDictionary[asyncio.Task[Any], tuple[Send, int]] = WeakKeyDictionary()
        self._missed: WeakKeyDictionary[asyncio.Task[Any], dict[Send, int]] = WeakKeyDictionary()

    def occurrence(self, send: Send, recorded: int | None = None) -> int:
        """Take the recorded occurrence, one with which this task missed its run, or the next."""
        task = _task()
        free = self._missed.get(task, {}).pop(send, self._counts[send])
        occurrence = free if recorded is None else recorded
        self._counts[send] = max(self._counts[send], occurrence + 1)
        self._last[task] = send, occurrence
        return occurrence

    def note_missed(self) -> None:
        """Note that this task's last send found no open run, so that its next try is the same."""
        send, occurrence = self._last[_task()]
        self._missed.setdefault(_task(), {})[send] = occurrence


def _task() -> "asyncio.Task[Any]":
    task = asyncio.current_task()
    assert task is not None
    return task

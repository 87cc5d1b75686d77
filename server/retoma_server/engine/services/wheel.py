"""Implements the timer wheel, which caches the due times of the next few seconds."""

import asyncio
from collections.abc import Callable
from heapq import heappop, heappush
from math import ceil

from retoma._shared.clock import Clock

_SLOTS_PER_SECOND = 1000

ItemKey = tuple[bytes, int]


class TimerWheel:
    """Holds items in millisecond slots, and names their runs once a slot's time has passed."""

    def __init__(
        self,
        clock: Clock,
        fire: Callable[[set[bytes]], None],
        late: Callable[[float], None] | None = None,
    ) -> None:
        self._late = late
        self._clock = clock
        self._fire = fire
        self._slots: dict[int, set[ItemKey]] = {}
        self._slot_of: dict[ItemKey, int] = {}
        self._occupied: list[int] = []
        self._alarm: asyncio.TimerHandle | None = None

    def __len__(self) -> int:
        return len(self._slot_of)

    def add(self, run: bytes, step: int, due: float) -> None:
        self.remove(run, step)
        slot = self._slot_of[run, step] = ceil(due * _SLOTS_PER_SECOND)
        if slot not in self._slots:
            self._slots[slot] = set()
            heappush(self._occupied, slot)
            if self._occupied[0] == slot:
                self.wind()
        self._slots[slot].add((run, step))

    def offer(self, run: bytes, step: int, due: float) -> None:
        """Add an item that a scan found, unless a commit has told of it, which may be newer."""
        if (run, step) not in self._slot_of:
            self.add(run, step, due)

    def remove(self, run: bytes, step: int) -> None:
        if (slot := self._slot_of.pop((run, step), None)) is not None:
            self._slots[slot].discard((run, step))

    def wind(self) -> None:
        """Set the alarm for the first slot. Call this too when the clock may have jumped."""
        self.stop()
        if self._occupied:
            delay = self._occupied[0] / _SLOTS_PER_SECOND - self._clock.now()
            delay = max(0, ceil(delay * _SLOTS_PER_SECOND)) / _SLOTS_PER_SECOND
            self._alarm = asyncio.get_running_loop().call_later(delay, self._turn)

    def stop(self) -> None:
        if self._alarm is not None:
            self._alarm.cancel()

    def _turn(self) -> None:
        # The event loop's alarm may ring early, so the clock decides.
        now = self._clock.now()
        runs = set()
        while self._occupied and self._occupied[0] / _SLOTS_PER_SECOND <= now:
            slot = heappop(self._occupied)
            if self._late is not None and self._slots[slot]:
                self._late(now - slot / _SLOTS_PER_SECOND)
            for item in self._slots.pop(slot):
                del self._slot_of[item]
                runs.add(item[0])
        self.wind()
        if runs:
            self._fire(runs)

"""Chooses which of a worker's waiting runs stay in memory."""

import asyncio
import gc
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass

from retoma._replay.instance import Instance
from retoma._replay.weighing import weigh
from retoma._shared.sizes import LARGE

# Values take at most about this many times the bytes of their JSON. Whatever more a run can reach
# is not its own, but a global's.
_MOST_GROWTH = 10
_MOST_GARBAGE = 64 * 1024 * 1024


@dataclass(slots=True)
class Weight:
    """Tracks a run's size. It is weighed again once it may have doubled, and so seldom."""

    size: int = 0
    # The bytes that it has been given since it was last weighed, and before that.
    unweighed: int = 0
    _fed: int = 0
    _weighed: int = 0

    def update(self, instance: Instance, fed: int) -> None:
        """Take in that the run has been given, or has made, this many more bytes."""
        self.unweighed += fed
        if self.unweighed >= max(LARGE, self._weighed // 2) and not instance.ended:
            self._fed += self.unweighed
            most = _MOST_GROWTH * self._fed
            self._weighed, self.unweighed = min(weigh(instance) or most // 2, most), 0
        self.size = self._weighed + self.unweighed


class IdleRuns:
    """Lists the runs that only wait, with the one that has waited longest first."""

    def __init__(self, most_runs: int, most_bytes: int) -> None:
        self._most_runs, self._most_bytes = most_runs, most_bytes
        self._sizes: OrderedDict[bytes, int] = OrderedDict()
        self._bytes = 0

    def __len__(self) -> int:
        return len(self._sizes)

    def add(self, key: bytes, size: int) -> None:
        self._bytes += size - self._sizes.get(key, 0)
        self._sizes[key] = size

    def discard(self, key: bytes) -> None:
        self._bytes -= self._sizes.pop(key, 0)

    def clear(self) -> None:
        self._sizes.clear()
        self._bytes = 0

    def surplus(self) -> Iterator[bytes]:
        """Take out runs until the rest fit."""
        while len(self._sizes) > self._most_runs or self._bytes > self._most_bytes:
            key, size = self._sizes.popitem(last=False)
            self._bytes -= size
            yield key


class Garbage:
    """Collects cycles once many bytes may hang on them. Python itself counts only objects."""

    def __init__(self) -> None:
        self._bytes = 0

    def add(self, size: int) -> None:
        self._bytes += size if size >= LARGE else 0
        if self._bytes > _MOST_GARBAGE:
            self._bytes = 0
            asyncio.get_running_loop().call_soon(gc.collect)

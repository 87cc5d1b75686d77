"""Remembers which limits were lately found to have no room."""

from collections import OrderedDict
from collections.abc import Iterable
from time import monotonic

_REMEMBERED = 2.0


class Contention:
    """Spares attempts a commit that would be refused. Being wrong either way costs only time."""

    def __init__(self) -> None:
        self._until: OrderedDict[str, float] = OrderedDict()

    def __contains__(self, key: str) -> bool:
        return key in self._until and self._until[key] > monotonic()

    def add(self, keys: Iterable[str]) -> None:
        now, until = monotonic(), self._until
        while until and next(iter(until.values())) <= now:
            until.popitem(last=False)
        for key in keys:
            until[key] = now + _REMEMBERED
            until.move_to_end(key)

    def discard(self, key: str) -> None:
        self._until.pop(key, None)

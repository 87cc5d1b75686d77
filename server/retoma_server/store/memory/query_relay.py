"""Keeps in memory the queries that are on their way between servers."""

from collections.abc import Collection
from dataclasses import dataclass

from retoma_server.store.memory.clock import SkippableClock


@dataclass(slots=True)
class _Row:
    """Holds a posted question, and its answer once there is one."""

    posted_at: float
    lane: str
    question: bytes
    taken: bool = False
    answer: bytes | None = None


class MemoryQueryRelay:
    """Implements `QueryRelayStore` in memory."""

    def __init__(self, clock: SkippableClock) -> None:
        self._clock = clock
        self._rows: dict[str, _Row] = {}

    async def post(self, name: str, lane: str, question: bytes) -> None:
        self._rows.setdefault(name, _Row(self._clock.now(), lane, question)).taken = False

    async def take(self, lanes: Collection[str]) -> list[tuple[str, bytes]]:
        taken = []
        for row in self._rows.values():
            if row.lane in lanes and not row.taken and row.answer is None:
                row.taken = True
                taken.append((row.lane, row.question))
        return taken

    async def answer(self, name: str, answer: bytes) -> None:
        if name in self._rows:
            self._rows[name].answer = answer

    async def answers(self, names: Collection[str]) -> dict[str, bytes]:
        rows = self._rows.items()
        return {name: row.answer for name, row in rows if name in names and row.answer is not None}

    async def forget(self, name: str, stale_after: float) -> None:
        self._rows.pop(name, None)
        oldest = self._clock.now() - stale_after
        self._rows = {key: row for key, row in self._rows.items() if row.posted_at >= oldest}

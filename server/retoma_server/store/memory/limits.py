"""Holds permits and awaited keys in memory, and commits to them as `commit_limited` does."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import count

from retoma_server.core.permits import Permit
from retoma_server.store.base import Committed
from retoma_server.store.rows import Rows

_ROUNDING = 1 + 1e-9


@dataclass(slots=True)
class AwaitedRow:
    """Holds a key at which attempts wait."""

    namespace: str
    due: float | None = None
    stamp: int = 0
    closed: bool = True
    unserved: bool = False


class LimitTables:
    """Holds the permits by key, and the keys at which attempts wait."""

    def __init__(self, is_claimed: Callable[[Permit], bool]) -> None:
        self._is_claimed = is_claimed
        self.permits: dict[str, dict[tuple[bytes, int], Permit]] = {}
        self.awaited: dict[str, AwaitedRow] = {}
        self.stamps = count(1)

    def counted(self, key: str, now: float) -> list[Permit]:
        """Return the permits that count under a key, and delete the others."""
        held = {
            place: permit
            for place, permit in self.permits.pop(key, {}).items()
            if (self._is_claimed(permit) if permit.expires_at is None else permit.expires_at > now)
        }
        if held:
            self.permits[key] = held
        return list(held.values())

    def is_closed(self, key: str) -> bool:
        return key in self.awaited and self.awaited[key].closed

    def wake(self, row: AwaitedRow, now: float) -> None:
        row.due, row.stamp = now if row.due is None else min(row.due, now), next(self.stamps)

    def check(self, rows: Rows, committed: Committed) -> None:
        keys = {permit.key for permit in rows.permits}
        used = {key: sum(it.cost for it in self.counted(key, committed.now)) for key in keys}
        for permit in sorted(rows.permits, key=lambda it: (not it.may_pass, it.run)):
            barred = not permit.may_pass and self.is_closed(permit.key)
            used[permit.key] += 0 if barred else permit.extra
            if barred or used[permit.key] > permit.most * _ROUNDING:
                committed.refused.setdefault(permit.run, set()).add(permit.key)
                committed.lost.add(permit.run)

    def write(self, rows: Rows, committed: Committed) -> None:
        for permit in rows.permits:
            if permit.run not in committed.lost:
                self.permits.setdefault(permit.key, {})[permit.run, permit.claim] = permit
        for run, key, namespace, is_awaited in rows.touched:
            if run not in committed.lost and (is_awaited or key in self.awaited):
                self.wake(self.awaited.setdefault(key, AwaitedRow(namespace)), committed.now)
                committed.woke = True

"""Caches the open runs that this server saw last. The commit finds out if one is stale."""

from collections import OrderedDict

from retoma_server.core.run import Run
from retoma_server.store.base import Found

_UNIT_BYTES = 2048


class RunCache:
    """Keeps runs by key and by id, and evicts the least recent once they weigh too much."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._runs: OrderedDict[bytes, tuple[Run, int]] = OrderedDict()
        self._names: dict[tuple[str, str], Found] = {}
        self._weight = 0

    def __contains__(self, key: bytes) -> bool:
        return key in self._runs

    def __len__(self) -> int:
        return len(self._runs)

    def get(self, key: bytes) -> Run | None:
        entry = self._runs.get(key)
        return None if entry is None else entry[0]

    def find(self, namespace: str, run_id: str) -> Found | None:
        return self._names.get((namespace, run_id))

    def keep(self, run: Run) -> None:
        state = run.state
        size = state.inbox_bytes + 64 * len(run.dedupe_keys) + 1024 * len(run.inputs)
        if run.start is not None:
            size += state.held_bytes or run.start.ByteSize()
        weight = 1 + len(run.items) + len(run.inbox) + size // _UNIT_BYTES
        if (entry := self._runs.pop(run.key, None)) is None:
            self._names[state.namespace, state.id] = Found(run.key, state.workflow)
        self._weight += weight - (entry[1] if entry else 0)
        self._runs[run.key] = run, weight
        # The newest stays even if it alone is too heavy, or a wide run would load at every step.
        while self._weight > self._capacity and len(self._runs) > bool(self._capacity):
            self.drop(next(iter(self._runs)))

    def drop(self, key: bytes) -> None:
        if (entry := self._runs.pop(key, None)) is not None:
            run, weight = entry
            self._weight -= weight
            self._names.pop((run.state.namespace, run.state.id), None)

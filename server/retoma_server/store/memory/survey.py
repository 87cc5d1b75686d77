"""What an operator asks of the store as a whole."""

from retoma_server.store.memory.runs import MemoryRuns
from retoma_server.store.survey import PinnedRuns


class MemorySurvey:
    def __init__(self, runs: MemoryRuns) -> None:
        self._runs = runs

    async def pinned(self, namespace: str) -> list[PinnedRuns]:
        ids: dict[str, list[str]] = {}
        for _, run in sorted(self._runs.tables.runs.items()):
            if run.namespace == namespace and run.build and run.closed_at is None:
                ids.setdefault(run.build, []).append(run.id)
        return [PinnedRuns(build, len(names), names[0]) for build, names in ids.items()]

    async def oldest_transaction(self) -> float:
        return 0.0  # each call is atomic, so none is ever open

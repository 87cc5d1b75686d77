"""What an operator asks of the store as a whole."""

from typing import NamedTuple, Protocol


class PinnedRuns(NamedTuple):
    build: str
    open_runs: int
    oldest_run: str


class SurveyStore(Protocol):
    async def pinned(self, namespace: str) -> list[PinnedRuns]:
        """The builds to which open runs are pinned."""

    async def oldest_transaction(self) -> float:
        """The age in seconds of the oldest open transaction, whoever's it is."""

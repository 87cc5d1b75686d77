"""What an operator asks of the database as a whole."""

from retoma_server.store.postgres.database import Database
from retoma_server.store.survey import PinnedRuns


class PostgresSurvey:
    def __init__(self, database: Database) -> None:
        self._fetch = database.fetch

    async def pinned(self, namespace: str) -> list[PinnedRuns]:
        return [PinnedRuns(*row) for row in await self._fetch("pinned_runs", namespace)]

    async def oldest_transaction(self) -> float:
        return float((await self._fetch("oldest_transaction"))[0][0])

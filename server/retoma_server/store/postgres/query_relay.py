"""Keeps in Postgres the queries that are on their way between servers."""

from collections.abc import Collection

from retoma_server.store.postgres.database import Database


class PostgresQueryRelay:
    """Implements `QueryRelayStore` with named SQL statements."""

    def __init__(self, database: Database) -> None:
        self._fetch = database.fetch

    async def post(self, name: str, lane: str, question: bytes) -> None:
        await self._fetch("post_question", name, lane, question)

    async def take(self, lanes: Collection[str]) -> list[tuple[str, bytes]]:
        return [(row[0], row[1]) for row in await self._fetch("take_questions", list(lanes))]

    async def answer(self, name: str, answer: bytes) -> None:
        await self._fetch("answer_question", name, answer)

    async def answers(self, names: Collection[str]) -> dict[str, bytes]:
        return {row[0]: row[1] for row in await self._fetch("question_answers", list(names))}

    async def forget(self, name: str, stale_after: float) -> None:
        await self._fetch("forget_question", name, stale_after)

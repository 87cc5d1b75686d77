"""Keeps in Postgres the queries that are on their way between servers."""

from collections.abc import Collection

from retoma_server.store.postgres.database import Database


class PostgresQueryRelay:
    """Implements `QueryRelayStore` with named SQL statements."""

    def __init__(self, database: Database) -> None:
        self._fetch = database.fetch
        self._cipher = database.cipher

    async def post(self, name: str, lane: str, question: bytes) -> None:
        body = self._cipher.encrypt(question, name.encode(), "question")
        await self._fetch("post_question", name, lane, body)

    async def take(self, lanes: Collection[str]) -> list[tuple[str, bytes]]:
        rows = await self._fetch("take_questions", list(lanes))
        return [(lane, self._cipher.decrypt(it, id.encode(), "question")) for id, lane, it in rows]

    async def answer(self, name: str, answer: bytes) -> None:
        body = self._cipher.encrypt(answer, name.encode(), "answer")
        await self._fetch("answer_question", name, body)

    async def answers(self, names: Collection[str]) -> dict[str, bytes]:
        rows = await self._fetch("question_answers", list(names))
        return {id: self._cipher.decrypt(it, id.encode(), "answer") for id, it in rows}

    async def forget(self, name: str, stale_after: float) -> None:
        await self._fetch("forget_question", name, stale_after)

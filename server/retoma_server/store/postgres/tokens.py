"""Keeps API tokens in Postgres."""

from retoma_server.store.postgres.database import Database
from retoma_server.store.tokens import Token


class PostgresTokens:
    """Implements `TokenStore` with named SQL statements."""

    def __init__(self, database: Database) -> None:
        self._fetch = database.fetch

    async def add(self, digest: bytes, token: Token) -> bool:
        return bool(await self._fetch("add_token", digest, token.namespace, token.name, token.role))

    async def find(self, digest: bytes) -> Token | None:
        rows = await self._fetch("find_token", digest)
        return Token(*rows[0]) if rows else None

    async def all(self) -> list[Token]:
        return [Token(*row) for row in await self._fetch("all_tokens")]

    async def revoke(self, namespace: str, name: str, *, except_digest: bytes = b"") -> bool:
        return bool(await self._fetch("revoke_token", namespace, name, except_digest))

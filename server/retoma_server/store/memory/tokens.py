"""Keeps API tokens in memory."""

from retoma_server.store.memory.clock import SkippableClock
from retoma_server.store.tokens import Token


class MemoryTokens:
    """Implements `TokenStore` in memory."""

    def __init__(self, clock: SkippableClock) -> None:
        self._now = clock.now
        self._tokens: dict[bytes, Token] = {}

    async def add(self, digest: bytes, token: Token) -> bool:
        if digest in self._tokens or self._live(token.namespace, token.name):
            return False
        self._tokens[digest] = token._replace(created_at=self._now(), revoked_at=None)
        return True

    async def find(self, digest: bytes) -> Token | None:
        return self._tokens.get(digest)

    async def all(self) -> list[Token]:
        return sorted(self._tokens.values(), key=lambda it: (it.namespace, it.name, it.created_at))

    async def revoke(self, namespace: str, name: str, *, except_digest: bytes = b"") -> bool:
        digest = self._live(namespace, name)
        if digest is None or digest == except_digest:
            return False
        self._tokens[digest] = self._tokens[digest]._replace(revoked_at=self._now())
        return True

    def _live(self, namespace: str, name: str) -> bytes | None:
        for digest, token in self._tokens.items():
            if token[:2] == (namespace, name) and token.revoked_at is None:
                return digest
        return None

"""Tokens. Only their digests are kept."""

from typing import NamedTuple, Protocol


class Token(NamedTuple):
    namespace: str
    name: str
    role: str
    created_at: float = 0.0
    revoked_at: float | None = None


class TokenStore(Protocol):
    async def add(self, digest: bytes, token: Token) -> bool:
        """False if the digest is known, or a live token of that namespace has the name."""

    async def find(self, digest: bytes) -> Token | None:
        """Revoked tokens too."""

    async def all(self) -> list[Token]:
        """By namespace, name and age."""

    async def revoke(self, namespace: str, name: str, *, except_digest: bytes = b"") -> bool:
        """False if no live token has the name."""

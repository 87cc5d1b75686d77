"""Defines how API tokens are stored."""

from typing import NamedTuple, Protocol


class Token(NamedTuple):
    """Describes an API token, without its secret."""

    namespace: str
    name: str
    role: str
    created_at: float = 0.0
    revoked_at: float | None = None


class TokenStore(Protocol):
    """Keeps API tokens under the digests of their secrets, which are never stored themselves."""

    async def add(self, digest: bytes, token: Token) -> bool:
        """Store a token. Returns False if the digest is known, or a live token has the name."""

    async def find(self, digest: bytes) -> Token | None:
        """Return the token with this digest, even if it is revoked."""

    async def all(self) -> list[Token]:
        """List all tokens by namespace, name and age."""

    async def revoke(self, namespace: str, name: str, *, except_digest: bytes = b"") -> bool:
        """Revoke the live token of this name. Returns False if there is none to revoke."""

"""Creates and revokes API tokens, whose secrets are random or supplied by a deployment."""

import asyncio
import re
from collections.abc import Awaitable, Callable
from hashlib import sha256
from secrets import token_urlsafe
from typing import TypeVar

from retoma._shared.errors import InvalidArgument, NotFound, Unavailable
from retoma._shared.names import check_name, check_namespace
from retoma_server.api.caller import DEFAULT_NAMESPACE
from retoma_server.api.roles import ROLES
from retoma_server.engine.tasks import log
from retoma_server.store.tokens import Token, TokenStore

T = TypeVar("T")

_PAUSES = (0.05, 0.5, 2.0)
_LONGEST_NAME = 200
# A fast hash is safe only for secrets that nobody can guess.
_SHORTEST_SECRET = 24


def digest_of(secret: str) -> bytes:
    return sha256(secret.encode(errors="replace")).digest()


async def create(
    store: TokenStore, name: str, role: str, namespace: str = DEFAULT_NAMESPACE
) -> str:
    """Store a new token and return its secret, which cannot be read again later."""
    secret = f"rtm_{token_urlsafe(32)}"
    digest, token = digest_of(secret), _described(namespace, name, role)

    async def add() -> bool:
        # A try whose acknowledgement was lost has stored this very secret.
        return await store.add(digest, token) or await store.find(digest) is not None

    if not await _persist(add):
        raise InvalidArgument(
            f"namespace {namespace!r} has a token named {name!r} already: "
            "choose another name, or revoke that token first"
        )
    return secret


async def revoke(store: TokenStore, name: str, namespace: str = DEFAULT_NAMESPACE) -> bool:
    """Revoke the live token of a name. Returns False if it had been revoked before this call."""
    wanted = check_namespace(namespace), check_name(name, "the name")
    named = [token for token in await _persist(store.all) if token[:2] == wanted]
    if not named:
        # The name is not repeated, in case it is the secret itself.
        raise NotFound(f"namespace {namespace} has no token of that name: see `retoma token list`")
    if all(token.revoked_at is not None for token in named):
        return False
    await _persist(lambda: store.revoke(*wanted))
    return True


async def _persist(statement: Callable[[], Awaitable[T]]) -> T:
    """Repeat a statement a few times, since one that lost its connection may have committed."""
    for pause in _PAUSES:
        try:
            return await statement()
        except Unavailable:
            await asyncio.sleep(pause)
    return await statement()


def parse_bootstrap(text: str) -> dict[bytes, Token]:
    """Parse entries of `[NAMESPACE/]NAME:ROLE:SECRET`, by digest. No error quotes an entry."""
    tokens: dict[bytes, Token] = {}
    for number, entry in enumerate(re.findall(r"[^,\s\ufeff]+", text), 1):
        which, parts = f"bootstrap token {number}", entry.split(":", 2)
        if len(parts) != 3 or parts[1] not in ROLES:
            raise InvalidArgument(
                f"{which} cannot be read: write [NAMESPACE/]NAME:ROLE:SECRET, "
                f"where ROLE is one of {', '.join(ROLES)}"
            )
        who, role, secret = parts
        if len(secret) < _SHORTEST_SECRET or not (secret.isascii() and secret.isprintable()):
            raise InvalidArgument(
                f"the secret of {which} must be at least {_SHORTEST_SECRET} ASCII characters: "
                "make one with `openssl rand -hex 24`"
            )
        namespace, _, name = who.rpartition("/")
        token = _described(namespace or DEFAULT_NAMESPACE, name, role)
        if digest_of(secret) in tokens or any(token[:2] == it[:2] for it in tokens.values()):
            raise InvalidArgument(f"{which} repeats a name or a secret: give each its own")
        tokens[digest_of(secret)] = token
    return tokens


async def bootstrap(store: TokenStore, tokens: dict[bytes, Token]) -> None:
    """Store the bootstrap tokens.

    A new secret replaces the token of its name, and a revoked secret stays revoked.
    """
    for digest, token in tokens.items():
        known = await store.find(digest)
        if known is None:
            await store.revoke(token.namespace, token.name, except_digest=digest)
            await store.add(digest, token)
        elif known.revoked_at is not None:
            log.warning("a bootstrap token was revoked: give it a new secret", name=token.name)
        elif known[:3] != token[:3]:
            raise InvalidArgument(
                f"the secret of bootstrap token {token.name!r} belongs to the {known.role} token "
                f"{known.namespace}/{known.name}: give it a new secret"
            )


def _described(namespace: str, name: str, role: str) -> Token:
    if role not in ROLES:
        raise InvalidArgument(f"{role!r:.40} is not a role: choose from {', '.join(ROLES)}")
    name = check_name(name, "the token's name", _LONGEST_NAME)
    return Token(check_namespace(namespace), name, role)

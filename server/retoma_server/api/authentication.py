"""Finds the caller that a token stands for, and remembers the result briefly."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import partial
from time import monotonic

from retoma._shared.errors import Unauthenticated, Unavailable
from retoma_server.api.caller import Caller
from retoma_server.api.tokens import digest_of
from retoma_server.engine.engine import Engine

# A token that was in use this recently is still taken while the database does not answer.
_IN_USE = 60.0
# The unary methods that wait. Any other is left to finish, so that a write is answered truly.
WAITING_METHODS = frozenset({"Execute", "Result", "Update", "ReplyResult", "Query", "Poll"})


class Authenticator:
    """Checks tokens against the store, and interrupts the open calls of one that is revoked."""

    def __init__(self, engine: Engine) -> None:
        self._store = engine.store.tokens
        self._tasks = engine.tasks
        # A revocation takes this long to reach a server.
        self._trusted_for = min(1.0, engine.config.heartbeat)
        self._known: dict[bytes, tuple[Caller, float]] = {}
        # For each token, the calls that are open under it, each with its refusal once it has one.
        self._open: dict[bytes, dict[asyncio.Timeout, str]] = {}
        self._watching = False

    async def caller_of(self, secret: str) -> Caller:
        if not secret:
            raise Unauthenticated(
                "this server needs a token: set RETOMA_TOKEN, or send the header "
                "`authorization: Bearer TOKEN`. `retoma token create` makes one"
            )
        digest = digest_of(secret)
        caller, checked_at = self._known.get(digest, (None, 0.0))
        age = monotonic() - checked_at
        if caller is not None and age < self._trusted_for:
            return caller
        if caller is None or age > _IN_USE:
            return await self._look_up(digest)
        # Only this call waits for the answer, and not for long: a lease renewal cannot.
        self._known[digest] = caller, monotonic()
        answered = asyncio.Event()
        self._tasks.spawn(self._check_again(digest, answered))
        alarm = asyncio.get_running_loop().call_later(self._trusted_for / 2, answered.set)
        await answered.wait()
        alarm.cancel()
        return caller if digest in self._known else await self._look_up(digest)

    async def _check_again(self, digest: bytes, answered: asyncio.Event) -> None:
        try:
            await self._look_up(digest)
        except (Unauthenticated, Unavailable):
            pass  # a revoked token has been forgotten, and an outage logs nobody out
        finally:
            answered.set()

    async def _look_up(self, digest: bytes) -> Caller:
        asked_at = monotonic()
        token = await self._store.find(digest)
        if token is None or token.revoked_at is not None:
            self._known.pop(digest, None)
            problem = (
                "the token is unknown" if token is None else f"token {token.name!r} is revoked"
            )
            refusal = f"{problem}: `retoma token create` makes a new one"
            self._interrupt(digest, refusal)
            raise Unauthenticated(refusal)
        while_valid = partial(self._while_valid, digest)
        caller = Caller(token.namespace, token.name, token.role, while_valid=while_valid)
        self._known[digest] = caller, asked_at
        return caller

    @asynccontextmanager
    async def _while_valid(self, digest: bytes) -> AsyncIterator[None]:
        if not self._watching:
            self._watching = True
            self._tasks.every(self._trusted_for / 2, self._check_open)
        calls, limit = self._open.setdefault(digest, {}), asyncio.timeout(None)
        calls[limit] = ""
        try:
            async with limit:
                yield
        except TimeoutError:
            if not calls[limit]:
                raise
            raise Unauthenticated(calls[limit]) from None
        finally:
            del calls[limit]
            if not calls:
                del self._open[digest]

    async def _check_open(self) -> None:
        """Look up the tokens of open calls, which present them only once."""
        stale = monotonic() - self._trusted_for / 2
        for digest in list(self._open):
            if digest not in self._known or self._known[digest][1] < stale:
                with suppress(Unauthenticated):
                    await self._look_up(digest)

    def _interrupt(self, digest: bytes, refusal: str) -> None:
        calls = self._open.get(digest, {})
        for limit in [limit for limit, refused in calls.items() if not refused]:
            calls[limit] = refusal
            limit.reschedule(0)

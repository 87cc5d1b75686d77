"""From a token to a caller, with a brief memory."""

import asyncio
from time import monotonic

from retoma._errors import RetomaError, Unauthenticated
from retoma_server.api.caller import Caller
from retoma_server.engine.engine import Engine
from retoma_server.tokens import digest_of

# A token that was in use this recently is still taken while the database does not answer.
_IN_USE = 60.0


class Authenticator:
    def __init__(self, engine: Engine) -> None:
        self._store = engine.store.tokens
        self._tasks = engine.tasks
        # A revocation takes this long to reach a server.
        self._trusted_for = min(1.0, engine.config.pulse)
        self._known: dict[bytes, tuple[Caller, float]] = {}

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
        except RetomaError:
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
            raise Unauthenticated(f"{problem}: `retoma token create` makes a new one")
        caller = Caller(token.namespace, token.name, token.role)
        self._known[digest] = caller, asked_at
        return caller

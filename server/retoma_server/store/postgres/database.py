"""Manages the connections to Postgres: a small pool that heals itself, and one listener."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from typing import Any
from urllib.parse import urlsplit

import asyncpg

from retoma._shared.errors import InvalidArgument, Unavailable
from retoma_server.store.encryption.cipher import Cipher
from retoma_server.store.errors import Aborted, Cause, Rejected, cause_of
from retoma_server.store.migrate import migrate as apply_migrations
from retoma_server.store.migrate import schema_version
from retoma_server.store.postgres.statements import STATEMENTS

_CONNECT_TIMEOUT = 5.0
# A statement that takes longer is taken for a dead connection.
_STATEMENT_TIMEOUT = 30.0
# A plan that was made while a table was small is still in use when that table is large.
_CACHED_PLANS = {"enable_seqscan": "off", "jit": "off"}
# A pooler refuses these, so they are set only on direct connections.
_DIRECT = _CACHED_PLANS | {"default_transaction_isolation": "read committed"}
# A server that freezes or is cut off within a transaction must not hold up the others for good.
_GIVE_UP_LOCKS = "SET LOCAL idle_in_transaction_session_timeout = '5s'"
_ARRAY_TYPES = "$1::bytea[], $2::int8[], $3::int4[], $4::int2[], $5::float8[], $6::bool[]"
_LOST = (OSError, asyncpg.InterfaceError, asyncpg.InternalClientError)


def location(url: str) -> str:
    """Say where a database is, without its credentials."""
    try:
        parts = urlsplit(url)
    except ValueError:
        return "the given URL"
    if "@" in parts.path + parts.query + parts.fragment:
        return "the given URL"  # an unescaped password has run on past the host
    return parts.netloc.rpartition("@")[2] + parts.path


def _next_host_first(url: str) -> str:
    """Move a URL's first host to the end, since asyncpg does not go on from a silent host."""
    parts = urlsplit(url)
    user, at, hosts = parts.netloc.rpartition("@")
    first, comma, others = hosts.partition(",")
    return url.replace(parts.netloc, f"{user}{at}{others},{first}", 1) if comma else url


async def _learn_array_types(connection: asyncpg.Connection) -> None:
    """Make asyncpg look up the array types now, inside a transaction.

    It turns JIT off to look a type up, and a pooler keeps that only within a transaction.
    """
    try:
        async with asyncio.timeout(_STATEMENT_TIMEOUT), connection.transaction():
            await connection.fetch(f"SELECT {_ARRAY_TYPES}", *[[]] * _ARRAY_TYPES.count("$"))
    except BaseException:
        connection.terminate()
        raise


class Database:
    """Runs named statements on pooled connections, and turns failures into the store's errors."""

    def __init__(
        self,
        url: str,
        *,
        listen_url: str | None = None,
        listen: bool = True,
        pool_size: int = 10,
        cipher: Cipher | None = None,
    ) -> None:
        self._url = url
        # What the parts of the store encrypt with.
        self.cipher = cipher or Cipher()
        self._listen_url = listen_url
        self._may_listen = listen
        # For each URL, the same with its hosts in the order in which to try them.
        self._ordered: dict[str, str] = {}
        self.pooled = False
        self._idle: list[asyncpg.Connection] = []
        self._room = asyncio.Semaphore(pool_size)
        self._listener: asyncpg.Connection | None = None
        self._closed = False
        # Told of each failure: its cause, the statement's name, and the error's class and code.
        self.on_error: Callable[[Cause, str, str], None] = lambda *_: None

    async def open(self, *, migrate: bool = True) -> int:
        """Connect and, with `migrate`, bring the schema up to date. Returns its version."""
        if not self._url.startswith(("postgres://", "postgresql://")):
            raise InvalidArgument(
                "the database URL must look like postgresql://user:password@host:5432/database"
            )
        try:
            connection = await self._connect(self._url, cache=False)
        except ValueError:
            raise InvalidArgument(
                "the database URL cannot be read: check its port and options, and percent-encode "
                "special characters in its password"
            ) from None
        except (*_LOST, asyncpg.PostgresError) as error:
            raise self._unreachable(error) from None
        try:
            # A pooler makes up the process id that it reports, and loses prepared statements.
            backend = await connection.fetchval("SELECT pg_backend_pid()")
            self.pooled = backend != connection.get_server_pid()
            return await (apply_migrations if migrate else schema_version)(connection)
        except (*_LOST, asyncpg.PostgresError) as error:
            raise self._unreachable(error) from None
        finally:
            connection.terminate()

    async def fetch(self, name: str, *args: Any, urgent: bool = False) -> list[asyncpg.Record]:
        """Run a named statement. An `urgent` one does not queue behind slow readers."""
        if not urgent:
            async with self._room:
                return await self.fetch(name, *args, urgent=True)
        connection = await self._take()
        # Not asyncpg's own timeout, which waits for the server to confirm the cancellation.
        guard = asyncio.get_running_loop().call_later(_STATEMENT_TIMEOUT, connection.terminate)
        try:
            rows = await connection.fetch(STATEMENTS[name], *args)
        except BaseException as error:
            raise self._failed(connection, name, error) from None
        finally:
            guard.cancel()
        self._give_back(connection)
        return rows

    async def fetch_read_committed(self, name: str, *args: Any) -> list[asyncpg.Record]:
        """Run a statement at the level read committed, whatever the database's default is."""
        if not self.pooled:
            return await self.fetch(name, *args, urgent=True)
        async with self.transaction() as connection:
            return await connection.fetch(STATEMENTS[name], *args)

    @asynccontextmanager
    async def transaction(self) -> AsyncIterator[asyncpg.Connection]:
        async with self._room:
            connection = await self._take()
            guard = asyncio.get_running_loop().call_later(_STATEMENT_TIMEOUT, connection.terminate)
            try:
                async with connection.transaction(isolation="read_committed"):
                    await connection.execute(_GIVE_UP_LOCKS)
                    yield connection
            except BaseException as error:
                raise self._failed(connection, "transaction", error) from None
            finally:
                guard.cancel()
            self._give_back(connection)

    async def listen(self, channel: str, on_text: Callable[[str], None]) -> bool:
        if self._listener is not None and not self._listener.is_closed():
            return True
        if not self._may_listen or (self.pooled and not self._listen_url):
            return False
        try:
            self._listener = await self._connect(self._listen_url or self._url, cache=False)
            await self._listener.add_listener(channel, lambda *event: on_text(str(event[-1])))
        except (*_LOST, asyncpg.PostgresError):
            self._drop_listener()
            return False
        return True

    async def close(self) -> None:
        self._closed = True
        self._drop_listener()
        while self._idle:
            with suppress(Exception):
                await self._idle.pop().close(timeout=1)

    async def _connect(self, url: str, *, cache: bool) -> asyncpg.Connection:
        ordered = self._ordered.get(url, url)
        for _ in range(urlsplit(url).netloc.rpartition("@")[2].count(",")):
            try:
                return await self._connect_once(ordered, cache)
            except (TimeoutError, asyncpg.PostgresError, asyncpg.InterfaceError):
                ordered = self._ordered[url] = _next_host_first(ordered)
        return await self._connect_once(ordered, cache)

    async def _connect_once(self, url: str, cache: bool) -> asyncpg.Connection:
        connection: asyncpg.Connection = await asyncpg.connect(  # type: ignore[call-overload]
            url,
            timeout=_CONNECT_TIMEOUT,
            statement_cache_size=200 if cache else 0,
            max_cached_statement_lifetime=0,
            target_session_attrs="read-write",
            server_settings={"application_name": "retoma"} | (_DIRECT if cache else {}),
        )
        return connection

    async def _take(self) -> asyncpg.Connection:
        while self._idle:
            if not (connection := self._idle.pop()).is_closed():
                return connection
        try:
            connection = await self._connect(self._url, cache=not self.pooled)
            if self.pooled:
                await _learn_array_types(connection)
            return connection
        except (*_LOST, asyncpg.PostgresError) as error:
            raise self._unreachable(error) from None

    def _give_back(self, connection: asyncpg.Connection) -> None:
        if self._closed:
            connection.terminate()
        else:
            self._idle.append(connection)

    def _failed(
        self, connection: asyncpg.Connection, name: str, error: BaseException
    ) -> BaseException:
        state = getattr(error, "sqlstate", "")
        if state and (cause := cause_of(state)) != Cause.OUTAGE and not connection.is_closed():
            self._give_back(connection)
            # Only the class and the code: Postgres's own message may quote a payload.
            kind = f"{type(error).__name__}, {state}"
            self.on_error(cause, name, kind)
            message = f"Postgres refused a statement ({kind})"
            return Rejected(message) if cause == Cause.DATA else Aborted(message, cause)
        connection.terminate()
        if not state and not isinstance(error, _LOST):
            return error
        # The other connections lead to the same place, which may now be dead or a standby.
        while self._idle:
            self._idle.pop().terminate()
        self._drop_listener()
        return self._unreachable(error)

    def _drop_listener(self) -> None:
        if self._listener is not None:
            self._listener.terminate()
            self._listener = None

    def _unreachable(self, error: BaseException) -> Unavailable:
        state = getattr(error, "sqlstate", "") or ""
        short = cause_of(state) == Cause.RESOURCES
        self.on_error(Cause.RESOURCES if short else Cause.OUTAGE, "connect", type(error).__name__)
        cause = str(error).partition("\n")[0] or type(error).__name__
        return Unavailable(
            f"the database at {location(self._url)} cannot be used ({cause}): "
            "check that Postgres is running and that the URL is right"
        )

"""Assembles one server from a store, an engine, and the two ports in front of them."""

import asyncio
import errno
import socket
from collections.abc import Iterator
from contextlib import AsyncExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import structlog
from aiohttp import web

from retoma._shared.errors import InvalidArgument
from retoma_server import exposure
from retoma_server.api import tokens
from retoma_server.api.router import Api
from retoma_server.core.quotas import Limits
from retoma_server.engine.config import Config
from retoma_server.engine.engine import Engine
from retoma_server.engine.services.retention import Retention
from retoma_server.rpc.server import RpcServer
from retoma_server.store.encryption.keys import read_keys
from retoma_server.store.postgres import PostgresStore, key_registry, sizing
from retoma_server.store.postgres.database import Database
from retoma_server.web.app import application
from retoma_server.web.bad_requests import request_log
from retoma_server.web.public import PublicUrl

_log = structlog.get_logger("retoma.server")

# How long the last answers get to leave, once all that was accepted is committed.
_DRAIN = 0.5
# An index entry holds 2,704 bytes. One name must fit beside a namespace and a suffix.
_LONGEST_NAME = 2500
# A lane has up to four names, two namespaces and a flow.
_SAFE_NAME = 600
_LARGEST_VALUE = 2**30


@dataclass(frozen=True)
class Settings:
    """Holds all that configures a server. `cli.flags` makes a flag of each field."""

    database_url: str = field(repr=False)
    host: str = "127.0.0.1"
    """The address that both ports bind to. Beyond loopback it needs --auth."""
    port: int = 7466
    """For gRPC: workers and clients. Zero picks a free port."""
    http_port: int = 7467
    """For the console, the HTTP API, health and metrics. Zero picks a free port."""
    listen_url: str | None = field(default=None, repr=False)
    """A direct URL for LISTEN, when `database_url` leads through a transaction pooler."""
    listen: bool = True
    """Hear from other servers by LISTEN. Without it they are polled, which is slower."""
    pool_size: int | None = None
    """The most connections that this server opens to Postgres, at least 4. The default is 20, or
    fewer if the database allows no more."""
    auth: bool = False
    """Require a token of every caller. Health, readiness and metrics need none."""
    allow_unauthenticated: bool = False
    """Serve beyond loopback without --auth, where something else guards both ports."""
    bootstrap_tokens: str | None = field(default=None, repr=False)
    """Tokens to create at start, as `[NAMESPACE/]NAME:ROLE:SECRET` with commas between."""
    allowed_hosts: str | None = None
    """Names by which the HTTP port is reached, with commas between; `*.example.com` and `*` work.
    Addresses and `localhost` need no entry."""
    public_url: str | None = None
    """Where people reach the HTTP port through a proxy, such as `https://example.com/retoma`.
    Links and cookies follow its path, and its host needs no entry in --allowed-hosts."""
    tls_cert: Path | None = None
    """A PEM certificate chain. With its key, both ports speak only TLS."""
    tls_key: Path | None = None
    """The certificate's private key, as PEM."""
    encryption_keys: str | None = field(default=None, repr=False)
    """Encrypt what is stored, with keys from `retoma keys new` and commas between. The first
    writes, and all read. Its variable or the file keeps them out of the process list."""
    encryption_keys_file: Path | None = None
    """A file that holds those keys."""
    retention: float = 30 * 24 * 3600.0
    """How long ended runs are kept: a duration, or `forever`."""
    decision_retention: float = 365 * 24 * 3600.0
    """How long the record of who answered each approval is kept: a duration, or `forever`."""
    drain: float = 0.0
    """How long a stopping server serves on with /readyz failing, so that a load balancer and its
    callers can move to the others. It takes a second signal to stop sooner."""
    engine: Config = field(default_factory=Config)


class Server:
    """Serves both ports for the length of an `async with Server(settings)` block."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.port = self.http_port = 0
        self._stack = AsyncExitStack()

    @property
    def address(self) -> str:
        return _join(self.settings.host, self.port)

    @property
    def http_url(self) -> str:
        scheme = "https" if self.settings.tls_cert else "http"
        return f"{scheme}://{_join(self.settings.host, self.http_port)}"

    async def __aenter__(self) -> Self:
        try:
            await self._start()
        except BaseException:
            await self._stack.aclose()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        try:
            self.api.leaving = True
            await self._rpc.set_serving(False)
            if self.settings.drain:
                await asyncio.sleep(self.settings.drain)
            await self.engine.drain()
        finally:
            await self._stack.aclose()

    async def _start(self) -> None:
        settings, stack = self.settings, self._stack
        check_sizes(settings)
        _warn_of_sizes(settings.engine.limits)
        if not (settings.auth or settings.allow_unauthenticated):
            exposure.require_loopback(settings.host)
        tls = exposure.load_tls(settings.tls_cert, settings.tls_key)
        first_tokens = tokens.parse_bootstrap(settings.bootstrap_tokens or "")
        if first_tokens and not settings.auth:
            raise InvalidArgument(
                "there are bootstrap tokens, which nothing would check: add --auth"
            )
        keys = read_keys(settings.encryption_keys, settings.encryption_keys_file)
        PublicUrl.parse(settings.public_url)
        check_ports(settings.host, settings.port, settings.http_port)
        database = Database(
            settings.database_url,
            listen_url=settings.listen_url,
            listen=settings.listen,
            pool_size=settings.pool_size,
            cipher=key_registry.cipher_for(keys),
        )
        stack.push_async_callback(database.close)
        await database.open(serve=True)
        await key_registry.register(database)

        engine = self.engine = Engine(PostgresStore(database), settings.engine)
        engine.add(Retention(engine, settings.retention, settings.decision_retention))
        database.on_error = engine.database_errors.record
        api = self.api = Api(engine, authenticates=settings.auth)
        await tokens.bootstrap(engine.store.tokens, first_tokens)
        stack.push_async_callback(engine.stop)
        await engine.start()

        # A third of the drain for the balancer to notice, one for connections to be renewed, and
        # one for the last calls to end.
        rpc = self._rpc = RpcServer(api, connection_age=settings.drain / 3)
        try:
            self.port = await rpc.start(
                _join(settings.host, settings.port), tls.rpc if tls else None
            )
        except RuntimeError:  # gRPC gives no reason, and the port was free a moment ago
            _check_port(settings.host, settings.port, "--port")
            raise
        stack.push_async_callback(rpc.stop, _DRAIN)
        engine.tasks.every(
            settings.engine.heartbeat,
            lambda: rpc.set_serving(not api.problem),
        )

        app = application(api, (settings.host, settings.allowed_hosts or ""), settings.public_url)
        runner = web.AppRunner(
            app,
            access_log=None,
            logger=request_log,
            handler_cancellation=True,
            shutdown_timeout=_DRAIN,
        )
        await runner.setup()
        stack.push_async_callback(runner.cleanup)
        site = web.TCPSite(
            runner, settings.host, settings.http_port, ssl_context=tls.http if tls else None
        )
        with _naming_the_cause(settings.host, settings.http_port, "--http-port"):
            await site.start()
        self.http_port = runner.addresses[0][1]


def check_sizes(settings: Settings) -> None:
    """Refuse the sizes that Postgres would take at first, and fail on later."""
    sizing.check_size(settings.pool_size)
    if (longest := settings.engine.limits.name_bytes) > _LONGEST_NAME:
        raise InvalidArgument(
            f"--max-name-bytes is {longest}, but a name must fit in an entry of a Postgres index: "
            f"give at most {_LONGEST_NAME}"
        )


def _warn_of_sizes(limits: Limits) -> None:
    if limits.name_bytes > _SAFE_NAME:
        _log.warning(
            f"--max-name-bytes is over {_SAFE_NAME}, so Postgres may refuse a write that has "
            "several long names in one entry of an index"
        )
    for flag, size in (("payload", limits.payload_bytes), ("webhook", limits.webhook_bytes)):
        if size >= _LARGEST_VALUE:
            _log.warning(f"--max-{flag}-bytes is {size}, but Postgres holds no value of 1 GiB")


def check_ports(host: str, port: int, http_port: int) -> None:
    """Fail before anything is started or stored, and more clearly than gRPC would."""
    if port and port == http_port:
        raise InvalidArgument(f"--port and --http-port are both {port}: give each its own")
    _check_port(host, port, "--port")
    _check_port(host, http_port, "--http-port")


def _check_port(host: str, port: int, flag: str) -> None:
    if not 0 <= port <= 65535:
        raise InvalidArgument(f"{flag} is {port}: give a port from 1 to 65535")
    with _naming_the_cause(host, port, flag):
        family = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0][0]
        socket.create_server((host, port), family=family).close()


@contextmanager
def _naming_the_cause(host: str, port: int, flag: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            problem = f"is in use: stop what listens there, or choose another with {flag}"
        else:
            problem = f"cannot be used ({error.strerror}): check --host and {flag}"
        raise InvalidArgument(f"port {port} on {host} {problem}") from None


def _join(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"

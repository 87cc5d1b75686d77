"""How each system is started: empty, durable, on loopback, with no telemetry and no UI."""

import asyncio
import json
import sys
from collections.abc import Callable
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import asyncpg

from . import install
from .adapters import Target
from .processes import BenchError, connect, free_ports, http

APPS = f"{__package__}.adapters"

# Postgres itself waits 2 ms before each flush of its log, as it would for a disk across a network.
# Unlike a proxy, this takes no processor time from the systems and leaves reads alone.
SLOW_COMMIT = {"commit_delay": "2000", "commit_siblings": "0"}

# Eight servers need more than the default.
_ROOMY = {"max_connections": "200"}

TEMPORAL_SETTINGS = {
    "frontend.enableServerVersionCheck": False,
    "system.enableActivityEagerExecution": True,
    "matching.numTaskqueueReadPartitions": 1,
    "matching.numTaskqueueWritePartitions": 1,
    "frontend.rps": 100_000,
    "frontend.namespaceRPS": 100_000,
    "frontend.namespaceCount": 100_000,
    "frontend.persistenceMaxQPS": 100_000,
    "history.rps": 100_000,
    "history.persistenceMaxQPS": 100_000,
    "history.transferProcessorMaxPollRPS": 100_000,  # The default makes each task wait 50 ms.
    "history.timerProcessorMaxPollRPS": 100_000,
    "matching.rps": 100_000,
    "matching.persistenceMaxQPS": 100_000,
}


@contextmanager
def postgres(directory, settings):
    from retoma_server.embedded import EmbeddedPostgres

    settings = {"fsync": "on", "synchronous_commit": "on"} | settings
    with EmbeddedPostgres(directory / "postgres", settings=settings) as database:
        asyncio.run(_require_settings(database.url, settings))
        yield database.url


async def _require_settings(url, settings):
    connection = await asyncpg.connect(url)
    try:
        for name, wanted in settings.items():
            if (found := await connection.fetchval("SELECT current_setting($1)", name)) != wanted:
                raise BenchError(f"Postgres runs with {name}={found}, not {wanted}")
    finally:
        await connection.close()


async def _new_database(url, name):
    connection = await asyncpg.connect(url)
    try:
        await connection.execute(f"CREATE DATABASE {name}")
    finally:
        await connection.close()
    return f"{url.rpartition('/')[0]}/{name}"


def retoma(stack, processes, servers=1, settings=None, flags=(), balancer=None, apart=False):
    """Each server has a worker of its own, unless a `balancer` is all that the one worker knows.

    Servers that are `apart` have a database each, in the same Postgres, and so never meet.
    """
    url = stack.enter_context(postgres(processes.directory, _ROOMY | (settings or {})))
    program = Path(sys.executable).with_name("retoma")
    started = []
    for number in range(1, servers + 1):
        name, (port, http_port) = f"server{number}", free_ports(2)
        ports = ["--port", port, "--http-port", http_port]
        its_url = asyncio.run(_new_database(url, name)) if apart and number > 1 else url
        processes.start(name, program, "server", "--database-url", its_url, *ports, *flags)
        processes.wait_until(name, partial(http, http_port, "/readyz"))
        started.append(SimpleNamespace(address=f"127.0.0.1:{port}", http_port=http_port))
    addresses = [server.address for server in started]
    if balancer:
        from tests.support.balancers import Balancer

        front = Balancer(balancer, processes.directory, tls=False)
        processes.start(balancer, *front.command(started))
        processes.wait_until(balancer, partial(connect, front.port))
        addresses = [front.address]
    for number, address in enumerate(addresses):
        name = f"worker{number + 1 if number else ''}"
        processes.start(name, program, "worker", f"{APPS}.retoma_app", "--address", address)
    return Target(
        "retoma",
        address=",".join(addresses),
        admin_address=f"127.0.0.1:{http_port}",
        database_url=url,
        pids=processes.pids,
    )


def encrypted(stack, processes, flags=()):
    from retoma_server.store.encryption.keys import Key

    return retoma(stack, processes, flags=["--encryption-keys", Key().text, *flags])


def dbos(stack, processes, settings=None):
    """DBOS is a library, so the client process is all of it."""
    url = stack.enter_context(postgres(processes.directory, settings or {}))
    return Target("dbos", database_url=url)


def restate(stack, processes):
    node, ingress, admin, worker = free_ports(4)
    config = processes.directory / "restate.toml"
    config.write_text(f"""
        listen-mode = "tcp"
        bind-ip = "127.0.0.1"
        bind-port = {node}
        advertised-host = "127.0.0.1"
        default-num-partitions = 1
        disable-telemetry = true
        log-filter = "warn"
        [admin]
        bind-address = "127.0.0.1:{admin}"
        disable-web-ui = true
        [ingress]
        bind-address = "127.0.0.1:{ingress}"
    """)
    processes.start("server", install.RESTATE, "--no-logo", "--config-file", config)
    processes.start(
        "worker",
        *(install.PYTHON, "-m", "granian", f"{APPS}.restate_app:app", "--interface", "asginl"),
        *("--http", "2", "--loop", "uvloop", "--no-ws", "--host", "127.0.0.1", "--port", worker),
    )
    processes.wait_until("worker", partial(connect, worker))
    deployment = json.dumps({"uri": f"http://127.0.0.1:{worker}"})
    processes.wait_until("server", partial(http, admin, "/deployments", deployment))
    processes.wait_until("server", partial(http, ingress, "/three_steps/ready/run", "0"))
    return Target("restate", f"127.0.0.1:{ingress}", f"127.0.0.1:{admin}", pids=processes.pids)


def temporal(stack, processes):
    (port,) = free_ports(1)
    address = f"127.0.0.1:{port}"
    processes.start(
        "server",
        *(install.TEMPORAL, "server", "start-dev", "--headless", "--disable-config-file"),
        *("--ip", "127.0.0.1", "--port", port, "--db-filename", "temporal.db"),
        *("--sqlite-pragma", "journal_mode=WAL", "--sqlite-pragma", "synchronous=FULL"),
        *(f"--dynamic-config-value={k}={json.dumps(v)}" for k, v in TEMPORAL_SETTINGS.items()),
        env={"TEMPORAL_VERSION_CHECK_DISABLED": "1"},
    )
    processes.wait_until("server", partial(connect, port))
    processes.start("worker", install.PYTHON, "-m", f"{APPS}.temporal_app", address)
    return Target("temporal", address, pids=processes.pids)


@dataclass(frozen=True)
class System:
    engine: str
    start: Callable[..., Target]
    """Takes an `ExitStack`, which closes after the processes have ended, and the `Processes`."""

    @property
    def python(self):
        return sys.executable if self.engine == "retoma" else install.PYTHON


SYSTEMS = {
    "retoma": System("retoma", retoma),
    "restate": System("restate", restate),
    "dbos": System("dbos", dbos),
    "temporal": System("temporal", temporal),
    **{
        f"retoma-{count}-servers": System("retoma", partial(retoma, servers=count))
        for count in (2, 4, 8)
    },
    "retoma-8-apart": System("retoma", partial(retoma, servers=8, apart=True)),
    "retoma-nginx": System("retoma", partial(retoma, balancer="nginx")),
    "retoma-nginx-2-servers": System("retoma", partial(retoma, servers=2, balancer="nginx")),
    "retoma-haproxy-2-servers": System("retoma", partial(retoma, servers=2, balancer="haproxy")),
    "retoma-slow-commit": System("retoma", partial(retoma, settings=SLOW_COMMIT)),
    "retoma-encrypted": System("retoma", encrypted),
    "dbos-slow-commit": System("dbos", partial(dbos, settings=SLOW_COMMIT)),
}

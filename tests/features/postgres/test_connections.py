"""Limits on connections, connections that die in silence, and what is refused at the start."""

import asyncio
from secrets import token_urlsafe

import asyncpg
import pytest
from structlog.testing import capture_logs

from retoma import InvalidArgument, RetomaError
from retoma_server.core import lanes
from retoma_server.core.quotas import Limits
from retoma_server.engine.config import Config
from retoma_server.server import _SAFE_NAME
from retoma_server.store.postgres import database as database_module
from retoma_server.store.postgres import listener, pool
from retoma_server.store.postgres.database import Database
from retoma_server.store.postgres.statements import STATEMENTS
from tests.faults.production.common import TALLY, connected, doubling, pair
from tests.support.cluster import Cluster
from tests.support.hosted import PASSWORD
from tests.support.pgbouncer import pgbouncer
from tests.support.processes import free_port
from tests.support.proxy import Proxy
from tests.support.waiting import until


async def burst(client, runs=60):
    results = await asyncio.gather(*(client.execute(doubling, n) for n in range(runs)))
    assert results == [2 * n for n in range(runs)]


@pytest.mark.parametrize(("servers", "limit"), [(1, 5), (2, 6)])
async def test_a_role_with_few_connections_serves_a_burst(hosted, servers, limit):
    name = await hosted.tenant(role=f"CONNECTION LIMIT {limit}")
    async with Cluster(hosted.url(name, "sslmode=require&channel_binding=require")) as cluster:
        started = await pair(cluster) if servers == 2 else [(await cluster.start()).main]
        errors = []
        for server in started:
            assert server.engine.store.database.pool_size == limit - 1
            server.engine.store.database.on_error = lambda *error: errors.append(error)
        client = await cluster.connect(started[0])
        await cluster.worker(*TALLY, client=await cluster.connect(started[-1]))
        await burst(client)
        assert errors == []


async def test_the_pool_never_grows_past_its_size(database_url):
    database = Database(database_url, pool_size=6)
    await database.listen("retoma", print)
    await asyncio.gather(*(database.fetch("definitions", urgent=n % 2) for n in range(100)))
    async with connected(database_url) as connection:
        opened = await connection.fetchval(
            "SELECT count(*) FROM pg_stat_activity "
            "WHERE datname = current_database() AND application_name = 'retoma'"
        )
    assert opened == 5  # the sixth is kept for the heartbeat
    await database.close()


@pytest.mark.parametrize("query", ["", "?pgbouncer=true"])
async def test_slow_readers_hold_up_no_commit(database_url, query, monkeypatch):
    monkeypatch.setitem(STATEMENTS, "slow", "SELECT pg_advisory_xact_lock_shared(1)")
    database = Database(database_url + query, pool_size=4)
    async with connected(database_url) as holder:
        await holder.execute("SELECT pg_advisory_lock(1)")
        readers = asyncio.gather(*(database.fetch("slow") for _ in range(4)))
        await until(database._ordinary_room.locked)
        commit = asyncio.create_task(database.fetch_read_committed("definitions"))
        await until(lambda: commit.done())
    assert (await commit, len(await readers)) == ([], 4)
    await database.close()


@pytest.mark.parametrize(
    ("tenant", "settings", "said"),
    [
        ({"role": "CONNECTION LIMIT 3"}, {}, "role's CONNECTION LIMIT allows 3 connections"),
        ({"database": "CONNECTION LIMIT 5"}, {"pool_size": 6}, "is 6, but the database's"),
        ({"database": "ENCODING 'LATIN1'"}, {}, "encoding is LATIN1"),
        ({}, {"pool_size": 0}, "at least 4"),
        ({}, {"engine": Config(limits=Limits(name_bytes=8192))}, "at most 2500"),
    ],
)
async def test_what_would_fail_later_is_refused_at_the_start(hosted, tenant, settings, said):
    name = await hosted.tenant(**tenant)
    async with Cluster(hosted.url(name)) as cluster:
        with pytest.raises(RetomaError, match=said):
            await cluster.server(**settings)
    assert not await hosted.execute(
        "SELECT FROM pg_namespace WHERE nspname = 'retoma'", database=name
    )


async def test_the_longest_lane_fits_its_index(database_url):
    namespace = token_urlsafe(63)[:63]
    key, *names = (token_urlsafe(_SAFE_NAME)[:_SAFE_NAME] for _ in range(4))
    home = lanes.Lane(lanes.LaneKind.ACTIVITY, namespace, *names).text
    lane = lanes.in_flow(
        lanes.at_limit(namespace, key) + lanes.of_suspects(home), token_urlsafe(48)
    )
    async with connected(database_url) as connection:
        done = await connection.execute(
            "INSERT INTO retoma.items (run, step, claim, since, lane, body) "
            "VALUES ('', 1, 0, 0, $1, '')",
            lane,
        )
    assert done == "INSERT 0 1"


async def test_sslmode_on_a_socket_is_not_dropped_in_silence(hosted):
    with capture_logs() as logs:
        await Database(hosted.url(hosted.name, f"host={hosted.sockets}&ssl=true")).open(serve=True)
    assert ["no TLS" in it["event"] for it in logs] == [True]


def forget(proxy):
    """Let the open connections go silent, as a NAT does, while new ones work."""
    proxy.black_hole()
    proxy.heal()


async def test_forgotten_connections_stall_no_burst(database_url, monkeypatch):
    monkeypatch.setattr(database_module, "_STATEMENT_TIMEOUT", 1000)
    with Proxy.for_database(database_url) as nat:
        database = Database(nat.url)
        await asyncio.gather(*(database.fetch("definitions") for _ in range(10)))
        forget(nat)
        monkeypatch.setattr(pool, "_TRUSTED_FOR", 0.05)
        await until(lambda: pool.monotonic() - database._pool._idle[-1][1] > 0.05)
        found = await asyncio.gather(*(database.fetch("definitions") for _ in range(30)))
        assert found == [[]] * 30
        await database.close()


@pytest.mark.slow
async def test_two_servers_work_on_behind_a_nat_that_forgets(database_url, monkeypatch):
    monkeypatch.setattr(database_module, "_STATEMENT_TIMEOUT", 1000)  # so that a stall fails
    with Proxy.for_database(database_url) as nat:
        async with Cluster(nat.url) as cluster:
            servers = here, there = await pair(cluster)

            async def use_many_connections():
                await asyncio.gather(*(it.engine.store.runs.get(b"") for it in servers * 20))

            await cluster.worker(*TALLY, client=there.client)
            await use_many_connections()
            await until(lambda: nat.forget_idle(5) >= 6)

            await asyncio.gather(burst(here.client), use_many_connections())


async def test_a_forgotten_listener_is_replaced(database_url, monkeypatch):
    monkeypatch.setattr(listener, "_CHECK_EVERY", 0.05)
    monkeypatch.setattr(listener, "_PATIENCE", 0.5)
    with Proxy.for_database(database_url) as nat:
        database, heard = Database(nat.url), []
        await until(lambda: database.listen("news", heard.append))
        forget(nat)

        async def hears():
            await database.listen("news", heard.append)
            await sender.execute("NOTIFY news")
            return heard

        async with connected(database_url) as sender:
            await until(hears, pause=0.05)
        await database.close()


async def test_a_listener_that_cannot_come_back_is_logged_and_delays_no_heartbeat(database_url):
    with Proxy.for_database(database_url) as direct, capture_logs() as logs:
        database = Database(database_url, listen_url=direct.url + "?connect_timeout=1000")
        assert await database.listen("news", print)
        direct.cut(refuse=True)

        async def warned():
            return not await database.listen("news", print) and logs

        await until(warned)
        assert (logs[0]["event"], direct.address in logs[0]["at"]) == (
            "cannot LISTEN, so other servers are polled",
            True,
        )
        direct.black_hole()
        for _ in range(3):
            assert not await database.listen("news", print)
        await database.close()


@pytest.mark.parametrize(
    ("listen_url", "said"),
    [
        (lambda hosted, url: "localhost:5432", "must look like"),
        (lambda hosted, url: url.replace(PASSWORD, "wrong"), "check the user and the password"),
        (lambda hosted, url: url.replace(str(hosted.port), str(free_port())), "is running"),
        (lambda hosted, url: hosted.postgres.url, "does not hear"),
    ],
    ids=["malformed", "password", "port", "another database"],
)
async def test_a_bad_listen_url_is_refused(hosted, listen_url, said, monkeypatch):
    monkeypatch.setattr(listener, "_PATIENCE", 0.3)
    async with Cluster(url := hosted.url(hosted.name)) as cluster:
        with pytest.raises(InvalidArgument, match=f"--listen-url.*{said}"):
            await cluster.server(listen_url=listen_url(hosted, url))


@pytest.mark.programs
async def test_a_listen_url_through_a_transaction_pooler_is_refused(cluster, tmp_path):
    with (
        pgbouncer(cluster.database_url, tmp_path) as pooled,
        pytest.raises(InvalidArgument, match="transaction pooler"),
    ):
        await cluster.server(database_url=pooled, listen_url=pooled)


@pytest.mark.programs
async def test_behind_a_pooler_no_statement_looks_a_type_up(database_url, tmp_path, monkeypatch):
    """Outside a transaction, that takes seconds of JIT, and leaves JIT off for other clients."""
    with pgbouncer(database_url, tmp_path) as pooled:
        database = Database(pooled)
        await database.open()
        async with database.transaction() as connection:
            monkeypatch.delattr(asyncpg.Connection, "_introspect_types")
            for statement in STATEMENTS.values():
                if "$1" in statement:
                    await connection.prepare(statement, name="")
        await database.close()

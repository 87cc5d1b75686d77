import asyncio
import re
import socket
import time
from urllib.parse import urlsplit

import pytest

import retoma
from retoma_server.engine.config import Config
from retoma_server.engine.service import Service
from retoma_server.store.postgres.database import Database
from retoma_server.store.postgres.statements import STATEMENTS
from tests.faults.production.common import (
    SHORT,
    TALLY,
    Gate,
    add,
    connected,
    doubling,
    http_get,
    pair,
    tally,
    until_ready,
)
from tests.support.cluster import Cluster
from tests.support.postgres import standby_of, temporary_postgres
from tests.support.waiting import until, until_described, until_explained


async def test_an_outage_longer_than_a_lease_reruns_nothing():
    with temporary_postgres() as postgres:
        async with Cluster(postgres.url) as cluster:
            await cluster.start(engine=Config(lease=3))
            gate = Gate()
            await cluster.worker(*gate.code, *TALLY)
            attached = asyncio.create_task(cluster.client.execute(gate.gated))
            await gate.reached()
            await asyncio.to_thread(postgres.crash)
            await until_ready(cluster.main, False)
            assert (await http_get(cluster.main, "/healthz"))[0] == 200
            meanwhile = asyncio.create_task(cluster.client.execute(doubling, 4))
            assert not (await asyncio.wait([attached, meanwhile], timeout=3))[0]
            await asyncio.to_thread(postgres.start)
            await until_ready(cluster.main)
            assert await meanwhile == 8
            gate.open.set()
            assert (await attached, gate.attempts) == (1, [1])


async def test_a_synchronous_standby_is_promoted():
    with (
        temporary_postgres(synchronous_standby_names="*") as primary,
        standby_of(primary) as standby,
    ):
        # The standby first, to show that a server which cannot write is passed over.
        url = primary.url.replace("@", f"@127.0.0.1:{standby.port},")
        async with Cluster(url) as cluster:
            here, there = await pair(cluster, engine=SHORT)
            await cluster.worker(*TALLY, client=there.client)
            runs = [await here.client.start(tally, 2) for _ in range(10)]
            await asyncio.gather(*(run.signal(add, 1) for run in runs))
            await asyncio.to_thread(primary.crash)
            await until_ready(here, False)
            meanwhile = asyncio.gather(*(run.signal(add, 2) for run in runs))
            async with connected(standby.url) as connection:
                assert await connection.fetchval("SELECT pg_promote()")
            await meanwhile
            assert [await run.result() for run in runs] == [[2, 4]] * 10
            await until(
                lambda: here.engine.heartbeat.listening and there.engine.heartbeat.listening
            )


async def test_a_silent_host_does_not_hide_the_next(database_url):
    database_url += "?connect_timeout=2"
    with socket.create_server(("127.0.0.1", 0)) as silent:
        database = Database(database_url.replace("@", f"@127.0.0.1:{silent.getsockname()[1]},"))
        await database.open()
        assert await database.fetch("definitions") == []
        await database.close()


async def test_the_pool_heals_after_a_spell_of_read_only(cluster, database_url):
    await cluster.start(engine=SHORT)
    await cluster.worker(*TALLY)
    name = urlsplit(database_url).path[1:]
    async with connected(database_url) as connection:
        await connection.execute(f"ALTER DATABASE {name} SET default_transaction_read_only = on")
        await _end_sessions(connection, "%")
        await until_ready(cluster.main, False)
        impatient = await cluster.connect(cluster.main, patience=0)
        with pytest.raises(retoma.Unavailable, match="database"):
            await impatient.start(doubling, 1)
        await connection.execute(f"ALTER DATABASE {name} RESET ALL")
    await until_ready(cluster.main)
    assert await cluster.client.execute(doubling, 4) == 8


async def _end_sessions(connection, query):
    return await connection.fetch(
        "SELECT pg_terminate_backend(pid, 10000) FROM pg_stat_activity WHERE query LIKE $1 "
        "AND datname = current_database() AND application_name = 'retoma'",
        query,
    )


async def test_a_dropped_listener_comes_back(cluster, database_url):
    here, there = await pair(cluster)
    await cluster.worker(*TALLY, client=there.client)
    async with connected(database_url) as connection:
        assert len(await _end_sessions(connection, "LISTEN%")) == 2
    assert await here.client.execute(doubling, 4) == 8
    heard = []

    class Listening(Service):
        def on_hint(self, hints):
            heard.append(hints)

    there.engine.add(Listening())

    async def hears():
        await here.client.start("unserved")
        return heard

    await until(hears, pause=0.1)


async def test_a_server_that_stalls_in_a_transaction_loses_its_locks(database_url):
    database = Database(database_url)
    with pytest.raises(retoma.Unavailable):
        async with database.transaction() as stalled, connected(database_url) as other:
            await stalled.execute("SELECT pg_advisory_xact_lock(1)")
            taken = await other.fetchval("SELECT true FROM pg_advisory_xact_lock(1)", timeout=20)
    assert taken
    await database.close()


async def set_clock(url, offset):
    async with connected(url) as connection:
        await connection.execute(
            "CREATE OR REPLACE FUNCTION retoma.now() RETURNS float8 LANGUAGE sql VOLATILE "
            f"RETURN date_part('epoch', clock_timestamp()) + {offset}"
        )


@retoma.workflow
async def clock_watcher(seconds: float) -> list[float]:
    times = [retoma.now().timestamp()]
    await add.receive()
    times.append(retoma.now().timestamp())
    await retoma.sleep(seconds)
    return [*times, retoma.now().timestamp()]


@pytest.mark.parametrize("offset", [600, -600])
async def test_only_the_databases_clock_counts(cluster, database_url, offset):
    await set_clock(database_url, offset)
    here, there = await pair(cluster)
    await cluster.worker(clock_watcher, client=there.client)
    began = time.time()
    _, set_at, fired_at = await (
        await here.client.start(clock_watcher, 0.3, signal=(add, 0))
    ).result()
    assert time.time() - began >= 0.3
    assert fired_at - set_at >= 0.29
    assert began - 60 < set_at - offset <= time.time()


async def test_a_clock_that_steps_back_loses_no_timer_and_fires_none_early(cluster, database_url):
    await cluster.start(engine=SHORT)
    await cluster.worker(clock_watcher, *TALLY)
    sleeping, waiting = [await cluster.client.start(clock_watcher, s) for s in (120, 0.01)]
    await sleeping.signal(add, 0)
    await until_explained(waiting, "signal 'add'")
    await until_described(sleeping, lambda it: [step.kind for step in it.pending] == ["timer"])

    await set_clock(database_url, -600)
    await until(lambda: cluster.main.engine.clock.now() < time.time() - 500)
    await waiting.signal(add, 0)
    began = time.monotonic()
    await (await cluster.client.start(clock_watcher, 0.3, signal=(add, 0))).result()
    assert time.monotonic() - began >= 0.3
    assert (await sleeping.describe()).status == "running"

    await set_clock(database_url, 700)
    for run, seconds in ((sleeping, 120), (waiting, 0.01)):
        times = await run.result()
        assert times == sorted(times)
        assert times[2] - times[1] >= seconds


FAR_TIMERS = 1_000_000


async def test_claims_stay_on_their_index_beside_an_old_transaction(cluster, database_url):
    database = Database(database_url)  # used by one call at a time, it has one connection
    async with connected(database_url) as old, connected(database_url) as connection:
        await old.execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT txid_current()")
        await cluster.start(engine=SHORT)
        await cluster.worker(*TALLY, concurrency=2)
        # Plans are made and cached while the table is empty.
        asks = [
            ("queued", ["lane"], [0.0], [10], 0.0),
            ("queued", ["lane"], [0.0], [10], 0.5),
            ("due", 0.0, time.time() + 3, 5000),
            ("held_by", "worker"),
        ]
        await connection.execute("ANALYZE retoma.items")
        for ask in asks * 8:
            await database.fetch(*ask)
        await connection.execute(
            "INSERT INTO retoma.items (run, step, claim, since, due, body) "
            "SELECT int8send(n), 1, 0, 0, retoma.now() + 86400 + n, '' "
            f"FROM generate_series(1, {FAR_TIMERS}) n"
        )
        results = await asyncio.gather(*(cluster.client.execute(doubling, n) for n in range(30)))
        assert results == list(range(0, 60, 2))
        async with database.transaction() as own:
            for name, *args in asks:
                before = await own.fetchval(ROWS_READ)
                await own.fetch(STATEMENTS[name], *args)
                assert await own.fetchval(ROWS_READ) - before < 1000, name
        await database.close()

        async def age():
            _, text = await http_get(cluster.main, "/metrics")
            return float(re.search(r"^retoma_oldest_transaction_seconds (.+)", text, re.M)[1]) > 1

        await until(age, pause=0.1)


ROWS_READ = """
    SELECT seq_tup_read + idx_tup_fetch FROM pg_stat_xact_user_tables WHERE relname = 'items'
"""

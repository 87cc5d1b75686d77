"""Real server processes on Postgres as it is hosted: TLS, no superuser, a pooler, a failover."""

import asyncio
import json
from collections import Counter
from contextlib import ExitStack

import pytest

from retoma import Signal, activity, activity_info, workflow
from retoma_server.cli.doctor.database import check_database
from retoma_server.embedded.account import Account
from retoma_server.embedded.binaries import (
    FETCHED_MAJOR,
    OLDEST_MAJOR,
    SOURCE_VARIABLE,
    find_binaries,
)
from tests.faults.production.common import TALLY, add, connected, doubling, pair, tally
from tests.support.cluster import Cluster
from tests.support.hosted import PASSWORD, hosted_postgres
from tests.support.pgbouncer import secure_pgbouncer
from tests.support.postgres import standby_of
from tests.support.processes import Processes
from tests.support.proxy import Proxy
from tests.support.waiting import until

pytestmark = [pytest.mark.programs, pytest.mark.timeout(300)]

BOUND = "sslmode=require&channel_binding=require"


@pytest.mark.parametrize("major", range(OLDEST_MAJOR, FETCHED_MAJOR + 1))
async def test_each_major_version(major, tmp_path, monkeypatch):
    monkeypatch.delenv(SOURCE_VARIABLE, raising=False)
    binaries = find_binaries(Account.for_cluster(tmp_path / "none"), major)
    monkeypatch.setenv(SOURCE_VARIABLE, str(binaries))
    with hosted_postgres() as hosted:
        name = await hosted.tenant(role="CONNECTION LIMIT 30")
        query = f"sslmode=verify-full&sslrootcert={hosted.root}&channel_binding=require"
        url = hosted.url(name, query + "&sslnegotiation=direct" * (major >= 17))
        async with Processes(url, tmp_path) as processes, Cluster(url) as cluster:
            await processes.server()
            await cluster.worker(*TALLY, client=(client := processes.client()))
            run = await client.start(tally, 2, labels={"city": "東京"}, signal=(add, 1))
            await run.signal(add, 2)
            assert await run.result() == [2, 4]
            assert run.id in [it.id async for it in client.runs(labels={"city": "東京"})]
            done = await processes.cli("doctor", "--database-url", url, "--hold", "0", "--json")
            assert f'"Postgres {major}.' in done.out
            assert [it for it in json.loads(done.out)["checks"] if it["status"] == "fault"] == []
            assert "a statement failed" not in processes.servers[0].log


entry = Signal("entry", int)


@pytest.mark.parametrize("way", ["direct", "pooler"])
async def test_a_failover_behind_one_address_loses_and_repeats_nothing(way, tmp_path):
    booked, finishing = Counter(), asyncio.Event()

    @activity
    async def book(number: int) -> int:
        booked[activity_info().run_id, number] += 1
        return 2 * number

    @workflow(signals=[entry])
    async def ledger() -> list[int]:
        lines = []
        while number := await entry.receive():
            lines.append(await book(number))
        return lines

    async def feed(run, acknowledged):
        while not finishing.is_set():
            await run.signal(entry, number := len(acknowledged) + 1)
            acknowledged.append(number)
            assert await clients[0].execute(doubling, number) == 2 * number
        await run.signal(entry, 0)

    with ExitStack() as stack:
        hosted = stack.enter_context(hosted_postgres())
        name = await hosted.tenant()
        standby = stack.enter_context(standby_of(hosted.postgres))
        await until(lambda: hosted.execute("SELECT FROM pg_stat_replication"))
        found = await check_database(hosted.url(name, BOUND), None, None)
        assert [it.check for it in found if it.status != "ok"] == ["schema", "failover"]
        await hosted.execute(
            "ALTER SYSTEM SET synchronous_standby_names = '*'", "SELECT pg_reload_conf()"
        )
        await until(
            lambda: hosted.execute("SELECT FROM pg_stat_replication WHERE sync_state = 'sync'")
        )
        address = stack.enter_context(Proxy(f"127.0.0.1:{hosted.port}"))
        url = direct = hosted.url(name, BOUND, port=address.port)
        if way == "pooler":
            pooler = secure_pgbouncer(tmp_path, address.port, name, PASSWORD, hosted.authority)
            query = f"sslmode=verify-full&sslrootcert={hosted.root}"
            url = hosted.url(name, query, port=stack.enter_context(pooler))
        async with Cluster(url) as cluster:
            servers = await pair(cluster, listen_url=direct if way == "pooler" else None)
            assert servers[0].engine.store.database.pooled == (way == "pooler")
            clients = [await cluster.connect(it, patience=120) for it in servers]
            await cluster.worker(ledger, book, *TALLY, client=clients[1])
            sent = {await clients[n % 2].start(ledger): [] for n in range(6)}
            feeding = asyncio.gather(*(feed(*each) for each in sent.items()))

            async def progress(signals):
                goal = max(map(len, sent.values())) + signals
                await until(
                    lambda: feeding.done() or min(map(len, sent.values())) >= goal, timeout=120
                )

            await progress(3)
            await asyncio.to_thread(hosted.postgres.crash)
            # The address moves first, so for a while it leads to a server that cannot write.
            address.target, reached = f"127.0.0.1:{standby.port}", address.connections
            await until(lambda: address.connections > reached)
            async with connected(standby.url) as connection:
                assert await connection.fetchval("SELECT pg_promote()")
            await progress(3)
            finishing.set()
            await feeding
            for run, acknowledged in sent.items():
                assert await run.result() == [2 * number for number in acknowledged]
            assert booked == {(run.id, n): 1 for run in sent for n in sent[run]}
            await until(lambda: all(it.engine.heartbeat.listening for it in servers))

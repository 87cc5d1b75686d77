import asyncio
import gc

import pytest

import retoma
from retoma._client.transport import GrpcTransport
from retoma.v1.run_service_pb2 import SignalRequest, StartRequest
from retoma_server.engine.config import Config
from tests.faults.production.common import (
    SHORT,
    TALLY,
    Gate,
    add,
    commits_held,
    connected,
    doubling,
    pair,
    seen,
    tally,
    until_ready,
)
from tests.support.pgbouncer import pgbouncer
from tests.support.proxy import LossyTransport, Proxy
from tests.support.waiting import until, until_described, until_explained

POOLED = [
    pytest.param(way, marks=pytest.mark.programs) for way in ("pooler", "pooler and listener")
]


@pytest.mark.parametrize("way", ["hints", "no hints", *POOLED])
async def test_everything_crosses_servers(cluster, database_url, tmp_path, way, request):
    settings = {"listen": way != "no hints"}
    if "pooler" in way:
        pooler = pgbouncer(database_url, tmp_path)
        settings["database_url"] = pooler.__enter__()
        request.addfinalizer(lambda: pooler.__exit__(None, None, None))
        settings["listen_url"] = database_url if "listener" in way else None
    here, there = await pair(cluster, **settings)
    assert here.engine.store.database.pooled == ("pooler" in way)
    assert here.engine.heartbeat.listening == (way in ("hints", "pooler and listener"))
    gate = Gate()
    await cluster.worker(tally, *gate.code, client=there.client)
    await cluster.worker(*TALLY[1:], client=here.client)

    run = await here.client.start(tally, 3)
    await run.signal(add, 1)
    await there.client.run(run.id).signal(add, 2)
    await until(lambda: _equals(run.query(seen), [2, 4]))
    with pytest.raises(retoma.RetomaError, match="no handler for query 'other'"):
        await run.query("other")
    await run.signal(add, 3)
    assert await run.result() == [2, 4, 6]

    run = await here.client.start(gate.gated)
    await gate.reached()
    await run.cancel()
    await gate.stopped.wait()
    with pytest.raises(retoma.RunCancelled):
        await run.result()
    async with connected(database_url) as connection:
        await until(lambda: connection.fetchval("SELECT count(*) = 0 FROM retoma.questions"))


async def _equals(pending, expected):
    return await pending == expected


async def test_hints_alone_carry_work_between_servers(cluster):
    # With such a lease, no scan or renewal comes round during the test.
    here, there = await pair(cluster, engine=Config(lease=3600))
    gate = Gate()
    await cluster.worker(*TALLY, *gate.code, client=there.client)
    await until(lambda: here.engine.membership.workers and there.engine.dispatcher.sessions)
    run = await here.client.start(tally, 1)
    await until_explained(run, "signal 'add'")
    assert await run.query(seen) == []
    await run.signal(add, 1)
    assert await run.result() == [2]
    run = await here.client.start(gate.gated)
    await gate.reached()
    await run.cancel()
    await gate.stopped.wait()


async def test_signals_through_both_servers_at_once_arrive_once_each(cluster):
    servers = await pair(cluster)
    for server in servers:
        await cluster.worker(*TALLY, client=server.client)
    run = await servers[0].client.start(tally, 30)
    await asyncio.gather(*(servers[n % 2].client.run(run.id).signal(add, n) for n in range(30)))
    assert sorted(await run.result()) == list(range(0, 60, 2))


async def test_a_backlog_in_lanes_that_share_a_worker_is_not_passed_over(cluster, monkeypatch):
    here, _ = await pair(cluster)
    activities = [retoma.activity(name=f"lane{n}")(_nothing) for n in range(3)]

    @retoma.workflow
    async def wide() -> None:
        await asyncio.gather(*(each() for each in activities))

    await cluster.worker(wide, client=here.client)
    runs = [await here.client.start(wide) for _ in range(6)]
    for run in runs:
        await until_described(run, lambda it: len(it.pending) == 3)
    # Nothing else may come to the rescue of rows that a scan has passed.
    monkeypatch.setattr("retoma_server.engine.lane_reader.OVERLAP", 0)
    monkeypatch.setattr(here.engine.dispatcher, "rewind", lambda: None)
    await cluster.worker(*activities, client=here.client, concurrency=2)
    assert await asyncio.gather(*(run.result() for run in runs)) == [None] * 6


async def _nothing() -> None:
    pass


async def test_a_stopping_server_commits_and_answers_what_it_accepted(cluster, database_url):
    server = await cluster.server()
    run = await (await cluster.connect(server)).start(tally, 1)
    once = GrpcTransport(server.address, "", "", None)  # it repeats nothing
    async with commits_held(database_url) as a_commit_waits:
        request = SignalRequest(id=run.id, name="add", payload={"json": "21"})
        accepted = asyncio.create_task(once.call("Signal", request, None))
        await a_commit_waits()
        stopping = asyncio.create_task(cluster.stop(server))
        await until_ready(server, False)
        with pytest.raises(retoma.Unavailable, match="shutting down"):
            await once.call("Start", StartRequest(workflow="tally"), None)
        assert not (await asyncio.wait([stopping, accepted], timeout=1))[0]
    await accepted
    await stopping
    await once.close()
    await cluster.start()
    await cluster.worker(*TALLY)
    assert await cluster.client.run(run.id).result() == [42]


@pytest.mark.parametrize("fault", ["terminate", "kill", "freeze"])
async def test_callers_and_workers_outlive_their_server(cluster, processes, fault):
    doomed = await processes.server()
    other = await cluster.server()
    addresses = f"{doomed.address},{other.address}"
    gate = Gate()
    async with retoma.Worker(processes.client(addresses), *gate.code, *TALLY, grace=0):
        attached = asyncio.create_task(processes.client(addresses).execute(gate.gated))
        await gate.reached()
        if fault == "terminate":
            assert await doomed.terminate() == 0
        else:
            getattr(doomed, fault)()
        assert await (await cluster.connect(other)).execute(doubling, 4) == 8
        gate.open.set()
        if fault == "freeze":
            await until(lambda: not other.engine.membership.peers)
            doomed.thaw()
            await until(lambda: other.engine.membership.peers)
        assert await attached == 1
    assert gate.attempts == [1]


async def test_reports_follow_polls_to_the_next_server(cluster):
    here, there = await pair(cluster)
    client = await cluster.connect(here, there)
    await cluster.worker(*TALLY, client=client)
    assert await here.client.execute(doubling, 1) == 2
    client._connection.transport._move_on(0)  # as after one slow renewal
    await until(lambda: there.engine.dispatcher.sessions)
    await until(lambda: not here.engine.dispatcher.sessions)
    decided_here = here.engine.metrics.registry.get_sample_value("retoma_runs_ended_total", DONE)
    assert await there.client.execute(doubling, 2) == 4
    assert here.engine.metrics.registry.get_sample_value("retoma_runs_ended_total", DONE) == (
        decided_here
    )


DONE = {"status": "completed"}


async def test_a_server_without_its_database_sends_everybody_on(cluster, database_url):
    with Proxy.for_database(database_url) as proxy:
        other = await cluster.server()
        stranded = await cluster.server(database_url=proxy.url, engine=Config(lease=4))
        gate = Gate()
        await cluster.worker(*gate.code, *TALLY, client=await cluster.connect(stranded, other))
        client = await cluster.connect(stranded, other)
        attached = asyncio.create_task(client.execute(gate.gated))
        await gate.reached()
        proxy.cut(refuse=True)
        assert await client.execute(doubling, 4) == 8
        proxy.heal()
        await until_ready(stranded)
        gate.open.set()
        assert await attached == 1


async def test_one_balanced_address_leads_away_from_a_stranded_server(cluster, database_url):
    with Proxy.for_database(database_url) as database:
        other = await cluster.server()
        stranded = await cluster.server(database_url=database.url, engine=Config(lease=2))
        with Proxy(stranded.address) as balancer:
            async with (
                retoma.Client(balancer.address, patience=10) as client,
                retoma.Worker(client, *TALLY, grace=0),
            ):
                assert await client.execute(doubling, 1) == 2
                database.cut(refuse=True)
                await until_ready(stranded, False)
                balancer.target = other.address  # as a Service does: old connections stay
                assert await client.execute(doubling, 4, deadline=15) == 8
                assert await client.execute(doubling, 5) == 10  # over the session's stream
                await until(lambda: len(client._connection.transport._channels) <= 2)


async def test_a_proxy_that_cuts_long_calls_loses_nothing(cluster):
    server = await cluster.server(engine=SHORT)
    with Proxy(server.address) as proxy:
        async with (
            retoma.Client(proxy.address) as client,
            retoma.Worker(client, *TALLY, grace=0),
        ):
            run = await client.start(tally, 10)
            result = asyncio.create_task(run.result())
            for number in range(10):
                proxy.cut()
                await run.signal(add, number)
            assert await result == list(range(0, 20, 2))
    await until(lambda: not server.engine.callers.attached and not len(server.engine.outcomes))


async def test_idle_polls_and_pings_keep_one_connection_and_leave_nothing(cluster, monkeypatch):
    # An idle hour has 180 polls and 720 pings. gRPC's default hangs up at the third early ping.
    monkeypatch.setattr("retoma_server.api.workers._LONG_POLL", 0.001)
    options = dict(retoma._client.transport._OPTIONS) | {"grpc.keepalive_time_ms": 10}
    monkeypatch.setattr("retoma._client.transport._OPTIONS", list(options.items()))
    server = await cluster.server()
    with Proxy(server.address) as proxy:
        async with retoma.Client(proxy.address) as client:
            polls = LossyTransport.around(client).sent
            async with retoma.Worker(client, *TALLY, grace=0):
                await until(lambda: polls["Poll"] > 20 and polls["Renew"] > 1)
                connections = proxy.connections

                # Caches fill at first. A leak of one object a poll would never level off.
                async def level():
                    before, goal = _live_objects(), polls["Poll"] + 400
                    await until(lambda: polls["Poll"] > goal and polls["Renew"] > 2)
                    return _live_objects() - before < 200

                await until(level)
                assert proxy.connections == connections
                assert await client.execute(doubling, 1) == 2


def _live_objects():
    gc.collect()
    return len(gc.get_objects())

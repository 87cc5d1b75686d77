"""Workers and clients know one address, behind which any call goes to any server."""

import asyncio
import re

import httpx
import pytest

from retoma import Client, RunCancelled
from retoma._client import call_stream
from retoma_server.engine.config import Config
from tests.faults.proxies import app
from tests.faults.proxies.app import attempts, gates
from tests.support.balancers import KINDS, Balancer
from tests.support.proxy import LossyTransport, Proxy
from tests.support.waiting import until, until_status

pytestmark = pytest.mark.programs

IDLE_CUTS = {
    "nginx": {"timeout 1d": "timeout 700ms"},
    "haproxy": {"timeout client 1d": "timeout client 700ms", "server 1d": "server 700ms"},
}
# Enough for a machine that is busy with other tests.
PATIENT = Config(reconnect_grace=20)


@pytest.fixture(autouse=True)
def reset():
    app.reset()


async def until_attached(cluster, count=1):
    await until(lambda: sum(len(it.engine.callers.attached) for it in cluster.servers) == count)


@pytest.mark.parametrize(("kind", "stock"), [("nginx", False), ("nginx", True), ("haproxy", False)])
async def test_a_worker_polls_and_reports_at_one_server(cluster, behind, kind, stock):
    await behind(kind, stock=stock)
    await cluster.worker(app, concurrency=1)

    for number in range(20):
        assert await cluster.client.execute(app.three_steps, f"run {number}") == 3

    assert set(attempts.values()) == {1} and len(attempts) == 60
    [session] = [
        it for server in cluster.servers for it in server.engine.dispatcher.sessions.values()
    ]
    assert session.with_receipts and not session.tasks


@pytest.mark.parametrize("kind", KINDS)
async def test_signals_queries_streams_and_http_pass(cluster, behind, kind):
    balancer = await behind(kind)
    await cluster.worker(app)
    client = cluster.client
    run = await client.start(app.keeps, "a" * 1_500_000, 3)
    assert await run.query(app.held) == "zzz"
    await run.signal(app.go, "b")
    assert await run.result() == 1_500_001
    assert await client.execute(app.makes, "large", 1_500_000, deadline=60) == 1_500_000

    async with httpx.AsyncClient(base_url=balancer.http_url, verify=balancer.ssl_context) as http:
        body = {"workflow": "gated", "id": "r", "args": ["r"]}
        (await http.post("/api/v1/runs", json=body)).raise_for_status()
        chunks = []
        async with http.stream("GET", "/api/v1/runs/r/streams/default", timeout=30) as events:
            async for line in events.aiter_lines():
                if line.startswith("data:") and "before" in line:
                    gates["r"].set()  # so it came before the stream's end, and in no lump
                chunks += re.findall(r"^data:.*(before|after)", line)
        assert chunks == ["before", "after"]
    assert [chunk.value async for chunk in client.run("r").stream()] == ["before", "after"]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("deadline", [None, 100])
async def test_idle_calls_that_are_cut_go_on(cluster, behind, kind, deadline):
    await behind(kind, engine=PATIENT, changes=IDLE_CUTS[kind])
    sent = LossyTransport.around(cluster.client).sent
    await cluster.worker(app)
    call = asyncio.create_task(cluster.client.execute(app.gated, "r", id="r", deadline=deadline))

    await until(lambda: sent["Execute"] > 3 or call.done(), timeout=30)
    gates["r"].set()

    assert await call == "r" and attempts == {"r": 1}


@pytest.mark.parametrize("kind", KINDS)
async def test_a_cut_of_every_connection_loses_and_repeats_nothing(cluster, behind, kind):
    balancer = await behind(kind, engine=PATIENT)
    await cluster.worker(app)
    client = cluster.client

    async def read():
        return [chunk.value async for chunk in client.run("a").stream()]

    calls = [
        asyncio.create_task(client.execute(app.gated, "a", id="a")),
        asyncio.create_task(client.execute(app.gated, "b", deadline=100)),
    ]
    await until(lambda: len(attempts) == 2)
    calls.append(asyncio.create_task(read()))
    await until_attached(cluster, 3)

    await balancer.restart()
    assert await client.execute(app.three_steps, "c") == 3
    gates["a"].set()
    gates["b"].set()

    assert await asyncio.gather(*calls) == ["a", "b", ["before", "after"]]
    assert set(attempts.values()) == {1}


@pytest.mark.parametrize("deadline", [None, 100])
@pytest.mark.parametrize("how", ["cancels", "cancels and closes", "closes"])
async def test_a_caller_who_leaves_is_not_waited_for(cluster, behind, how, deadline):
    balancer = await behind("nginx", engine=Config(reconnect_grace=1000))
    await cluster.worker(app)
    async with Client(balancer.address, tls=balancer.tls) as caller:
        call = asyncio.create_task(caller.execute(app.gated, "r", id="r", deadline=deadline))
        await until(lambda: attempts)
        if how != "closes":
            call.cancel()
            await asyncio.wait([call])
        if how != "cancels":
            await caller.close()

        await until_status(cluster.client.run("r"), "cancelled")
        with pytest.raises(RunCancelled, match=r"hung up$"):
            await cluster.client.run("r").result()
        await asyncio.gather(call, return_exceptions=True)


@pytest.mark.parametrize("kind", KINDS)
async def test_work_goes_on_when_the_workers_server_stops(cluster, behind, kind):
    await behind(kind)
    await cluster.worker(app)
    call = asyncio.create_task(cluster.client.execute(app.gated, "r"))
    await until(lambda: attempts)

    [home] = [it for it in cluster.servers if it.engine.dispatcher.sessions]
    await cluster.stop(home)
    gates["r"].set()

    assert await call == "r" and attempts == {"r": 1}
    assert await cluster.client.execute(app.three_steps, "next") == 3


async def test_a_caller_leaves_a_server_that_has_frozen(processes, tmp_path, monkeypatch):
    monkeypatch.setattr(call_stream, "PING_AFTER", 0.5)
    servers = await asyncio.gather(processes.server(), processes.server())
    balancer = await Balancer("nginx", tmp_path, stock=True).start(processes, servers)
    client = processes.client(balancer.address, tls=balancer.tls)
    await processes.worker(app.__name__, address=servers[1].address)
    run = await client.start(app.keeps, "a")  # nginx begins with the first server
    waiting = asyncio.create_task(run.result())

    servers[0].freeze()
    await processes.client(servers[1].address).run(run.id).signal(app.go, "b")

    assert await waiting == 2


async def test_connections_that_are_ended_for_their_age_fail_no_call(cluster, behind):
    aging = {"keepalive_requests 1000000": "keepalive_requests 2; keepalive_time 200ms"}
    await behind("nginx", engine=PATIENT, changes=aging)
    await cluster.worker(app)
    client = cluster.client
    waiting = asyncio.create_task(client.execute(app.gated, "r", deadline=100))

    for number in range(20):
        assert await client.execute(app.three_steps, f"run {number}", deadline=100) == 3
        assert await client.execute(app.three_steps, f"untimed {number}") == 3
    gates["r"].set()

    assert await waiting == "r" and set(attempts.values()) == {1}


@pytest.mark.parametrize("kind", KINDS)
async def test_a_server_without_its_database_draws_no_worker(cluster, processes, tmp_path, kind):
    with Proxy.for_database(cluster.database_url) as database:
        good, bad = await cluster.server(), await cluster.server(database_url=database.url)
        balancer = await Balancer(kind, tmp_path).start(processes, [good, bad])
        cluster.client = await cluster._enter(Client(balancer.address, tls=balancer.tls))
        await until(lambda: bad.engine.membership.peers)
        database.cut(refuse=True)
        await until(lambda: bad.engine.cut_off)
        worker = await cluster.worker(app)

        assert await cluster.client.execute(app.three_steps, "r") == 3
        assert set(attempts.values()) == {1}
        await cluster.stop(worker)
        await cluster.stop(bad)

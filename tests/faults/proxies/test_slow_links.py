"""A large message may take longer to pass than a silent server is waited for."""

import asyncio

import pytest

from retoma import Client, Unavailable
from retoma._client import call_stream, transport
from retoma._worker import apart, reporter
from retoma_server.api import workers
from tests.faults.proxies import app
from tests.faults.proxies.app import attempts
from tests.support.proxy import Proxy
from tests.support.waiting import until, until_status

pytestmark = pytest.mark.slow

# It takes two seconds to pass.
SIZE, RATE = 400_000, 200_000


@pytest.fixture
async def link(cluster):
    """A slow way to a server, with a `client` that takes it."""
    app.reset()
    await cluster.start()
    with Proxy(cluster.main.address) as link:
        link.rate = RATE
        link.client = await cluster._enter(Client(link.address, patience=4))
        yield link
        await cluster.__aexit__()  # while the link is there, so that workers can leave
        cluster._running.clear()


async def test_a_large_reply_arrives(cluster, link, monkeypatch):
    monkeypatch.setattr(call_stream, "PING_AFTER", 0.2)
    await cluster.worker(app)
    run = await cluster.client.start(app.keeps, "a", SIZE)

    async with asyncio.timeout(30):
        assert await link.client.run(run.id).query(app.held) == "z" * SIZE


async def test_a_caller_keeps_its_run_while_another_calls_reply_is_slow(cluster, link, monkeypatch):
    monkeypatch.setattr(call_stream, "PING_AFTER", 1)
    link.rate = 90_000
    await cluster.worker(app)
    run = await cluster.client.start(app.keeps, "a", SIZE)
    waiting = asyncio.create_task(link.client.execute(app.gated, "r"))
    await until(lambda: attempts)

    async with asyncio.timeout(90):
        assert await link.client.run(run.id).query(app.held) == "z" * SIZE

    app.gates["r"].set()
    assert await waiting == "r"


async def test_a_large_call_arrives(cluster, link, monkeypatch):
    monkeypatch.setattr(call_stream, "PING_AFTER", 0.2)
    await cluster.worker(app)

    async with asyncio.timeout(30):
        run = await link.client.start(app.keeps, "a" * SIZE)
    await run.signal(app.go, "b")
    assert await run.result() == SIZE + 1


async def test_a_large_task_arrives(cluster, link, monkeypatch):
    monkeypatch.setattr(reporter, "_SILENCE", 0.3)
    monkeypatch.setattr(reporter, "POLL_TIMEOUT", 0.5)
    monkeypatch.setattr(workers, "_LONG_POLL", 0.2)
    link.rate = RATE // 2  # too slow for a renewal of the lease to bring it
    await cluster.worker(app.passes)
    await cluster.worker(app.length, client=link.client)

    await until_status(await cluster.client.start(app.passes, SIZE), "completed", timeout=90)


async def test_a_large_report_arrives(cluster, link, monkeypatch):
    link.rate = 4 * RATE  # with more bytes than gRPC sends ahead, which would arrive anyway
    monkeypatch.setattr(reporter, "_SILENCE", 0.3)
    monkeypatch.setattr(apart, "_TIMEOUT", 0.5)
    await cluster.worker(app, client=link.client)

    await until_status(await cluster.client.start(app.makes, "r", 4 * SIZE), "completed")
    assert attempts == {"r": 1}


async def test_a_server_that_never_answers_gets_no_longer_each_time(cluster, link, monkeypatch):
    monkeypatch.setattr(call_stream, "PING_AFTER", 0.05)
    monkeypatch.setattr(reporter, "_SILENCE", 0.1)
    monkeypatch.setattr(reporter, "POLL_TIMEOUT", 0.1)
    monkeypatch.setattr(link.client._connection, "patience", 1000)
    real, opened = link.client._connection.transport, []
    duplex = real.duplex
    monkeypatch.setattr(real, "duplex", lambda method: opened.append(method) or duplex(method))
    await cluster.worker(app, client=link.client)
    run = await link.client.start(app.keeps, "a")
    link.pause()
    waiting = asyncio.create_task(run.result())

    # Waits that doubled would take most of an hour.
    await until(lambda: min(opened.count("Session"), opened.count("Report")) > 15)
    link.heal()
    await cluster.client.run(run.id).signal(app.go, "b")
    assert await waiting == 2


async def test_a_server_that_stops_reading_a_large_call_is_left(cluster, link, monkeypatch):
    monkeypatch.setattr(call_stream, "PING_AFTER", 0.05)
    monkeypatch.setattr(transport, "_OPTIONS", [])  # no pings, as if a proxy answered them
    run = await link.client.start(app.keeps, "a")
    link.pause()

    with pytest.raises(Unavailable, match="stopped answering"):
        async with asyncio.timeout(30):
            await run.signal(app.go, "b" * 1_500_000)

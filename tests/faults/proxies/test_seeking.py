"""Behind a balancer, a client moves to a server that has workers."""

import asyncio

import pytest

from retoma import Client
from retoma._client import seeking
from tests.faults.proxies import app
from tests.faults.proxies.app import attempts, gates
from tests.support.balancers import KINDS
from tests.support.waiting import until, until_status

pytestmark = pytest.mark.programs


@pytest.fixture(autouse=True)
def reset():
    app.reset()


@pytest.fixture
def opened(monkeypatch):
    """The streams that searches have opened."""
    streams, init = [], seeking.Seeker.__init__

    def watched(self, open_stream, found):
        init(self, lambda: streams.append(open_stream()) or streams[-1], found)

    monkeypatch.setattr(seeking.Seeker, "__init__", watched)
    return streams


async def work_at(cluster, server):
    worker = await cluster.worker(app, client=await cluster.connect(server))
    await until(lambda: all(it.engine.membership.workers for it in cluster.servers))
    await until(lambda: any(it.usable for it in server.engine.dispatcher.sessions.values()))
    return worker


async def server_of(cluster, client, name):
    """Return the server at which the client's next call waits, and that call."""
    before = [len(it.engine.callers.attached) for it in cluster.servers]
    call = asyncio.create_task(client.execute(app.gated, name, id=name))

    def grown():
        pairs = zip(cluster.servers, before, strict=True)
        return [it for it, count in pairs if len(it.engine.callers.attached) > count]

    await until(grown)
    return grown()[0], call


async def until_at(cluster, server):
    async def is_there():
        name = f"probe {len(gates)}"
        at, call = await server_of(cluster, cluster.client, name)
        gates[name].set()
        assert await call == name
        return at is server

    await until(is_there, timeout=30)


@pytest.mark.parametrize("kind", KINDS)
async def test_a_client_follows_the_workers_and_its_open_calls_go_on(cluster, behind, kind):
    await behind(kind)
    first, waiting = await server_of(cluster, cluster.client, "waits")
    _, leaving = await server_of(cluster, cluster.client, "leaves")
    [other] = [it for it in cluster.servers if it is not first]
    worker = await work_at(cluster, other)

    await until_at(cluster, other)

    assert len(first.engine.callers.attached) == 2
    gates["waits"].set()
    assert await waiting == "waits"
    leaving.cancel()
    # Not by `result()`, whose caller could attach before the hang-up is committed.
    await until_status(cluster.client.run("leaves"), "cancelled")

    await cluster.stop(worker)
    await work_at(cluster, first)
    await until_at(cluster, first)
    assert set(attempts.values()) == {1}


async def test_with_no_balancer_a_search_is_short_and_leaves_nothing_open(cluster, opened):
    cluster.servers = [await cluster.server() for _ in range(2)]
    await work_at(cluster, cluster.servers[1])

    async with Client(cluster.servers[0].address) as client:
        while not (opened and all(it.ended for it in opened)):
            assert await client.execute(app.three_steps, f"run {len(attempts)}") == 3
        assert await client.execute(app.three_steps, "last") == 3

    assert len(opened) == seeking._STREAMS


async def test_nothing_is_sought_beside_workers_or_where_there_are_none(cluster, opened):
    cluster.servers = [await cluster.server() for _ in range(2)]
    await work_at(cluster, cluster.servers[1])

    async with (
        Client(cluster.servers[1].address) as beside,
        Client(cluster.servers[0].address, namespace="empty") as alone,
    ):
        for number in range(10):
            assert await beside.execute(app.three_steps, f"run {number}") == 3
            assert [it async for it in alone.runs()] == []

    assert not opened

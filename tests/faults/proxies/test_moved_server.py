"""A server comes back under the same name at another address."""

import pytest

from retoma import Client
from retoma_server.engine.config import Config
from tests.faults.proxies import app
from tests.support.names import NAME, name_server
from tests.support.processes import free_port
from tests.support.waiting import until


@pytest.fixture
async def names():
    async with name_server() as server:
        yield server


async def test_it_is_found_before_the_workers_lease_ends(names, cluster):
    app.reset()
    settings = {"port": free_port(), "engine": Config(lease=4)}
    first = await cluster.server(host="127.0.0.2", **settings)
    cluster.client = await cluster._enter(Client(f"{NAME}:{settings['port']}", patience=60))
    await cluster.worker(app)
    run = await cluster.client.start(app.gated, "r")
    await until(lambda: app.attempts)

    await cluster.stop(first)
    names.host = "127.0.0.3"
    second = await cluster.server(host="127.0.0.3", **settings)
    await until(lambda: second.engine.dispatcher.sessions, timeout=60)
    app.gates["r"].set()

    assert await run.result() == "r" and app.attempts == {"r": 1}

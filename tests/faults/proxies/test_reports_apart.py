"""A report that goes apart from a worker's stream is followed by a poll, which loses nothing."""

import asyncio

import pytest

from retoma._worker.lease import LeaseKeeper
from retoma_server.engine import dispatch
from retoma_server.engine.config import Config
from tests.faults.proxies import app
from tests.faults.proxies.app import attempts
from tests.support.proxy import LossyTransport
from tests.support.waiting import until, until_status

SIZE = 100_000


@pytest.fixture(autouse=True)
def without_other_repairs(monkeypatch):
    """Renewals and audits would make up for what a poll loses, some seconds later."""
    app.reset()
    monkeypatch.setattr(LeaseKeeper, "start", lambda _: None)
    monkeypatch.setattr(dispatch, "_AUDIT_AFTER", 1000)


def is_large(message):
    return message.ByteSize() > SIZE


async def test_a_lost_task_is_sent_again_though_the_first_poll_is_replaced(cluster, monkeypatch):
    await cluster.start(engine=Config(lease=600))
    lossy, runs = LossyTransport.around(cluster.client), cluster.main.engine.store.runs
    await cluster.worker(app)
    large = await cluster.client.start(app.makes_later, "large", SIZE)
    await until(lambda: attempts["large"])
    held_by, call = runs.held_by, lossy.call
    looks, is_replaced = [], False

    async def slowly(worker):
        """Hold up each first poll, until one has been replaced after the large report."""
        nonlocal is_replaced
        if not is_replaced:
            looks.append(worker)
            try:
                await asyncio.Future()
            finally:
                is_replaced = bool(lossy.sent["ReportApart"])
        return await held_by(worker)

    async def during_the_first_poll(method, *rest):
        if method == "ReportApart":
            await until(lambda: len(looks) > 1)
        return await call(method, *rest)

    monkeypatch.setattr(runs, "held_by", slowly)
    monkeypatch.setattr(lossy, "call", during_the_first_poll)
    lossy.drop_reply("Report", when=lambda receipts: receipts.delivery.tasks)
    lost = await cluster.client.start(app.three_steps, "lost")
    await until(lambda: looks)
    lossy.drop_request("Report", when=is_large)
    app.gates["large"].set()
    await large.result()

    await until_status(lost, "completed", timeout=10)
    assert is_replaced and set(attempts.values()) == {1}


async def test_room_is_freed_though_the_poll_that_says_so_is_lost(cluster, monkeypatch):
    await cluster.start(engine=Config(lease=600))
    lossy = LossyTransport.around(cluster.client)
    elsewhere = (await cluster.connect(await cluster.server()))._connection.transport
    call = lossy.call

    def balanced(method, *rest):
        return (elsewhere.call if method == "ReportApart" else call)(method, *rest)

    monkeypatch.setattr(lossy, "call", balanced)
    await cluster.worker(app, concurrency=1)
    lossy.drop_request("Report", when=is_large)
    lossy.drop_request("Poll", when=lambda poll: poll.ended)
    assert await cluster.client.execute(app.makes, "large", SIZE) == SIZE
    await until(lambda: lossy.dropped["Poll"])

    await until_status(await cluster.client.start(app.three_steps, "r"), "completed", timeout=10)

"""A run's signal or cancel has one effect, though it is sent again after a restart of its id."""

import asyncio

import pytest

from retoma import (
    activity,
    other_run,
    workflow,
)
from retoma_server.core import children
from retoma_server.engine.services.outbox import OutboxRelay
from tests.features.recovery.app import approve, do, failed, waiter
from tests.features.recovery.test_repeats import (
    restart,
    was_left_alone,
)
from tests.support.waiting import until, until_status

clients = []


@workflow
async def approves_then_books(run_id: str) -> str:
    await other_run(run_id).signal(approve, "yes")
    return await do("book")


@workflow
async def cancels_and_books(run_id: str) -> None:
    await asyncio.gather(other_run(run_id).cancel(), do("book"))


@activity
async def open_order() -> None:
    await clients[-1].start(waiter, id="w", if_ended="restart")


@workflow
async def opens_approves_and_books() -> str:
    await open_order()
    await other_run("w").signal(approve, "yes")
    return await do("book")


@workflow
async def canceller(run_id: str) -> None:
    await other_run(run_id).cancel()


@pytest.mark.parametrize("had_ended", [False, True])
async def test_a_workflows_cancel_that_is_delivered_again_spares_the_next_execution(
    client, monkeypatch, had_ended
):
    deliveries, deliver = [], OutboxRelay._apply

    async def noting(*delivery):
        deliveries.append(delivery)
        await deliver(*delivery)

    monkeypatch.setattr(OutboxRelay, "_apply", noting)
    if not had_ended:  # as if the server had died before it told the sender
        monkeypatch.setattr(children.IsDoneWith, "apply", lambda *_: False)
    first = await client.start(waiter, id="w")
    if had_ended:
        assert await was_left_alone(first)
    await client.execute(canceller, "w")
    await until_status(first, "completed" if had_ended else "cancelled")
    following = await client.start(waiter, id="w", if_ended="restart")

    relay, sender, *numbered = deliveries[0]
    await until(lambda: not relay._known)
    relay.carry(sender, [numbered])
    await until(lambda: not relay.busy)

    assert await was_left_alone(following)


async def test_a_retry_does_not_send_its_signal_again_to_the_next_execution(client):
    await client.start(waiter, "10 EUR: ", id="w")
    sender = await failed(client, approves_then_books, "w", at=["book"])
    following = await restart(client, waiter)

    await sender.retry(step=1)
    await sender.result()

    assert await was_left_alone(following)


async def test_a_retry_does_not_cancel_the_next_execution(client, monkeypatch):
    deliver, has_failed = OutboxRelay._apply, asyncio.Event()

    async def late(*delivery):
        await has_failed.wait()
        await deliver(*delivery)

    monkeypatch.setattr(OutboxRelay, "_apply", late)
    first = await client.start(waiter, id="w")
    sender = await failed(client, cancels_and_books, "w", at=["book"])
    has_failed.set()
    await until_status(first, "cancelled")
    following = await client.start(waiter, id="w", if_ended="restart")

    await sender.retry()
    await sender.result()

    assert await was_left_alone(following)


async def test_a_run_that_the_senders_retry_has_restarted_gets_its_signal(client):
    clients.append(client)
    sender = await failed(client, opens_approves_and_books, at=["book"])
    assert await client.run("w").result() == "yes"

    await sender.retry(step=1)
    assert await sender.result() == "BOOK"

    assert (await client.run("w").describe()).executions == 2
    async with asyncio.timeout(20):
        assert await client.run("w").result() == "yes"

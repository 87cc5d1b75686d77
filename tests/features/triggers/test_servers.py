"""Triggers on Postgres: with no worker, with two servers, and across deploys."""

import asyncio
import time

import httpx
import pytest

from retoma import InvalidArgument, RunCancelled, Trigger, workflow
from retoma.v1.history_pb2 import Empty
from retoma.v1.triggers_pb2 import RemoveTriggersRequest
from retoma_server.engine.config import Config
from tests.features.triggers import app
from tests.features.triggers.app import Edit, Order, listed, order, reactions, settled, states
from tests.support.dumps import traces
from tests.support.waiting import until, until_explained


def release(template, **options):
    @workflow(name="ship", start_on=[Trigger(app.paid, id=template, **options)] if template else [])
    async def ship(order: Order) -> int:
        return order.cents

    return ship


async def test_runs_start_and_stop_with_no_worker_up_also_after_a_restart(served):
    await served.stop(await served.worker(app))
    await served.stop(served.main)
    client = (await served.start()).client
    for order_id in "AB":
        await client.publish(app.placed, order(order_id, cents=7))
    await client.publish(app.withdrawn, {"order_id": "B"})
    await client.publish(app.paid, Order(order_id="A"))
    await served.worker(app)
    assert await client.run("order-A").result() == 7
    with pytest.raises(RunCancelled):
        await client.run("order-B").result()


async def test_two_servers_start_one_run_for_many_events_at_once(served):
    clients = served.client, await served.connect(await served.server())
    await served.worker(app)
    events = [order(f"{n // 4}", audit=1) for n in range(16)]
    await asyncio.gather(*(clients[n % 2].publish(app.placed, it) for n, it in enumerate(events)))
    found = states(await settled(served.client, "placed"))
    assert (found.count("done"), found.count("skipped")) == (16 + 4, 12)
    assert len([run async for run in served.client.runs()]) == 16 + 4


async def test_a_server_that_has_not_heard_of_a_deploy_uses_the_new_triggers(served):
    deaf = await served.server(listen=False, engine=Config(lease=60))
    client = await served.connect(deaf)
    for number, template in enumerate(["old-{order_id}", "new-{order_id}", "", "old-{order_id}"]):
        worker = await served.worker(release(template))
        await client.publish(app.paid, Order(order_id=str(number)))
        await served.stop(worker)
    assert [run_id for _, run_id, _ in await settled(client, "paid")] == ["old-0", "new-1", "old-3"]


async def test_an_old_worker_that_joins_again_does_not_bring_its_triggers_back(served):
    old = await served.worker(release("old-{order_id}"))
    await served.worker(release("new-{order_id}"))
    engine, first = served.main.engine, old._info.id
    started_at = engine.membership.workers[first].started_at
    await engine.store.members.leave(first, graceful=False)
    await until(lambda: engine.membership.workers.keys() & {old._info.id} - {first})
    assert engine.membership.workers[old._info.id].started_at == started_at
    await served.client.publish(app.paid, Order(order_id="A"))
    assert await settled(served.client, "paid") == [("done", "new-A", "")]


@pytest.mark.slow
async def test_a_debounce_outlives_its_server_and_a_deploy_that_removes_its_trigger(served):
    worker = await served.worker(release("ship-{order_id}", debounce=2))
    await served.client.publish(app.paid, Order(order_id="A", cents=1))
    await served.stop(worker)
    await served.stop(served.main)
    await (await served.start()).worker(release(""))
    await served.client.publish(app.paid, Order(order_id="A", cents=2))
    assert await settled(served.client, "paid") == [("done", "ship-A", "")]
    assert await served.client.run("ship-A").result() == 1


async def test_the_triggers_of_a_workflow_that_is_gone_can_be_removed(served):
    call, remove = served.client._connection.call, RemoveTriggersRequest(workflow="ship")
    worker = await served.worker(release("ship-{order_id}"))
    with pytest.raises(InvalidArgument, match="take them out of the code"):
        await call("RemoveTriggers", remove)
    await served.stop(worker)
    assert [it.id for it in (await call("ListTriggers", Empty())).triggers] == ["ship-{order_id}"]
    await call("RemoveTriggers", remove)
    await served.client.publish(app.paid, Order(order_id="A"))
    assert await reactions(served.client, "paid") == []


async def test_a_trigger_keeps_to_its_namespace(served):
    other = await served.connect(served.main, namespace="other")
    await served.worker(app, client=other)
    for client in (served.client, other):
        await client.publish(app.placed, order("A"))
    assert await reactions(served.client, "placed") == []
    assert await reactions(other, "placed") == [("done", "order-A", "")]


async def test_an_erasure_takes_the_runs_the_reasons_and_a_start_that_waits(served):
    client, labels = served.client, {"customer": "c-1"}
    await served.worker(app)
    await client.publish(app.placed, order("lovelace"), labels=labels)
    await client.publish(app.placed, order("x", cents="lovelace"), labels=labels)
    await client.publish(app.edited, Edit(doc="lovelace"), labels=labels)
    assert "reactions.run_id" in await traces(served.database_url, "lovelace")
    assert await client.erase(labels=labels) == (1, 3, 0)
    assert await traces(served.database_url, "lovelace") == set()


async def test_an_erasure_takes_a_start_that_waits_before_it_is_through_with_the_runs(
    served, monkeypatch
):
    client, labels, waiting = served.client, {"customer": "c-1"}, []
    await served.worker(app)
    await client.publish(app.placed, order("A"), labels=labels)
    await client.publish(app.edited, Edit(doc="A"), labels=labels)
    retention = served.main.engine.store.retention
    delete = retention.delete

    async def watched(key):
        waiting.append(await reactions(client, "edited"))
        return await delete(key)

    monkeypatch.setattr(retention, "delete", watched)
    await client.erase(labels=labels)
    assert waiting[0] == []


async def test_retention_keeps_an_event_until_it_has_acted(served):
    client, engine = served.client, served.main.engine
    await served.worker(app)
    await client.publish(app.placed, order("lovelace", cents="many"))
    await client.publish(app.edited, Edit(doc="1"))
    assert await engine.store.events.forget(time.time() + 3600, 10) == 1
    assert await traces(served.database_url, "lovelace") == set()
    assert states(await reactions(client, "edited")) == ["pending"]


async def test_the_console_and_the_http_api_say_which_event_it_was(served):
    client = served.client
    await served.worker(app)
    await client.publish(app.placed, order("A"))
    await until_explained(client.run("order-A"), "paid")
    await client.publish(app.withdrawn, {"order_id": "A"})
    [start], [cancel] = await listed(client, "placed"), await listed(client, "withdrawn")
    async with httpx.AsyncClient(base_url=served.main.http_url, trust_env=False) as http:
        page = (await http.get("/runs/order-A")).text.replace("&#39;", "'")
        [event] = (await http.get("/api/v1/events/placed")).json()["events"]
    assert f"on event 'placed' ({start.id})" in page
    assert f"cancelled by event 'withdrawn' ({cancel.id})" in page
    assert event["reactions"] == [
        {"verb": "start", "workflow": "fulfil", "run_id": "order-A", "state": "done", "reason": ""}
    ]

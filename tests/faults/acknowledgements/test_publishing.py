"""A published event is seen once and in order, whatever fails between storing and waking."""

import asyncio

import pytest
from structlog.testing import capture_logs

from retoma import Signal, Unavailable, wait_for_event, workflow
from retoma_server.core.events import topic_of
from tests.faults.production.common import connected
from tests.support.proxy import LossyTransport, Proxy
from tests.support.waiting import until, until_explained

tick = Signal("tick", int)


@workflow(signals=[tick])
async def collects(count: int) -> list[int | None]:
    return [await wait_for_event(tick) for _ in range(count)]


async def waiting(cluster, count):
    """A run whose wait has found that no earlier event fits."""
    run = await cluster.client.start(collects, count)
    await until_explained(run, "event 'tick'")
    async with connected(cluster.database_url) as connection:
        await until(lambda: connection.fetchval("SELECT count(*) = 0 FROM retoma.outbox"))
    return run


@pytest.mark.parametrize("servers", [1, 2])
async def test_an_event_whose_database_connection_was_cut_is_not_overtaken(served, servers):
    await served.worker(collects)
    run = await waiting(served, 2)
    with Proxy.for_database(served.database_url) as proxy:
        server = await served.server(database_url=proxy.url)
        client, store = await served.connect(server), server.engine.store.events
        add = store.add

        async def add_and_lose_the_database(event):
            at, store.add = await add(event), add
            proxy.cut(refuse=True)
            return at

        store.add = add_and_lose_the_database
        await client.publish(tick, 1)
        proxy.heal()
        await (client if servers == 1 else served.client).publish(tick, 2)
        assert await run.result() == [1, 2]
        await served.stop(server)


async def test_a_search_that_just_missed_an_event_does_not_let_the_next_one_in(served):
    await served.worker(collects)
    store = served.main.engine.store.events
    first, searches = store.first, asyncio.Queue()

    async def slow_first(*args):
        found = await first(*args)
        searches.put_nowait(released := asyncio.Event())
        await released.wait()
        return found

    store.first = slow_first
    run = await served.client.start(collects, 2)
    missed = await searches.get()
    await served.client.publish(tick, 1)
    missed.set()
    second = await searches.get()
    await served.client.publish(tick, 2)
    store.first = first
    second.set()
    assert await run.result() == [1, 2]


@pytest.mark.parametrize("lost", ["nothing", "reply", "stored", "woken"])
async def test_a_repeated_publish_gets_the_first_reply(served, lost):
    await served.worker(collects)
    runs = [await waiting(served, 2) for _ in range(2)]
    client, store = await served.connect(served.main), served.main.engine.store
    if lost == "reply":
        LossyTransport.around(client).drop_reply("Publish")
    elif lost != "nothing":
        part, name = (store.events, "add") if lost == "stored" else (store.runs, "commit")
        write = getattr(part, name)

        async def unacknowledged(*args):
            setattr(part, name, write)
            await write(*args)
            raise Unavailable("the connection was cut")

        setattr(part, name, unacknowledged)
    assert [await client.publish(tick, 1, key="k") for _ in range(2)] == [2, 2]
    await client.publish(tick, 2)
    assert [await run.result() for run in runs] == [[1, 2]] * 2


async def test_two_servers_that_spread_one_event_give_one_reply(served):
    await served.worker(collects)
    run = await waiting(served, 1)
    other = await served.connect(await served.server())
    store, woken, overtaken = served.main.engine.store.events, asyncio.Event(), asyncio.Event()
    spread = store.fan_out

    async def slow_to_finish(*args):
        woken.set()
        await overtaken.wait()
        return await spread(*args)

    store.fan_out = slow_to_finish
    first = asyncio.create_task(served.client.publish(tick, 1, key="k"))
    await woken.wait()
    second = await other.publish(tick, 1, key="k")
    overtaken.set()
    assert await first == second == await other.publish(tick, 1, key="k")
    assert await run.result() == [1]


@pytest.mark.parametrize("failing", [["shapes"], ["shapes", "fan_out"]])
async def test_a_publish_that_was_cut_short_keeps_its_reply(served, failing):
    await served.worker(collects)
    run = await waiting(served, 1)
    store, tries = served.main.engine.store.events, []

    def fail_throughout_the_first_call(name):
        async def statement(*args):
            tries.append(name)
            if tries.count(name) <= {"shapes": 4, "fan_out": 1}[name]:
                raise Unavailable("the connection was cut")
            return await getattr(type(store), name)(store, *args)

        setattr(store, name, statement)

    for name in failing:
        fail_throughout_the_first_call(name)
    first = await served.client.publish(tick, 1, key="k")
    assert await run.result() == [1]
    assert await served.client.publish(tick, 1, key="k") == first


async def test_events_that_cannot_be_spread_hold_up_no_later_one(served):
    await served.worker(collects)
    run = await waiting(served, 1)
    store, failures = served.main.engine.store.events, [True] * 26
    shapes, healthy = store.shapes, topic_of("default", "tick")

    async def broken_shapes(topic):
        if (failures and failures.pop()) or topic != healthy:
            raise ValueError("a fault of the server's own")
        return await shapes(topic)

    store.shapes = broken_shapes
    with capture_logs():
        for _ in range(25):
            await served.client.publish("poison")
        await served.client.publish(tick, 1)
        assert await asyncio.wait_for(run.result(), 20) == [1]
        store.shapes = shapes

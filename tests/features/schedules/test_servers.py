"""Schedules on Postgres, whose clock the tests move."""

import asyncio
from datetime import UTC, datetime

import asyncpg
import pytest

from retoma import ScheduleNotFound
from retoma.v1.run_service_pb2 import TriggerScheduleRequest
from retoma_server.core import schedules
from tests.features.schedules import app
from tests.features.schedules.app import runs_of
from tests.support.waiting import until


def at(text):
    return datetime.fromisoformat(text).replace(tzinfo=UTC).timestamp()


@pytest.fixture
async def move_to(database_url):
    """Sets the database's clock to a time in UTC, and has these servers notice at once."""
    connection = await asyncpg.connect(database_url)

    async def move(text, *servers):
        real = "date_part('epoch', clock_timestamp())"
        offset = at(text) - await connection.fetchval(f"SELECT {real}")
        await connection.execute(
            "CREATE OR REPLACE FUNCTION retoma.now() RETURNS double precision "
            f"LANGUAGE sql VOLATILE RETURN {real} + {offset}"
        )
        await asyncio.gather(*(server.engine.catch_up() for server in servers))

    yield move
    await connection.close()


async def until_fired(client, schedule_id, count):
    async def ids():
        runs = await runs_of(client, schedule_id)
        return len(runs) >= count and [run.id.removeprefix(f"{schedule_id}-") for run in runs]

    return await until(ids)


@pytest.mark.parametrize(
    ("cron", "eve", "moves", "expected"),
    [
        (
            "30 2 * * *",
            "2027-03-13 20:00",
            ["2027-03-14 06:59:59.5", "2027-03-14 07:30:01", "2027-03-15 06:30:01"],
            ["2027-03-14T07:00:00Z", "2027-03-15T06:30:00Z"],
        ),
        (
            "30 1 * * *",
            "2027-11-06 20:00",
            ["2027-11-07 05:29:59.5", "2027-11-07 06:30:01", "2027-11-08 06:30:01"],
            ["2027-11-07T05:30:00Z", "2027-11-08T06:30:00Z"],
        ),
    ],
    ids=["spring", "autumn"],
)
async def test_two_servers_fire_once_when_the_clocks_change(
    cluster, move_to, cron, eve, moves, expected
):
    await move_to(eve)
    servers = await cluster.server(), await cluster.server()
    clients = [await cluster.connect(server) for server in servers]
    options = {"cron": cron, "timezone": "America/New_York", "overlap": "allow"}

    def register():
        return asyncio.gather(*(it.schedule("s", app.report, "a", **options) for it in clients))

    schedule, _ = await register()
    for move, count in zip(moves, (1, 1, 2), strict=True):
        await move_to(move, *servers)
        await register()
        assert await until_fired(clients[0], "s", count) == expected[:count]
    described = await schedule.describe()
    assert (described.started, described.skipped, described.missed) == (2, 0, 0)


async def test_after_an_outage_only_the_latest_instant_fires(cluster, move_to):
    await move_to("2027-01-01 00:10")
    await cluster.start()
    await cluster.client.schedule("s", app.report, "a", cron="@hourly", overlap="allow")
    await cluster.stop(cluster.client)
    await cluster.stop(cluster.main)
    await move_to("2027-01-01 05:10")
    await cluster.start()
    assert await until_fired(cluster.client, "s", 1) == ["2027-01-01T05:00:00Z"]
    assert (await cluster.client.get_schedule("s").describe()).missed == 4


async def test_a_firing_that_its_server_left_is_finished(cluster, move_to):
    await move_to("2027-01-01 00:10")
    client = (await cluster.start()).client
    schedule = await client.schedule("s", app.endless, cron="@hourly", overlap="replace")
    old = await schedule.trigger()

    def decide_and_die(state):
        schedules.come_due(state, at("2027-01-01 01:00"), last_is_open=True)

    await cluster.main.engine.schedules.change("default", "s", decide_and_die)
    await move_to("2027-01-01 01:01", cluster.main)
    assert (await until_fired(client, "s", 2))[1:] == ["2027-01-01T01:00:00Z"]
    assert (await old.describe()).status == "cancelled"
    assert (await schedule.describe()).started == 2


async def test_a_schedule_that_cannot_fire_holds_up_no_other(cluster, move_to):
    await move_to("2027-01-01 00:10")
    client = (await cluster.start()).client
    for name in ("broken", "sound"):
        await client.schedule(name, app.report, "a", cron="@hourly")

    def lose_zone(state):
        state.described.schedule.timezone = "Known/Elsewhere"

    scheduler = cluster.main.engine.schedules
    await scheduler.change("default", "broken", lose_zone)
    await move_to("2027-01-01 01:01", cluster.main)
    assert await until_fired(client, "sound", 1) == ["2027-01-01T01:00:00Z"]

    async def is_put_off():
        return await scheduler.next_due() > at("2027-01-01 01:01")

    await until(is_put_off)


async def test_a_trigger_repeated_on_two_servers_starts_one_run(cluster):
    clients = [await cluster.connect(await cluster.server()) for _ in range(2)]
    schedule = await clients[0].schedule("s", app.endless, cron="@yearly")
    request = TriggerScheduleRequest(id="s", request_id="once")
    calls = [client._connection.call("TriggerSchedule", request) for client in clients * 3]
    (run_id,) = {started.id for started in await asyncio.gather(*calls)}
    assert [run.id for run in await runs_of(clients[0], "s")] == [run_id]
    assert (await schedule.describe()).started == 1


async def test_a_schedule_belongs_to_its_namespace(served):
    other = await served.connect(served.main, namespace="other")
    run = await (await other.schedule("s", app.endless, cron="@yearly")).trigger()
    await served.client.get_schedule("s").delete()
    with pytest.raises(ScheduleNotFound):
        await served.client.get_schedule("s").pause()
    assert [it async for it in served.client.schedules()] == []
    assert [it.last_run_id async for it in other.schedules()] == [run.id]
    assert (await run.describe()).status == "running"

import asyncio
import re
from math import inf, nextafter

import asyncpg
import pytest

from retoma import (
    InvalidArgument,
    RunExists,
    RunNotFound,
    Signal,
    activity,
    activity_info,
    continue_as_new,
    emit,
    workflow,
)
from retoma.v1.run_service_pb2 import DeleteRequest, HistoryRequest
from retoma_server.engine.services import retention
from tests.support.processes import run_cli
from tests.support.waiting import until

DAY = 24 * 3600
old_signal, new_signal = Signal("old", int), Signal("new", int)


@activity
async def key() -> str:
    return activity_info().idempotency_key


@workflow
async def keyed(steps: int = 1) -> str:
    keys = [await key() for _ in range(steps)]
    return keys[0]


@workflow(signals=[old_signal])
async def busy() -> int:
    """Leaves rows in as many tables as a run can."""
    await emit("chunk")
    old_signal.hook("token").close()
    await keyed()
    return await old_signal.receive()


@workflow(signals=[new_signal])
async def successor() -> int:
    return await new_signal.receive()


@workflow(signals=[old_signal])
async def looping(left: int) -> int:
    await key()
    if left:
        continue_as_new(left - 1)
    return await old_signal.receive() + await old_signal.receive()


EVERYTHING = key, keyed, busy, successor, looping


@pytest.fixture
async def sql(database_url):
    connection = await asyncpg.connect(database_url)
    yield connection
    await connection.close()


async def tables_of_runs(sql):
    query = """SELECT table_name FROM information_schema.columns
               WHERE table_schema = 'retoma' AND column_name = 'run'
                 AND table_name IN (SELECT tablename FROM pg_tables)"""
    return [row[0] for row in await sql.fetch(query)]


async def is_empty(sql):
    counts = [f"(SELECT count(*) FROM retoma.{table})" for table in await tables_of_runs(sql)]
    return not await sql.fetchval(f"SELECT {' + '.join(counts)}")


async def test_deletion_covers_every_table_that_has_rows_of_runs(sql):
    source = await sql.fetchval("SELECT prosrc FROM pg_proc WHERE proname = 'delete_runs'")
    covered = re.findall(r"DELETE FROM retoma.(\w+)", source)
    # A run with rows in the outbox is not deleted. A rate limit's permits count until they expire.
    # Former labels go by a trigger, with the last of a run and its decisions.
    left = {"outbox", "permits", "former_labels"}
    assert set(await tables_of_runs(sql)) - set(covered) == left


@pytest.mark.slow
async def test_ended_runs_leave_no_row_and_open_ones_stay(cluster, sql):
    await cluster.start(retention=inf)
    await cluster.worker(*EVERYTHING)
    client = cluster.client
    waiting = await client.start(successor)
    run = await client.start(busy, labels={"a": "b"})
    await until(lambda: anext(client.approvals(run_id=run.id), None), pause=0.05)
    await run.signal(old_signal, 1, key="k")
    await asyncio.gather(run.result(), *(client.execute(keyed) for _ in range(300)))
    await retention.sweep(cluster.main.engine, inf)
    await retention.sweep(cluster.main.engine, DAY)
    assert await sql.fetchval("SELECT count(*) FROM retoma.runs") == 303

    await asyncio.gather(*(cluster.server(retention=0.2) for _ in range(2)))

    async def only_the_open_run_is_left():
        return [run.id async for run in client.runs()] == [waiting.id]

    await until(only_the_open_run_is_left)
    await waiting.terminate()
    await until(lambda: is_empty(sql))


async def test_an_id_used_again_after_an_interrupted_deletion_is_a_fresh_run(served, sql):
    await served.worker(*EVERYTHING)
    old_key = await served.client.execute(keyed, 100, id="same")
    # The first step of a sweep, as if its server died after it.
    assert await served.main.engine.store.retention.expire_runs(inf, 10) == 1
    run = await served.client.start(keyed, 1, id="same")
    assert await run.result() != old_key
    assert [event.kind for event in await run.history()].count("activity") == 1

    await retention.sweep(served.main.engine, inf)
    assert await sql.fetchval("SELECT count(DISTINCT run) FROM retoma.history") == 1


@pytest.mark.slow
async def test_one_run_is_deleted_on_request(served, sql):
    await served.worker(*EVERYTHING)
    run = await served.client.start(successor, id="open")
    with pytest.raises(InvalidArgument, match="has not ended: cancel or terminate it"):
        await run.delete()
    await run.terminate()
    done = await run_cli("delete", "open", "--address", served.main.address, "--patience", "30")
    assert (done.status, done.out) == (0, "Deleted run 'open'.\n")
    with pytest.raises(RunNotFound):
        await run.delete()

    await served.client.execute(keyed, 100, id="long")
    await served.client.run("long").delete()
    assert await is_empty(sql)


async def test_a_repeated_delete_spares_the_next_run_with_that_id(served):
    client = served.client
    run = await client.start(successor, id="same")
    request = DeleteRequest(
        id="same", execution=served.main.engine.cache.find("default", "same").key.hex()
    )
    await run.terminate()
    await client._connection.call("Delete", request)
    await (await client.start(successor, id="same")).terminate()
    await client._connection.call("Delete", request)
    assert (await run.describe()).status == "terminated"


@pytest.mark.parametrize("call", ["signal", "result", "terminate", "describe"])
async def test_a_server_that_cached_the_deleted_run_finds_the_new_one(cluster, call):
    stale, other = await cluster.server(), await cluster.server()
    here, there = await cluster.connect(stale), await cluster.connect(other)
    await cluster.worker(busy, client=there, queue="elsewhere")  # registers its signals
    await stale.engine.heartbeat.refresh()
    old = await here.start(busy.options(queue="nobody"), id="same")
    await there.run("same").terminate()
    await there.run("same").delete()
    new = await there.start(successor, id="same")
    assert stale.engine.cache.find("default", "same").workflow == "busy"

    if call == "describe":
        assert (await old.describe()).workflow == "successor"
    elif call == "terminate":
        await old.terminate()
        assert (await new.describe()).status == "terminated"
    else:
        await (old if call == "signal" else new).signal(new_signal, 7)
        await cluster.worker(successor, client=there)
        assert await old.result() == 7


async def test_a_long_lived_run_sheds_old_generations_and_receipts(served, sql):
    client, engine = served.client, served.main.engine
    worker = await served.worker(*EVERYTHING)
    run = await client.start(looping, 3, id="loop")
    await until(lambda: anext(client.approvals(run_id=run.id), None), pause=0.05)
    await run.signal(old_signal, 1, key="first")
    await served.stop(worker)
    current = await run.history()

    oldest, second = await sql.fetchrow("SELECT min(ended_at), min(until) FROM retoma.generations")
    await engine.store.retention.trim_history(nextafter(oldest, inf), 100)
    assert (
        await client._connection.call("History", HistoryRequest(id="loop", start=1))
    ).next == second

    await retention.sweep(engine, 0)
    assert await sql.fetchval("SELECT count(*) FROM retoma.generations") == 0
    assert await run.history() == current
    first = await client._connection.call("History", HistoryRequest(id="loop", start=0))
    gap = await client._connection.call("History", HistoryRequest(id="loop", start=first.next))
    assert (len(first.records), len(gap.records)) == (1, 0)
    assert gap.next == await sql.fetchval("SELECT min(number) FROM retoma.history WHERE number > 0")
    assert (await client.start(looping, 3, id="loop")).id == "loop"
    with pytest.raises(RunExists):
        await client.start(looping, 0, id="loop")

    # The start's key; the signal's, for the run and for its id; and two for the signal's content.
    assert await sql.fetchval("SELECT count(*) FROM retoma.receipts") == 5
    await sql.execute(f"UPDATE retoma.receipts SET at = at - {2 * DAY}")
    await retention.sweep(engine, 0)
    assert await sql.fetchval("SELECT count(*) FROM retoma.receipts") == 0
    await run.signal(old_signal, 2, key="second")
    await run.signal(old_signal, 9, key="second")
    await served.worker(*EVERYTHING)
    assert await run.result() == 3


@pytest.mark.slow
async def test_the_period_is_a_duration_or_forever(processes):
    await processes.server("--retention", "Forever")
    refused = await run_cli("server", "--database-url", processes.database_url, "--retention", "0")
    assert refused.status == 1 and "--retention is 0s" in refused.err

"""An error of the database never loses work. One that does not pass blocks its run."""

import asyncio
import re
from contextlib import asynccontextmanager
from urllib.parse import urlsplit

import pytest
from structlog.testing import capture_logs

from retoma import (
    InvalidPayload,
    RunNotFound,
    Signal,
    Unavailable,
    activity,
    other_run,
    sleep,
    workflow,
)
from retoma_server.engine.config import Config
from tests.faults.production.common import TALLY, Gate, add, connected, http_get, pair, tally
from tests.support.waiting import until, until_status


async def configure(url, setting):
    async with connected(url) as connection:
        await connection.execute(f"ALTER DATABASE {urlsplit(url).path[1:]} SET {setting}")


@asynccontextmanager
async def locked(url, statement):
    """Holds a lock. Yields a wait until so many statements have waited for it and given up."""
    async with connected(url) as holder, connected(url) as watcher, holder.transaction():
        await holder.execute("SET LOCAL lock_timeout = 0; SET LOCAL statement_timeout = 0")
        await watcher.execute("SET statement_timeout = 0")
        await holder.execute(statement)
        held_up = set()

        async def given_up(count):
            async def enough():
                held_up.update(map(tuple, await watcher.fetch(_HELD_UP, holder.get_server_pid())))
                return len(held_up) > count

            await until(enough)

        yield given_up


_HELD_UP = "SELECT pid, query_start FROM pg_stat_activity WHERE $1 = ANY (pg_blocking_pids(pid))"


async def test_a_lock_timeout_does_not_lose_a_childs_result(cluster, database_url):
    await configure(database_url, "lock_timeout = '100ms'")
    await cluster.start()
    gate = Gate()

    @workflow
    async def parent() -> int:
        return await gate.gated()

    await cluster.worker(parent, *gate.code)
    run = await cluster.client.start(parent, id="parent")
    await gate.reached()
    async with locked(database_url, "SELECT FROM retoma.runs WHERE id = 'parent' FOR UPDATE") as by:
        gate.open.set()
        await by(4)
    assert await asyncio.wait_for(run.result(), 30) == 1


async def test_a_lock_timeout_does_not_stop_a_worker_that_is_joining(cluster, database_url):
    await configure(database_url, "lock_timeout = '100ms'")
    await cluster.start()
    gate = Gate()
    gate.open.set()
    async with locked(database_url, "LOCK retoma.definitions IN EXCLUSIVE MODE") as given_up:
        joining = asyncio.create_task(cluster.worker(*gate.code))
        await given_up(2)
    await joining
    assert await cluster.client.execute(gate.gated) == 1


@asynccontextmanager
async def failing(url, table, sqlstate, when="true"):
    """Until the block ends, a write to `table` for which `when` holds fails with this code."""
    async with connected(url) as connection:
        await connection.execute(f"""
            CREATE FUNCTION retoma.refuse() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
                IF {when} THEN RAISE SQLSTATE '{sqlstate}'; END IF;
                RETURN NEW;
            END $$;
            CREATE TRIGGER refuse BEFORE INSERT OR UPDATE ON retoma.{table}
            FOR EACH ROW EXECUTE FUNCTION retoma.refuse()
        """)
        yield
        await connection.execute("DROP FUNCTION retoma.refuse CASCADE")


def holding(text):
    return f"position('{text}'::bytea IN NEW.body) > 0"


async def until_counted(server, cause, count):
    async def counted():
        _, text = await http_get(server, "/metrics")
        found = re.search(rf'^retoma_database_errors_total{{cause="{cause}"}} (.+)', text, re.M)
        return found and float(found[1]) >= count

    await until(counted, pause=0.05)


calls = []


@activity
async def make(word: str) -> str:
    calls.append(word)
    return word[::-1]


@workflow
async def making(word: str) -> int:
    return len(await make(word))


@workflow
async def reversing(word: str) -> str:
    return word[::-1]


@workflow
async def delegating(word: str) -> int:
    return len(await reversing(word))


MAKING = (make, making, reversing, delegating)


@pytest.mark.parametrize(
    ("sqlstate", "cause"),
    [("53100", "resources"), ("XX000", "unknown"), ("P0001", "unknown"), ("40001", "contention")],
)
async def test_an_error_that_may_pass_is_logged_counted_and_outlasted(
    served, database_url, sqlstate, cause
):
    await served.worker(*MAKING)
    with capture_logs() as logs:
        async with failing(database_url, "inbox", sqlstate, holding("nosiop")):
            run = await served.client.start(delegating, "poison")
            await until_counted(served.main, cause, 5)
            assert await served.client.execute(delegating, "other") == 5
    assert await asyncio.wait_for(run.result(), 30) == 6
    assert any(it["event"] == "a statement failed" and sqlstate in it["error"] for it in logs)


async def test_a_turn_that_can_never_commit_blocks_its_run_until_it_can(served, database_url):
    calls.clear()
    await served.worker(*MAKING)
    async with failing(database_url, "history", "23514", holding("nosiop")):
        run = await served.client.start(making, "poison")
        blocked = await until_status(run, "blocked")
        assert "cannot be stored" in blocked.explanation and "23514" in blocked.explanation
        assert await served.client.execute(making, "other") == 5
    await served.worker(*MAKING)
    assert (await asyncio.wait_for(run.result(), 30), calls) == (6, ["poison", "other"])


@pytest.mark.parametrize("flow", [making, delegating], ids=lambda it: it.name)
async def test_a_result_that_cannot_be_stored_blocks_its_run_and_is_kept(
    served, database_url, flow
):
    calls.clear()
    await served.worker(*MAKING, cache_size=0)
    async with failing(database_url, "inbox", "22000", holding("nosiop")):
        run = await served.client.start(flow, "poison")
        assert "22000" in (await until_status(run, "blocked")).explanation
    assert await asyncio.wait_for(run.result(), 30) == 6
    assert calls == ["poison"] * (flow is making)


async def test_a_signal_that_cannot_be_stored_fails_no_other_of_its_run(served, database_url):
    run = await served.client.start("unserved")
    async with failing(database_url, "inbox", "22000", holding("poison")):
        sends = [run.signal("note", text) for text in ("one", "poison", "two")]
        results = await asyncio.gather(*sends, return_exceptions=True)
    assert [result is None for result in results] == [True, False, True]


def taking(kind):
    @workflow(name="taking", signals=[Signal("value", kind)])
    async def version() -> None: ...

    return version


async def accepts(client, value):
    try:
        await client.start("taking", signal=("value", value), delay=600)
    except InvalidPayload:
        return False
    return True


async def test_a_catalog_that_could_not_be_read_after_a_join_is_read_again(cluster, monkeypatch):
    here, there = await pair(cluster)
    read, failures = here.engine.store.members.definitions, [Unavailable("not now")]

    async def fail_once():
        if failures:
            raise failures.pop()
        return await read()

    monkeypatch.setattr(here.engine.store.members, "definitions", fail_once)
    await cluster.worker(taking(int), client=there.client)

    async def refuses():
        return not await accepts(here.client, "text")

    await until(refuses, timeout=10, pause=0.1)
    assert not failures


async def test_stopping_the_new_workers_brings_back_the_old_schemas(served):
    await served.worker(taking(int))
    new = await served.worker(taking(str))
    assert await accepts(served.client, "text")
    await served.stop(new)
    assert (await accepts(served.client, 1), await accepts(served.client, "text")) == (True, False)


async def test_a_long_lease_does_not_delay_a_timer(cluster):
    await cluster.start(engine=Config(lease=600))

    @workflow
    async def napping() -> None:
        await sleep(3.5)

    await cluster.worker(napping)
    # With a look for timers every sixth of a lease, this would take 100 s.
    await asyncio.wait_for(cluster.client.execute(napping), 30)


async def test_a_signal_that_its_sender_was_told_had_failed_is_never_delivered(
    cluster, database_url
):
    await cluster.start()

    @workflow
    async def sender() -> str:
        try:
            await other_run("later").signal(add, 1)
        except RunNotFound:
            return "refused"
        return "sent"

    worker = await cluster.worker(sender)
    async with connected(database_url) as connection:
        # As if the server died before it could delete the message.
        await connection.execute(
            "CREATE RULE keep AS ON DELETE TO retoma.outbox DO INSTEAD NOTHING"
        )
        assert await cluster.client.execute(sender) == "refused"
        later = await cluster.client.start(tally, 1, id="later")
        await cluster.stop(worker)
        await cluster.stop(cluster.main)
        await connection.execute("DROP RULE keep ON retoma.outbox")
        await cluster.start()
        await until(lambda: connection.fetchval("SELECT count(*) = 0 FROM retoma.outbox"))
    await cluster.worker(*TALLY)
    later = cluster.client.run(later.id)
    await later.signal(add, 5)
    assert await later.result() == [10]

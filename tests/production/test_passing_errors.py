"""An error of the database that may pass never loses work."""

import asyncio
from contextlib import asynccontextmanager
from urllib.parse import urlsplit

from retoma import workflow
from tests.production.common import Gate, connected
from tests.support.waiting import until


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

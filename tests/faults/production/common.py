"""What several of these tests run and ask."""

import asyncio
from contextlib import asynccontextmanager

import aiohttp
import asyncpg

from retoma import Query, Signal, activity, activity_info, sleep, workflow
from retoma_server.engine.config import Config
from tests.support.waiting import until

# Quick pulses. With it, a loaded machine may cost a worker its lease.
SHORT = Config(lease=1.5)

add = Signal("add", int)
seen = Query("seen", list[int])


@activity
async def double(number: int) -> int:
    return 2 * number


@workflow
async def doubling(number: int) -> int:
    return await double(number)


@workflow(signals=[add])
async def tally(count: int) -> list[int]:
    """Doubles so many signals, in children, and ends after a timer."""
    numbers = []
    seen.on(lambda: numbers)
    for _ in range(count):
        numbers.append(await doubling(await add.receive()))
    await sleep(0.01)
    return numbers


TALLY = (tally, doubling, double)


class Gate:
    """`gated` runs an activity that stays open until the test sets `.open`."""

    def __init__(self, **options):
        self.open, self.attempts, self.stopped = asyncio.Event(), [], asyncio.Event()

        @activity(**options)
        async def wait_at_gate() -> int:
            self.attempts.append(attempt := activity_info().attempt)
            try:
                await self.open.wait()
            except asyncio.CancelledError:
                self.stopped.set()
                raise
            return attempt

        @workflow
        async def gated() -> int:
            return await wait_at_gate()

        self.gated, self.code = gated, (gated, wait_at_gate)

    async def reached(self, times=1):
        await until(lambda: len(self.attempts) >= times)


async def pair(cluster, **settings):
    """Two servers that know of each other, each with a `.client` that calls only it."""
    servers = [await cluster.server(**settings) for _ in range(2)]
    for server in servers:
        await server.engine.heartbeat.refresh()
        server.client = await cluster.connect(server)
    return servers


async def http_get(server, path):
    async with aiohttp.ClientSession() as session, session.get(server.http_url + path) as response:
        return response.status, await response.text()


async def until_ready(server, ready=True):
    async def agrees():
        return (await http_get(server, "/readyz"))[0] == (200 if ready else 503)

    await until(agrees, pause=0.05)


@asynccontextmanager
async def connected(url):
    connection = await asyncpg.connect(url)
    try:
        yield connection
    finally:
        connection.terminate()


@asynccontextmanager
async def commits_held(url):
    """No run can be written until the block ends. Yields a wait for a commit that is held up."""
    async with connected(url) as connection, connection.transaction():
        await connection.execute("LOCK retoma.runs IN EXCLUSIVE MODE")
        waiting = "SELECT count(*) FROM pg_locks WHERE relation = $1::regclass AND NOT granted"
        yield lambda: until(lambda: connection.fetchval(waiting, "retoma.runs"))

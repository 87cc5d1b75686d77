"""What a run costs the servers and Postgres, when all the servers share the load."""

import asyncio
from contextlib import AsyncExitStack

import asyncpg

from .. import texts
from ..measuring import Stopwatch, repeat, verify, workload
from ..usage import postgres_cpu_seconds, servers_cpu_seconds

_SECONDS = 8
# Each of a server's connections to Postgres is slow the first time that it meets a statement.
_WARM_UP_PER_SERVER = 2
# Only a worker has a namespace.
_EACH_HAS_A_WORKER = "SELECT count(*) = 2 * count(namespace) FROM retoma.members"


@workload("servers", retoma=1_000_000, quick=8, timeout=300, long=True, alone=True)
async def servers(trial):
    """Workloads A and G, first divided evenly among the servers, and then whole for each."""
    from retoma import Client

    async with AsyncExitStack() as stack:
        clients = [
            await stack.enter_async_context(Client(address))
            for address in trial.target.address.split(",")
        ]
        database = await asyncpg.connect(trial.target.database_url)
        stack.push_async_callback(database.close)
        while not await database.fetchval(_EACH_HAS_A_WORKER):  # noqa: ASYNC110
            await asyncio.sleep(0.1)
        figures = {}
        for name, shape in {
            "A": ("three_steps", 0, 3, 200),
            "G": ("agent", texts.TURNS, texts.TURNS, 50),
        }.items():
            warm_up = _WARM_UP_PER_SERVER * len(clients) if name == "A" else 1
            await _load(trial, clients, *shape, seconds=warm_up)
            # Alone at an eighth of the load, a server has the small commits of one among eight.
            other = ("each", len(clients)) if len(clients) > 1 else ("an eighth", 1 / 8)
            for way, times in (("divided", 1), other):
                load = (*shape[:3], round(shape[3] * times))
                for label, figure in (await _measure(trial, clients, database, load)).items():
                    figures[f"servers: {name} {way}, {label}"] = figure
    return figures


async def _measure(trial, clients, database, shape):
    async def counters():
        wal = await database.fetchval("SELECT pg_current_wal_insert_lsn()")
        return servers_cpu_seconds(trial.target), await postgres_cpu_seconds(database), wal

    before, watch = await counters(), Stopwatch()
    runs = await _load(trial, clients, *shape, seconds=_SECONDS)
    took, after = watch.seconds, await counters()
    each = [late - early for early, late in zip(before[0], after[0], strict=True)]
    postgres = after[1] - before[1]
    return {
        "runs/s": runs / took,
        "servers' CPU ms a run": 1000 * sum(each) / runs,
        "Postgres's CPU ms a run": 1000 * postgres / runs,
        "all CPU ms a run": 1000 * (sum(each) + postgres) / runs,
        "WAL KB a run": (after[2] - before[2]) / 1000 / runs,
        "least / most busy": min(each) / max(*each, 1e-9),
    }


async def _load(trial, clients, workflow, argument, expected, in_flight, *, seconds):
    from ..adapters import retoma_app as app

    async def share(place, client):
        async def run(_):
            verify(await client.execute(getattr(app, workflow), argument), expected)

        lanes = len(range(place, in_flight, len(clients)))
        return len(await repeat(run, range(trial.count), in_flight=lanes, seconds=seconds))

    return sum(await asyncio.gather(*(share(*each) for each in enumerate(clients))))

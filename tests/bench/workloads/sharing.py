"""What one run's or one tenant's backlog costs the others."""

import asyncio
import time
from contextlib import aclosing

from ..measuring import Stopwatch, repeat, verify, workload
from ..storage import connect
from ..usage import all_cpu_seconds

_SETTLED_WAITS = """
    SELECT (SELECT count(*) FROM retoma.items WHERE lane LIKE 'e%') - count(*) FROM retoma.outbox
"""


def apps():
    from ..adapters import retoma_extra_app, retoma_sharing_app

    return retoma_sharing_app, lambda trial, *flags, **options: retoma_extra_app.fresh_worker(
        trial, *flags, app=retoma_sharing_app.__name__, **options
    )


async def first_chunk(run):
    async with aclosing(run.stream()) as chunks:
        await anext(chunks)


@workload("fairness", retoma=10_000, quick=600, alone=True)
async def fairness(trial):
    """How long others wait behind 10,000 one-second activities, on a worker with 500 slots."""
    app, worker = apps()
    client, figures = trial.adapter.client, {}
    async with worker(trial):
        for name, width, keys in (("run", 1, (None, None)), ("tenant of 10", 10, ("big", "small"))):
            wide = await client.start(app.crowd, trial.count, 1.0, fairness_key=keys[0])
            await asyncio.sleep(1 if trial.quick else 3.5)
            asked = time.time()
            began = await client.execute(app.crowd, width, 0.0, fairness_key=keys[1])
            figures[f"fairness: a {name} waits ms"] = (max(began) - asked) * 1000
            await wide.terminate()
    return figures


@workload("parked", retoma=5000, quick=50, alone=True)
async def parked(trial):
    """The CPU of the server and Postgres for a step that queues at a limit, beside parked keys."""
    app, worker = apps()
    client, steps = trial.adapter.client, 20 if trial.quick else 300

    async def cost(label):
        before = all_cpu_seconds(trial.target)
        verify(await client.execute(app.queue_up, steps), steps)
        during, watch = all_cpu_seconds(trial.target), Stopwatch()
        await asyncio.sleep(1 if trial.quick else 5)
        idle = (all_cpu_seconds(trial.target) - during) / watch.seconds
        return {
            f"parked: CPU ms/step {label}": (during - before) / steps * 1000,
            f"parked: idle % of a core {label}": idle * 100,
        }

    async with worker(trial):
        figures = await cost("alone")
        await first_chunk(await client.start(app.parked, trial.count))
        await asyncio.sleep(1)
        return figures | await cost("beside 5,000 keys")


@workload("publish", retoma=10_000, quick=100, alone=True, timeout=300)
async def publish(trial):
    """The CPU of the server and Postgres while one event wakes 10,000 runs, against 1,000."""
    app, worker = apps()
    client = trial.adapter.client

    async def cost(count):
        async with worker(trial), connect(trial.target) as database:
            await repeat(lambda _: client.start(app.subscriber), range(count), in_flight=100)
            while await database.fetchval(_SETTLED_WAITS) < count:  # noqa: ASYNC110
                await asyncio.sleep(0.2)
            before = all_cpu_seconds(trial.target)
            verify(await client.publish(app.news, 1), count)
            while await anext(client.runs(status="running"), None):  # noqa: ASYNC110
                await asyncio.sleep(0.1)
            return max(0.01, all_cpu_seconds(trial.target) - before)

    few, many = await cost(trial.count // 10), await cost(trial.count)
    return {
        "publish: CPU ms/run": many / trial.count * 1000,
        "publish: ten times / once": many / few,
    }

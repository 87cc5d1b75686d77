"""Bulk operations on 100,000 runs, and what they cost the runs beside them."""

import statistics

from ..measuring import Stopwatch, repeat, verify, workload

_SAMPLES = 200


@workload("bulk", retoma=100_000, quick=300, timeout=900, alone=True, long=True)
async def bulk(trial):
    client, labels = trial.adapter.client, {"batch": "one"}

    async def neighbour():
        async def timed(_):
            watch = Stopwatch()
            verify(await trial.adapter.execute("three_steps", 0), 3)
            return watch.ms

        return statistics.median(await repeat(timed, range(_SAMPLES), in_flight=1))

    await repeat(
        lambda _: client.start("unserved", labels=labels), range(trial.count), in_flight=200
    )
    figures = {"bulk: B p50 ms before": await neighbour()}
    watch = Stopwatch()
    paced = await client.bulk("terminate", labels=labels, draft=True)
    verify((await paced.describe()).total, trial.count)
    figures["bulk: counted in ms"] = watch.ms
    await paced.confirm()
    figures["bulk: B p50 ms beside it"] = await neighbour()
    await paced.stop()
    for action in ("terminate", "delete"):
        watch = Stopwatch()
        finished = await (await client.bulk(action, labels=labels, rate=10_000)).result()
        verify(finished.done + finished.skipped, trial.count)
        figures[f"bulk: {action} at most, runs/s"] = trial.count / watch.seconds
    verify([run async for run in client.runs(labels=labels)], [])
    return figures

"""Token streams, on Retoma alone."""

import asyncio
import time

from ..measuring import Stopwatch, repeat, verify, workload
from .compared import SETUP_IN_FLIGHT, spread

PER_SECOND = 50
CHUNKS = 250


@workload("streams", retoma=100, quick=3)
async def streams(trial):
    """100 runs emit 50 chunks a second each, for 5 s. Each has a reader, all in one client."""
    from ..adapters import retoma_app

    async def follow(_):
        run = await trial.adapter.client.start(retoma_app.streaming, PER_SECOND)
        stream = run.stream()
        verify((await anext(stream)).value, "ready")
        return run, stream

    async def delays(run, stream):
        await run.signal(retoma_app.approve, CHUNKS)
        heard = [(*chunk.value, time.time()) async for chunk in stream]
        verify([number for number, _, _ in heard], list(range(CHUNKS)))
        return [(read_at - emitted_at) * 1000 for _, emitted_at, read_at in heard]

    followed = await repeat(follow, range(trial.count), in_flight=SETUP_IN_FLIGHT)
    watch = Stopwatch()
    by_run = await asyncio.gather(*(delays(*each) for each in followed))
    samples = [delay for each in by_run for delay in each]
    return {"streams chunks/s": len(samples) / watch.seconds, **spread("streams", samples)}

"""What an idle system uses, and what a finished run leaves on disk."""

import asyncio
from functools import partial

from ..measuring import Stopwatch, repeat, workload
from ..storage import schema_bytes
from ..usage import cpu_seconds, resident_mb
from .compared import three_steps


@workload("idle", retoma=10, quick=1, alone=True)
async def idle(trial):
    """Ten quiet seconds, the period of the slowest sweep, of processes that have served one run."""
    await asyncio.sleep(1)
    before, watch = cpu_seconds(trial.target), Stopwatch()
    await asyncio.sleep(trial.count)
    after, seconds = cpu_seconds(trial.target), watch.seconds
    figures = {f"idle {name} MB": size for name, size in resident_mb(trial.target).items()}
    for name in after:
        figures[f"idle {name} % of a core"] = (after[name] - before[name]) / seconds * 100
    await three_steps(trial.adapter, 0)  # They were idle, not stuck.
    return figures


@workload("storage", retoma=1000, dbos=1000, quick=40, alone=True)
async def storage(trial):
    """Growth for each run of A, after VACUUM FULL. A itself gives the growth with dead rows."""
    before = await schema_bytes(trial.target, compacted=True)
    await repeat(partial(three_steps, trial.adapter), range(trial.count), in_flight=200)
    after = await schema_bytes(trial.target, compacted=True)
    return {"A bytes/run after VACUUM FULL": (after - before) / trial.count}

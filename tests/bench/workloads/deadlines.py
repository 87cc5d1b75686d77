"""How promptly Retoma keeps a time or stops work."""

import asyncio
import time
from collections import Counter

from .. import probe
from ..measuring import Stopwatch, WrongResult, percentile, repeat, verify, workload
from .compared import CLOCK_ROUNDING

DEADLINE = 1.5


def lateness(name, seconds):
    if min(seconds) < -CLOCK_ROUNDING:
        raise WrongResult(f"a {name} came {-min(seconds) * 1000:.1f} ms early")
    return {
        f"{name} late p50 ms": percentile(seconds, 50) * 1000,
        f"{name} late max ms": max(seconds) * 1000,
    }


@workload("timer", retoma=15, quick=3, timeout=60)
async def lone_timer(trial):
    """One timer at a time; the lateness that the next step sees, as in E."""

    async def sleep(_):
        for lead in (0.1, 0.5, 2):
            due = time.time() + lead
            slept, woke = await trial.adapter.execute("timer", due)
            if slept > lead / 2:
                return woke - due
        raise TimeoutError("a run took over a second to reach its timer")

    return lateness("lone timer", await repeat(sleep, range(trial.count)))


@workload("deadline", retoma=21, quick=3, timeout=60)
async def callers_error(trial):
    """From the deadline of `execute` on F's hanging chain to the caller's error."""
    from retoma import DeadlineExceeded

    from ..adapters import retoma_app

    async def call(number):
        await asyncio.sleep(number / trial.count)
        leaf, watch = leaves.leaf(number), Stopwatch()
        try:
            result = await trial.adapter.client.execute(retoma_app.parent, leaf, deadline=DEADLINE)
        except DeadlineExceeded:
            late = watch.seconds - DEADLINE
            await leaves.time_of(leaf, "cancelled")
            return late
        raise WrongResult(f"a hanging run returned {result!r}")

    async with probe.listen() as leaves:
        return lateness("deadline error", await asyncio.gather(*map(call, range(trial.count))))


@workload("tree", retoma=1000, quick=20)
async def tree(trial):
    """From `cancel()` on a parent of 1,000 children, each in an activity, until all have ended."""
    from ..adapters import retoma_extra_app as app

    client, width = trial.adapter.client, trial.count
    # By default a worker runs 500 activities at once, and the rest would only be queued.
    async with probe.listen() as leaves, app.fresh_worker(trial, f"--concurrency={width}"):
        leaf = leaves.leaf(0)
        run = await client.start(app.tree, leaf, width)
        await leaves.time_of(leaf, "started")
        await asyncio.sleep(0.2)
        sent = time.time()
        await run.cancel()
        interrupted = await leaves.time_of(leaf, "cancelled")
        while await anext(client.runs(parent=run.id, status="running"), None):  # noqa: ASYNC110
            await asyncio.sleep(0.02)
        ended = time.time()
        statuses = Counter([child.status async for child in client.runs(parent=run.id)])
        verify(statuses, {"cancelled": width})
        try:
            result = await run.result()
        except trial.adapter.cancelled_errors:
            return {
                "tree activities stopped ms": (interrupted - sent) * 1000,
                "tree children ended ms": (ended - sent) * 1000,
            }
    raise WrongResult(f"a cancelled run returned {result!r}")

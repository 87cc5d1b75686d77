"""Workloads A to F, which every system runs. A step returns its input plus one.

Counts differ by system only where they set the number of samples, never the shape of the work.
"""

import asyncio
import statistics
import time
from functools import partial

from .. import probe
from ..measuring import Stopwatch, WrongResult, percentile, repeat, verify, workload
from ..storage import schema_bytes

SETUP_IN_FLIGHT = 20
CLOCK_ROUNDING = 0.005  # Several systems keep timers in whole milliseconds.


async def three_steps(adapter, number):
    watch = Stopwatch()
    verify(await adapter.execute("three_steps", number), number + 3)
    return watch.ms


def spread(name, samples):
    return {
        f"{name} p50 ms": percentile(samples, 50),
        f"{name} p99 ms": percentile(samples, 99),
    }


@workload("A", retoma=100_000, restate=100_000, dbos=100_000, temporal=300, quick=40)
async def throughput(trial):
    """Three sequential steps, 200 runs in flight from one client, begun for five seconds."""
    run = partial(three_steps, trial.adapter)
    await repeat(run, range(trial.warm_up), in_flight=200, seconds=2)
    size_before = await schema_bytes(trial.target) if trial.target.database_url else None
    watch = Stopwatch()
    runs = len(await repeat(run, range(trial.count), in_flight=200, seconds=5))
    figures = {"A runs/s": runs / watch.seconds}
    if size_before is not None:
        figures["A bytes/run"] = (await schema_bytes(trial.target) - size_before) / runs
    return figures


@workload("B", retoma=300, restate=300, dbos=300, temporal=50, quick=5)
async def latency(trial):
    """Three sequential steps, one run at a time."""
    run = partial(three_steps, trial.adapter)
    await repeat(run, range(trial.warm_up), seconds=0.5)
    return spread("B", await repeat(run, range(trial.count), seconds=3))


@workload("C", retoma=1000, restate=1000, dbos=1000, temporal=1000, quick=20)
async def long_run(trial):
    """One run of 1,000 sequential steps."""
    verify(await trial.adapter.execute("many_steps", 20), 20)
    watch = Stopwatch()
    verify(await trial.adapter.execute("many_steps", trial.count), trial.count)
    return {"C ms/step": watch.ms / trial.count}


@workload("D", retoma=200, restate=200, dbos=150, temporal=40, quick=5)
async def approval(trial):
    """Signal sent to result, for runs that wait with a two-day timeout and then take a step."""

    async def park(number):
        handle = await trial.adapter.start("approval", number)
        return number, handle, asyncio.create_task(handle.result())

    async def approve(parked):
        number, handle, result = parked
        verify(result.done() and result.result(), False)
        watch = Stopwatch()
        await handle.signal(7)
        verify(await result, number + 7 + 1)
        return watch.ms

    parked = await repeat(park, range(trial.warm_up + trial.count), in_flight=4)
    await asyncio.sleep(0.5)  # No system says when a run has reached its wait.
    samples = await repeat(approve, parked)
    return spread("D", samples[trial.warm_up :])


@workload("E", retoma=1000, restate=1000, dbos=1000, temporal=1000, quick=20, timeout=300)
async def timers(trial):
    """1,000 runs sleep until the same instant; the lateness that their next step sees."""
    # Putting a run to sleep costs less than all of it, so the warm-up tells how far ahead to aim.
    watch = Stopwatch()
    overdue = [time.time()] * trial.warm_up
    await repeat(partial(trial.adapter.execute, "timer"), overdue, in_flight=SETUP_IN_FLIGHT)
    lead = 1 + watch.seconds * trial.count / trial.warm_up * 0.8

    for seconds in (lead, lead * 2):
        due = time.time() + seconds
        results = await sleep_together(trial, due)
        if min(slept for slept, _ in results) > 0.25:
            break
    else:
        raise TimeoutError(f"{trial.count} runs were not all asleep after {seconds:.1f} s")

    lateness = [woke - due for _, woke in results]
    if min(lateness) < -CLOCK_ROUNDING:
        raise WrongResult(f"a timer fired {-min(lateness) * 1000:.1f} ms early")
    return {"E p99 ms": percentile(lateness, 99) * 1000}


async def sleep_together(trial, due):
    start = partial(trial.adapter.start, "timer")
    handles = await repeat(start, [due] * trial.count, in_flight=SETUP_IN_FLIGHT)
    # Reading results would compete with the timers for the processor, so wait for one first.
    last = await handles.pop().result()
    return [last, *await repeat(lambda handle: handle.result(), handles, in_flight=4)]


@workload("F", retoma=21, restate=21, dbos=21, temporal=7, quick=3, timeout=60)
async def cancellation(trial):
    """From `cancel()` on a parent to its grandchild's hanging activity seeing it."""
    async with probe.listen() as leaves:

        async def grow(number):
            leaf = leaves.leaf(number)
            handle = await trial.adapter.start("parent", leaf)
            await leaves.time_of(leaf, "started")
            return leaf, handle

        async def cancel(leaf, handle, delay=0):
            await asyncio.sleep(delay)
            sent = time.time()
            await handle.cancel()
            seen = await leaves.time_of(leaf, "cancelled")
            if seen < sent:
                raise WrongResult("an activity was cancelled before its run was")
            try:
                result = await handle.result()
            except trial.adapter.cancelled_errors:
                return (seen - sent) * 1000
            raise WrongResult(f"a cancelled run returned {result!r}")

        await cancel(*await grow(trial.count))
        trees = await repeat(grow, range(trial.count), in_flight=4)
        await asyncio.sleep(0.2)
        # Spread over a second, so that a system that polls is met at every phase of its cycle.
        samples = await asyncio.gather(
            *(cancel(*tree, delay=index / trial.count) for index, tree in enumerate(trees))
        )
    return {"F p50 ms": statistics.median(samples)}

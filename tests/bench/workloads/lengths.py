"""Runs that are very long or very wide, on Retoma alone."""

import statistics

from ..measuring import Stopwatch, verify, workload


@workload("replay", retoma=10_000, quick=300, timeout=180)
async def long_history(trial):
    """Step 10,000 against step 100 of one run, which a fresh worker process then takes over.

    A step's time is the median of the 200 steps around it. Replay is timed from the signal that
    wakes the run to its result, so it includes fetching the history.
    """
    from ..adapters import retoma_extra_app as app

    client, window = trial.adapter.client, 200
    steps = trial.count + window // 2

    async def waiting_run(length):
        run = await client.start(app.long_history, length, window)
        verify((await anext(run.stream())).value, "waiting")
        return run

    async with app.fresh_worker(trial):
        warm_up = await waiting_run(window)  # A cold start would flatter the ratio.
        await warm_up.signal(app.resume, 0)
        await warm_up.result()
        run = await waiting_run(steps)
    async with app.fresh_worker(trial):
        watch = Stopwatch()
        await run.signal(app.resume, 7)
        number, first, last = await run.result()
        replay_seconds = watch.seconds
    verify((number, len(first), len(last)), (steps + 7, window, window))
    early, late = statistics.median(first) * 1000, statistics.median(last) * 1000
    return {
        "step 100 ms": early,
        f"step {trial.count:,} ms": late,
        f"step {trial.count:,} / step 100": late / early,
        "replay steps/s": steps / replay_seconds,
    }


@workload("fan-out", retoma=10_000, quick=100)
async def fan_out(trial):
    """One run gathers 10,000 activities, against the median of three that gather 1,000."""

    async def gather(width):
        watch = Stopwatch()
        results = await trial.adapter.execute("spread", width)
        took = watch.ms
        verify(results, list(range(1, width + 1)))
        return took

    few, many = trial.count // 10, trial.count
    await gather(few)
    narrow = statistics.median([await gather(few) for _ in range(3)])
    wide = await gather(many)
    return {
        f"fan-out {few:,} ms": narrow,
        f"fan-out {many:,} ms": wide,
        f"fan-out {many:,} / {few:,}": wide / narrow,
    }

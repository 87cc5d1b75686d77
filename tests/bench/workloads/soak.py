"""Minutes of full load with retention on: nothing may grow or slow down."""

import itertools
from functools import partial

from ..measuring import Stopwatch, WrongResult, repeat, workload
from ..storage import connect, schema_bytes
from ..usage import resident_mb
from .compared import three_steps

RETENTION = ("--retention", "15s")


@workload("soak", retoma=600, quick=4, alone=True, long=True, server_flags=RETENTION)
async def soak(trial):
    """A for `count` seconds. The ratios leave out the first minute, in which the tables fill."""
    period = 60 if trial.count >= 60 else trial.count / 2
    run, numbers = partial(three_steps, trial.adapter), itertools.count()
    minutes, figures, total = [], {}, 0
    for minute in range(1, round(trial.count / period) + 1):
        watch = Stopwatch()
        runs = len(await repeat(run, numbers, in_flight=200, seconds=period))
        sample = {"runs/s": runs / watch.seconds}
        sample |= {f"{name} MB": size for name, size in resident_mb(trial.target).items()}
        sample["tables MB"] = await schema_bytes(trial.target) / 1e6
        async with connect(trial.target) as connection:
            sample["runs kept"] = await connection.fetchval("SELECT count(*) FROM retoma.runs")
        print(f"minute {minute}: {sample}", flush=True)
        figures |= {f"soak {what}, minute {minute:02}": value for what, value in sample.items()}
        minutes.append(sample)
        total += runs
    if period == 60 and minutes[-1]["runs kept"] >= total:
        raise WrongResult(f"retention deleted none of {total} runs")
    if len(minutes) > 1:
        for what, value in minutes[-1].items():
            figures[f"soak {what}, last / minute 02"] = value / minutes[1][what]
    return figures

"""The client process: runs workloads on one system and saves the figures after each."""

import asyncio
import importlib
import json
import sys
from pathlib import Path

import uvloop

from .adapters import Target
from .measuring import Stopwatch, Trial
from .workloads import WORKLOADS


async def drive(job):
    target = Target(**job["target"])
    client = importlib.import_module(f"{__package__}.adapters.{target.engine}_client")
    outcome = {"figures": {}, "seconds": {}}
    async with client.connect(target) as adapter:
        async with asyncio.timeout(60):  # Also waits for the worker to come up.
            await adapter.execute("three_steps", 0)
        for name, count, timeout in job["workloads"]:
            print(f"workload {name}, count {count}", flush=True)
            trial, watch = Trial(adapter, target, count, job["quick"]), Stopwatch()
            async with asyncio.timeout(timeout):
                outcome["figures"] |= await WORKLOADS[name].run(trial)
            outcome["seconds"][name] = round(watch.seconds, 2)
            await asyncio.to_thread(Path(job["output"]).write_text, json.dumps(outcome))


if __name__ == "__main__":
    uvloop.run(drive(json.loads(sys.argv[1])))

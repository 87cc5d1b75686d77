"""Workloads G to I: an agent's real work, with long conversations, large results and limits."""

from .. import texts
from ..measuring import Stopwatch, repeat, verify, workload


async def per_second(trial, workflow, argument, expected, in_flight):
    async def run(_):
        verify(await trial.adapter.execute(workflow, argument), expected)

    await repeat(run, range(min(trial.warm_up, in_flight)), in_flight=in_flight)
    watch = Stopwatch()
    runs = len(await repeat(run, range(trial.count), in_flight=in_flight, seconds=3))
    return runs / watch.seconds


@workload("G", retoma=10_000, restate=10_000, dbos=10_000, quick=2)
async def agents(trial):
    """50 agents of 40 turns, each of which is given the whole conversation and adds 4 KB."""
    kinds = {"G turns/s": "agent"}
    if trial.target.engine == "retoma":  # the others' steps are inline already
        kinds["G inline turns/s"] = "inline_agent"
    return {
        label: texts.TURNS * await per_second(trial, name, texts.TURNS, texts.TURNS, 50)
        for label, name in kinds.items()
    }


@workload("H", retoma=10_000, restate=10_000, dbos=10_000, quick=2)
async def documents(trial):
    """Ten runs in flight, in which one step returns 1 MB and the next is given it."""
    return {"H runs/s": await per_second(trial, "document", texts.DOCUMENT, texts.DOCUMENT, 10)}


@workload("I", retoma=100_000, quick=10, beside="A")
async def limited(trial):
    """Workload A, with every step under a `Concurrency` that is never reached."""
    return {"I runs/s": await per_second(trial, "three_limited_steps", 0, 3, 200)}

"""A and D beside a million runs that wait for approval, against an empty database."""

import random
from dataclasses import replace

from .. import copies
from ..measuring import WORKLOADS, Stopwatch, repeat, verify, workload
from ..storage import connect, schema_bytes
from ..usage import resident_mb
from .compared import SETUP_IN_FLIGHT

ORIGINALS = 250
PROOFS = 20
COMPARED = {"A": "A runs/s", "D": "D p50 ms"}


@workload("million", retoma=1_000_000, quick=2000, timeout=900, alone=True, long=True)
async def million(trial):
    empty = await compared(trial)
    watch = Stopwatch()
    await fill(trial)
    figures = {"million filled in s": watch.seconds}
    full = await compared(trial)
    for label in COMPARED.values():
        figures[f"million {label}, empty"] = empty[label]
        figures[f"million {label}, full"] = full[label]
        figures[f"million {label}, full / empty"] = full[label] / empty[label]
    figures["million server MB"] = resident_mb(trial.target)["server"]
    figures["million tables MB"] = await schema_bytes(trial.target) / 1e6
    return figures


async def compared(trial):
    async with connect(trial.target) as connection:
        await connection.execute("VACUUM ANALYZE")
        await connection.execute("CHECKPOINT")
    figures = {}
    for each in map(WORKLOADS.get, COMPARED):
        figures |= await each.run(replace(trial, count=each.count("retoma", trial.quick)))
    return figures


async def fill(trial):
    """Start a few runs, copy their rows, and prove some copies real by approving them."""
    from ..adapters.retoma_app import approval, approve

    client, chance = trial.adapter.client, random.Random(0)
    ids = [copies.id_of(f"approval-{chance.randbytes(10).hex()}", 0) for _ in range(ORIGINALS)]
    each = trial.count // ORIGINALS
    await repeat(
        lambda number: client.start(approval, number, id=ids[number]),
        range(ORIGINALS),
        in_flight=SETUP_IN_FLIGHT,
    )
    await copies.multiply(trial.target, ids, each)

    for number in chance.sample(range(ORIGINALS), PROOFS):
        run = client.run(copies.id_of(ids[number], chance.randint(1, each)), approval)
        await run.signal(approve, 7)
        verify(await run.result(), number + 7 + 1)
        verify((await run.describe()).id, run.id)
    async with connect(trial.target) as connection:
        waiting = await connection.fetchval("SELECT count(*) FROM retoma.runs WHERE NOT settled")
    verify(waiting, trial.count + ORIGINALS - PROOFS)

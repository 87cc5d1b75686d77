"""What an agent's turn costs as its conversation grows, and what a framework adds."""

import asyncio

from .. import texts
from ..measuring import Stopwatch, repeat, verify, workload
from ..storage import connect

_SPAN = 10


@workload("growth", retoma=200, quick=30, alone=True)
async def growth(trial):
    """Bytes of WAL, and between worker and server, for turns 196 to 205 against turns 6 to 15."""
    from ..adapters import retoma_agent_app as app
    from ..adapters.retoma_extra_app import fresh_worker

    moved = 0

    async def copy(reader, writer):
        nonlocal moved
        while data := await reader.read(1 << 20):
            moved += len(data)
            writer.write(data)
        writer.close()

    async def relay(reader, writer):
        inward, outward = await asyncio.open_connection(*trial.target.address.split(":"))
        await asyncio.gather(copy(reader, outward), copy(inward, writer), return_exceptions=True)

    async def take(turns):
        wal = "SELECT (pg_current_wal_insert_lsn() - '0/0')::float8"
        before = await database.fetchval(wal), moved
        await run.signal(app.go_on, turns)
        await anext(chunks)
        return (await database.fetchval(wal) - before[0]) / turns, (moved - before[1]) / turns

    async with await asyncio.start_server(relay, "127.0.0.1") as counter:
        address = f"127.0.0.1:{counter.sockets[0].getsockname()[1]}"
        async with (
            fresh_worker(trial, app=app.__name__, address=address),
            connect(trial.target) as database,
        ):
            run = await trial.adapter.client.start(app.paced_agent)
            chunks = run.stream()
            spans = [await take(n) for n in (5, _SPAN, trial.count - 2 * _SPAN, _SPAN)]
            await run.signal(app.go_on, 0)
            verify(await run.result(), trial.count + 5)
            await chunks.aclose()
    early, late = spans[1], spans[3]
    return {
        "growth: WAL bytes/turn": late[0],
        "growth: WAL late / early": late[0] / early[0],
        "growth: traffic bytes/turn": late[1],
        "growth: traffic late / early": late[1] / early[1],
    }


@workload("framework", retoma=20, quick=1, alone=True)
async def framework(trial):
    """G as a Pydantic AI agent, whose turn is a model call and a tool call; and without Retoma."""
    from ..adapters import retoma_agent_app as app
    from ..adapters.retoma_extra_app import fresh_worker

    async def turns_per_second(run):
        async def checked(_):
            verify(await run(), texts.TURNS)

        await checked(0)
        watch = Stopwatch()
        await repeat(checked, range(trial.count), in_flight=50)
        return texts.TURNS * trial.count / watch.seconds

    figures = {"framework: turns/s without Retoma": await turns_per_second(app.talk)}
    async with fresh_worker(trial, app=app.__name__):
        durable = await turns_per_second(lambda: trial.adapter.client.execute(app.framework_agent))
    return figures | {"framework: turns/s": durable}

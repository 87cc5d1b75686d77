"""Peak memory, and others' latency, beside large payloads."""

import asyncio
import io
from secrets import token_hex

from ..measuring import Stopwatch, repeat, verify, workload
from ..usage import peak_mb
from .sharing import apps, first_chunk

SIZE = 5_000_000


@workload("bulky", retoma=200, quick=4, alone=True, timeout=300)
async def bulky(trial):
    """200 runs at once with 5 MB in and out, half with a deadline and so by a unary call."""
    app, worker = apps()
    text, client = token_hex(SIZE // 2), trial.adapter.client

    async def run(number):
        result = await client.execute(app.bulky, text, deadline=280 if number % 2 else None)
        verify(result == text[::-1], True)

    async with worker(trial) as process:
        watch = Stopwatch()
        await repeat(run, range(trial.count), in_flight=trial.count)
        return {
            "bulky: runs/s": trial.count / watch.seconds,
            "bulky: server peak MB": peak_mb(trial.target.pids["server1"]),
            "bulky: worker peak MB": peak_mb(process.pid),
        }


@workload("hoard", retoma=120, quick=4, alone=True)
async def hoard(trial):
    """A worker's memory with 120 sleeping runs that hold 5 MB each."""
    app, worker = apps()
    text = token_hex(SIZE // 2)

    async def run(_):
        await first_chunk(await trial.adapter.client.start(app.hoarder, text))

    async with worker(trial) as process:
        await repeat(run, range(trial.count), in_flight=4)
        return {"hoard: worker peak MB": peak_mb(process.pid)}


@workload("neighbour", retoma=10, quick=2, alone=True)
async def neighbour(trial):
    """The slowest small run while another namespace sends ten 5 MB runs, then 16 MB of `[],`."""
    import aiohttp

    from retoma import Client

    app, worker = apps()
    text, figures = token_hex(SIZE // 2), {}

    async def slowest_during(work):
        task, slowest = asyncio.ensure_future(work), 0.0
        while not task.done():
            watch = Stopwatch()
            verify(await trial.adapter.execute("three_steps", 0), 3)
            slowest = max(slowest, watch.ms)
            await asyncio.sleep(0.02)
        await task
        return slowest

    async def post():
        body = b'{"workflow":"unknown","args":[[' + b"[]," * trial.count * 533_000 + b"[]]]}"
        url = f"http://{trial.target.admin_address}/api/v1/runs?namespace=other"
        async with (
            aiohttp.ClientSession() as session,
            session.post(url, data=io.BytesIO(body)) as reply,
        ):
            verify(reply.status, 201)

    figures["neighbour: run beside a dense body ms"] = await slowest_during(post())
    figures["neighbour: server peak MB"] = peak_mb(trial.target.pids["server1"])
    async with (
        Client(trial.target.address, namespace="other") as other,
        worker(trial, "--namespace=other", client=other),
    ):
        runs = asyncio.gather(*(other.execute(app.bulky, text) for _ in range(trial.count)))
        figures["neighbour: run beside 5 MB runs ms"] = await slowest_during(runs)
    return figures

"""How soon a worker and a client find a server that comes back at another address."""

import asyncio
import sys
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

import asyncpg

from tests.support.names import NAME, name_server

from ..measuring import Stopwatch, percentile, verify, workload
from ..processes import Processes, free_ports

# Each move keeps the server away this much longer than the last, to meet every phase of a backoff.
_LONGER = 0.3
# That of the worker which joined last. The trial's own server ends it if it runs out.
_LEASE_END = (
    "SELECT expires_at FROM retoma.members WHERE namespace IS NOT NULL "
    "ORDER BY joined_at DESC LIMIT 1"
)


@workload("moved", retoma=10, quick=1, alone=True)
async def moved(trial):
    """From the new server's open port to the result of an activity that ended while it was away."""
    from retoma import Client, Worker
    from tests.faults.proxies import app
    from tests.support.waiting import until

    port, http_port = free_ports(2)
    command = [Path(sys.executable).with_name("retoma"), "server", "--port", port]
    command += ["--http-port", http_port, "--database-url", trial.target.database_url]

    async def serve(number):
        names.host = f"127.0.0.{2 + number}"
        processes = running.enter_context(Processes(Path(directory)))
        processes.start("server", *command, "--host", names.host)
        await _opened(names.host, port)

    async def lease_end():
        connection = await asyncpg.connect(trial.target.database_url)
        try:
            return await connection.fetchval(_LEASE_END)
        finally:
            await connection.close()

    async def is_renewed():
        return await lease_end() > old_end

    seconds, renewals = [], []
    with TemporaryDirectory() as directory, ExitStack() as running:
        async with name_server() as names, Client(f"{NAME}:{port}", patience=60) as client:
            await serve(0)
            async with Worker(client, app.gated, app.wait_at_gate):
                for number in range(1, trial.count + 1):
                    run = await client.start(app.gated, name := f"move {number}")
                    await until(lambda name=name: app.attempts[name])
                    await asyncio.to_thread(running.close)
                    app.gates[name].set()
                    result = asyncio.create_task(run.result())
                    old_end = await lease_end()
                    await asyncio.sleep(_LONGER * number)
                    await serve(number)
                    watch = Stopwatch()
                    verify((await result, app.attempts[name]), (name, 1))
                    seconds.append(watch.seconds)
                    # Or the next absence would add to this one, and the two outlast the lease.
                    await until(is_renewed)
                    renewals.append(watch.seconds)
    return {
        "moved: s, p50": percentile(seconds, 50),
        "moved: s, the slowest": max(seconds),
        "moved: s until the lease is renewed too, the slowest": max(renewals),
    }


async def _opened(host, port):
    while True:
        try:
            _, writer = await asyncio.open_connection(host, port)
        except ConnectionRefusedError:
            await asyncio.sleep(0.01)
        else:
            return writer.close()

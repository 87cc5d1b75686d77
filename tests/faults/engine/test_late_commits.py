"""A commit that the server took for failed may land afterwards."""

import asyncio

from retoma import Signal, Unavailable, workflow
from retoma_server.engine.config import Config
from tests.support.waiting import until, until_status

go = Signal("go")


@workflow
async def waits() -> None:
    await go.receive()


async def test_a_run_that_is_stored_after_its_caller_left_is_cancelled(cluster):
    await cluster.start(engine=Config(lease=1.2, lost_server_grace=0.1))
    engine, late = cluster.main.engine, []
    commit = engine.store.runs.commit

    async def fail(runs, version):
        late.append((runs, version))
        raise Unavailable("the connection was lost")

    engine.store.runs.commit = fail
    caller = asyncio.create_task(cluster.client.execute(waits, id="left"))
    await until(lambda: late)
    caller.cancel()
    await cluster.client.close()
    await until(lambda: not engine.callers.attached and engine.idle)
    engine.store.runs.commit = commit
    await commit(*late[0])

    client = await cluster.connect(cluster.main)
    await until_status(client.run("left"), "cancelled")

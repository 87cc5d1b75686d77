"""A caller is at one server, and the only worker at another."""

import asyncio

import asyncpg
import pytest

import retoma
from retoma import DeadlineExceeded, RetomaError, RunFailed, activity, workflow
from retoma_server.engine.config import Config
from retoma_server.store.base import SHORT_RECORD
from tests.support.proxy import LossyTransport
from tests.support.waiting import until


class Unprompted(Config):
    """No heartbeat comes in time to find what a hint has left out."""

    heartbeat = 300


@activity
async def measure(text: str) -> int:
    return len(text)


@workflow
async def repeats(text: str, times: int) -> str:
    if times < 0:
        await retoma.sleep(3600)
    if not await measure(text):
        raise ValueError("there is nothing to repeat")
    return text * times


@pytest.fixture
async def apart(cluster):
    await cluster.start(engine=Unprompted(lease=1800))
    other = await cluster.server(engine=Unprompted(lease=1800))
    client = await cluster.connect(other)
    cluster.sent = LossyTransport.around(client).sent
    await cluster.worker(repeats, measure, client=client)
    await until(lambda: any(it.usable for it in other.engine.dispatcher.sessions.values()))
    await until(lambda: cluster.main.engine.membership.workers)
    return cluster


async def test_the_worker_is_sent_the_start_and_small_outcomes_are_read_together(apart):
    store, read_alone = apart.main.engine.store.runs, []
    get = store.get
    store.get = lambda key: read_alone.append(key) or get(key)

    calls = [apart.client.execute(repeats, str(number), 2) for number in range(300)]

    assert await asyncio.gather(*calls) == [str(number) * 2 for number in range(300)]
    assert (apart.sent["Replay"], read_alone) == (0, [])


@pytest.mark.parametrize(("length", "times"), [(SHORT_RECORD, 1), (1, SHORT_RECORD)])
async def test_a_large_input_or_result_arrives_whole(apart, length, times):
    assert await apart.client.execute(repeats, "x" * length, times) == "x" * SHORT_RECORD


async def test_a_failure_and_a_deadline_reach_the_caller(apart):
    with pytest.raises(RunFailed, match="nothing to repeat"):
        await apart.client.execute(repeats, "", 1)
    with pytest.raises(DeadlineExceeded):
        await apart.client.execute(repeats, "x", -1, deadline=0.2)


@pytest.mark.parametrize("standing", [{"priority": 1}, {"fairness_key": "acme"}])
async def test_a_hint_leads_to_work_in_a_named_flow(apart, standing):
    assert await apart.client.execute(repeats, "a", 1) == "a"
    async with asyncio.timeout(15):
        assert await apart.client.execute(repeats, "b", 1, **standing) == "b"


async def spoil_history(cluster, run_id):
    key = (await cluster.main.engine.find("default", run_id)).key
    database = await asyncpg.connect(cluster.database_url)
    await database.execute("UPDATE retoma.history SET body = '\\xffffff' WHERE run = $1", key)
    await database.close()


async def test_an_outcome_that_cannot_be_read_fails_only_its_own_callers(apart):
    client = apart.client
    for name in "ab":
        await client.execute(repeats, name, 1, id=name)
    await spoil_history(apart, "a")

    async with asyncio.timeout(15):
        spoilt, whole = await asyncio.gather(
            client.run("a").result(), client.run("b").result(), return_exceptions=True
        )

    assert isinstance(spoilt, RetomaError) and "could not read" in str(spoilt)
    assert whole == "b"


async def test_a_run_whose_start_cannot_be_read_can_be_terminated(apart):
    run = await apart.client.start("served_by_nobody", id="a")
    await spoil_history(apart, "a")
    other = await apart.connect(await apart.server())

    await other.run("a").terminate()

    with pytest.raises(RetomaError, match="terminated"):
        await run.result()

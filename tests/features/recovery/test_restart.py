"""An id can be started afresh once its run has ended, and is never open twice."""

import asyncio

import pytest

from retoma import InvalidArgument, RunExists, RunNotFound, Signal, workflow
from tests.features.recovery.app import approve, chain, failed, waiter, world
from tests.support.dumps import traces
from tests.support.waiting import until_status


@workflow
async def collector() -> list[str]:
    heard = [await approve.receive()]
    while heard[-1] != "end":
        heard.append(await approve.receive())
    return heard


async def test_a_restart_takes_the_id_with_new_keys_and_keeps_the_old_history(client):
    first = await client.start(chain, ["a"], id="nightly", if_ended="restart")
    await first.result()
    assert not (await client.start(chain, ["a"], id="nightly")).created
    with pytest.raises(RunExists):
        await client.start(chain, ["b"], id="nightly")
    second = await client.start(chain, ["a", "b"], id="nightly", if_ended="restart")
    assert (first.created, second.created, await second.result()) == (True, True, ["A", "B"])
    assert await client.execute(chain, ["c"], id="nightly", if_ended="restart") == ["C"]
    assert len(world.keys_of("a")) == 2
    assert (await first.describe()).executions == 3
    steps = [
        sum(it.kind == "activity" for it in await first.history(execution=n)) for n in (1, 2, 3)
    ]
    assert steps == [1, 2, 1]
    assert [it.id async for it in client.runs()] == ["nightly"]


async def test_many_restarts_at_once_through_two_servers_make_one_run(served):
    await served.worker(waiter)
    clients = [served.client, await served.connect(await served.server())] * 5
    for number in range(1, 4):
        runs = await asyncio.gather(
            *(it.start(waiter, id="one", if_ended="restart") for it in clients)
        )
        assert sum(run.created for run in runs) == 1
        await runs[number].signal(approve, str(number))
        assert {await run.result() for run in runs} == {str(number)}
    assert (await runs[0].describe()).executions == 3


async def test_a_restart_and_a_retry_never_leave_two_open(client):
    for number in range(5):
        run = await failed(client, chain, ["a"], at="a", id=f"r{number}")
        world.hanging.add("a")
        calls = run.retry(), client.start(chain, ["a"], id=run.id, if_ended="restart")
        retried, started = await asyncio.gather(*calls, return_exceptions=True)
        assert (retried is True) != started.created
        await run.terminate()
        world.hanging.clear()


async def test_a_keyed_signal_with_start_is_delivered_once_also_across_restarts(client):
    async def send(text, key):
        return await client.start(
            collector, id="chat", signal=(approve, text), key=key, if_ended="restart"
        )

    created = [(await send(text, text)).created for text in ("a", "a", "b", "end")]
    assert created == [True, False, False, False]
    assert await client.run("chat").result() == ["a", "b", "end"]
    assert not (await send("b", "b")).created
    assert (await send("c", "c")).created
    await send("a", "a")
    assert await (await send("end", "another end")).result() == ["c", "end"]


async def test_a_key_needs_a_signal_and_an_id(env):
    with pytest.raises(InvalidArgument, match="give both"):
        await env.client.start(collector, id="chat", key="k")
    with pytest.raises(InvalidArgument, match="give both"):
        await env.client.execute(collector, if_ended="restart", key="k", deadline=5)
    with pytest.raises(InvalidArgument, match="choose 'reuse' or 'restart'"):
        await env.client.start(collector, if_ended="replace")


# A decision would outlast its run.
aside = Signal("aside", str, inbox=False)


@workflow
async def unlisted() -> str:
    return await aside.receive()


async def test_deleting_a_run_deletes_its_earlier_executions(served):
    await served.worker(unlisted)
    for _ in range(3):
        run = await served.client.start(
            unlisted, id="needle", if_ended="restart", signal=(aside, "x")
        )
        await until_status(run, "completed")
    await run.delete()
    with pytest.raises(RunNotFound):
        await run.describe()
    assert not await traces(served.database_url, "needle")

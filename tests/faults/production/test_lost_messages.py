"""Whichever message of a mutation is lost, it has one effect."""

import asyncio
import itertools
from collections import Counter
from contextlib import asynccontextmanager

import pytest

import retoma
from retoma import Unavailable, activity, workflow
from retoma_server.engine import dispatch
from retoma_server.engine.config import Config
from tests.faults.production.common import TALLY, add, double, doubling, pair, seen, tally
from tests.support.proxy import LossyTransport
from tests.support.waiting import until, until_explained, until_status


def lose_acknowledgements(server, which):
    """The commits that `which` picks go through, and the server never hears so."""
    runs, lost = server.engine.store.runs, []
    commit = runs.commit

    async def lossy(batch, version):
        committed = await commit(batch, version)
        if any(run.changes and run.key not in committed.lost for run in batch) and which(len(lost)):
            lost.append(version)
            raise Unavailable("the connection broke after the commit")
        return committed

    runs.commit = lossy
    return lost


@workflow
async def question() -> int:
    return await add.hook("the-question").receive()


@pytest.mark.parametrize("loss", ["request", "reply", "acknowledgement"])
async def test_each_call_of_a_client_has_one_effect(served, loss):
    await served.worker(*TALLY, question)
    client = await served.connect(served.main)
    lossy = LossyTransport.around(client)
    armed = []
    lose_acknowledgements(served.main, lambda _: armed and armed.pop())

    @asynccontextmanager
    async def losing(method):
        if loss == "acknowledgement":
            armed.append(True)
        else:
            getattr(lossy, f"drop_{loss}")(method)
        sent = lossy.sent[method]
        yield
        assert lossy.sent[method] - sent + (loss == "request") >= 2, f"{method} was not repeated"

    async def waiting(code, *args, text="signal 'add'"):
        run = await client.start(code, *args)
        await until_explained(run, text)
        return run

    async def kinds(run):
        return Counter(event.kind for event in await run.history())

    async with losing("Start"):
        run = await client.start(tally, 2, signal=(add, 1))
    await until(lambda: _first_is_doubled(run))
    await until_explained(run, "signal 'add'")
    async with losing("Signal"):
        await run.signal(add, 2)
    assert await run.result() == [2, 4]
    assert ((await kinds(run))["signal"], (await kinds(run))["unread"]) == (2, 0)
    await _quiet(served)

    async with losing("Execute"):
        assert await client.execute(doubling, 5, abandon_after=30) == 10
    source = await client.start(doubling, 6)
    await source.result()
    async with losing("Fork"):
        assert await (await source.fork(step=1)).result() == 12

    run = await waiting(question, text="the-question")
    async with losing("Resume"):
        await client.resume("the-question", 7)
    assert await run.result() == 7

    for method in ("Cancel", "Terminate"):
        run = await waiting(tally, 1)
        async with losing(method):
            await getattr(run, method.lower())()
        with pytest.raises(retoma.RunCancelled):
            await run.result()
        assert (await kinds(run))["closed"] == 1
    started = Counter([run.workflow async for run in client.runs()])
    assert started == {"tally": 3, "doubling": 5, "question": 1}


@pytest.mark.parametrize("loss", ["request", "reply"])
async def test_publishing_scheduling_and_deleting_have_one_effect(served, loss):
    @workflow
    async def listening() -> list[int | None]:
        return [await retoma.wait_for_event(add), await retoma.wait_for_event(add)]

    await served.worker(doubling, double, listening)
    client = await served.connect(served.main)
    lossy = LossyTransport.around(client)
    methods = ("Publish", "Schedule", "TriggerSchedule", "DeleteSchedule", "Delete")
    for method in methods:
        getattr(lossy, f"drop_{loss}")(method)

    run = await client.start(listening)
    await client.publish(add, 1)
    await client.publish(add, 2)
    assert await run.result() == [1, 2]
    await run.delete()
    schedule = await client.schedule("yearly", doubling, 4, cron="0 0 1 1 *", overlap="allow")
    assert await (await schedule.trigger()).result() == 8
    await schedule.delete()
    assert [run.workflow async for run in client.runs()] == ["doubling"]
    assert [each async for each in client.schedules()] == []
    assert lossy.dropped == dict.fromkeys(methods, 1)


async def _quiet(served):
    await until(lambda: not served.main.engine.outbox.busy)


async def _first_is_doubled(run):
    return await run.query(seen) == [2]


@pytest.mark.parametrize("loss", ["request", "reply", "acknowledgement"])
async def test_each_message_of_a_worker_has_one_effect(cluster, loss):
    await cluster.start(engine=Config(lease=3))
    executions = Counter()

    @activity(retry=retoma.Retry(attempts=1))
    async def once(name: str) -> str:
        executions[name] += 1
        return name

    @workflow
    async def child(name: str) -> str:
        return await once(name)

    @workflow
    async def parent(name: str, again: bool) -> list[str]:
        if again:
            retoma.continue_as_new(name, False)
        return [await once(f"{name}-own"), await child(f"{name}-child")]

    client = await cluster.connect(cluster.main)
    lossy = LossyTransport.around(client)
    ticks = itertools.count()
    if loss == "acknowledgement":
        lost = lose_acknowledgements(cluster.main, lambda lost: lost < 6 and next(ticks) % 2)
    else:
        lost, drop = lossy.dropped, getattr(lossy, f"drop_{loss}")
        drop("Report", when=lambda _: next(ticks) % 2 == 0, times=6)
        for method in ("Join", "Poll", "Renew", "Replay"):
            drop(method)
    await cluster.worker(parent, child, once, client=client, cache_size=0)
    runs = [await cluster.client.start(parent, name, True) for name in "abc"]
    results = await asyncio.gather(*(run.result() for run in runs))
    assert results == [[f"{name}-own", f"{name}-child"] for name in "abc"]
    assert list(executions.values()) == [1] * 6
    assert len([run async for run in cluster.client.runs()]) == 6
    assert len(lost) >= 5


async def test_a_lost_large_input_is_sent_again_though_renewals_go_to_another_server(cluster):
    has_asked = []

    @activity(retry=retoma.Retry(attempts=1))
    async def length(text: str) -> int:
        return len(text)

    @workflow
    async def measure() -> int:
        has_asked.append(await add.receive())
        return await length("x" * 20_000)

    polled, other = await pair(cluster, listen=False, engine=Config(lease=3))
    client = await cluster.connect(polled)
    # A balancer may divide a worker's calls so, and behind a pooler no server hears a hint.
    LossyTransport.around(client).call_blocking = other.client._connection.transport.call_blocking
    await cluster.worker(measure, length, client=client)
    run = await polled.client.start(measure)
    await until_explained(run, "signal 'add'")
    lost = lose_acknowledgements(polled, lambda lost: has_asked and not lost)
    await run.signal(add, 1)
    assert await asyncio.wait_for(run.result(), 20) == 20_000
    assert len(lost) == 1


async def test_a_report_that_overtakes_a_first_poll_frees_its_room(cluster, monkeypatch):
    monkeypatch.setattr(dispatch, "_AUDIT_AFTER", 1000)
    begun, may_end = asyncio.Event(), asyncio.Event()

    @activity
    async def work() -> str:
        begun.set()
        await may_end.wait()
        return "done"

    @workflow
    async def working() -> str:
        return await work()

    first, second = await pair(cluster)
    await cluster.worker(working, work, client=await cluster.connect(first, second), concurrency=1)
    run = await second.client.start(working)
    await begun.wait()

    async def overtaken(*_):
        """A first poll reads this after it has read what the worker holds."""
        may_end.set()
        await until_status(run, "completed")
        return []

    monkeypatch.setattr(second.engine.store.runs, "blocked", overtaken)
    await cluster.stop(first)
    assert await run.result() == "done"

    assert await asyncio.wait_for(second.client.execute(working), 10) == "done"

"""Concurrency and Rate, across workers and servers."""

import asyncio
import time
from collections import Counter

import pytest

from retoma import (
    Concurrency,
    DeadlineExceeded,
    InvalidArgument,
    Rate,
    Retry,
    RunFailed,
    activity,
    activity_info,
    deadline,
    step,
    workflow,
)
from retoma.v1.history_pb2 import Limit, Options
from retoma.v1.storage_pb2 import Item
from retoma_server.core import permits
from retoma_server.core.lanes import Lane, LaneKind
from retoma_server.engine.config import Config
from tests.support.proxy import Proxy
from tests.support.waiting import until, until_explained


class Tenants:
    """An activity that runs until it is let go, at most `limit` at once for each tenant."""

    def __init__(self, limit):
        self.running, self.most, self.attempts = Counter(), Counter(), []
        self.let_go = asyncio.Event()

        @activity(limits=[Concurrency("tenant", limit, key=lambda name, _: name)])
        async def work(tenant: str, hold: bool = True) -> str:
            self.attempts.append(activity_info().attempt)
            self.running[tenant] += 1
            self.most[tenant] = max(self.most[tenant], self.running[tenant])
            try:
                await (self.let_go.wait() if hold else asyncio.sleep(0))
            finally:
                self.running[tenant] -= 1
            return tenant

        @workflow
        async def job(tenant: str, count: int = 1, hold: bool = True) -> int:
            return len(
                await asyncio.gather(*(work(hold=hold, tenant=tenant) for _ in range(count)))
            )

        self.work, self.job = work, job


async def test_a_limit_holds_across_workers_and_servers(served):
    tenants = Tenants(3)
    second = await served.connect(await served.server())
    await served.worker(tenants.job, tenants.work)
    await served.worker(tenants.job, tenants.work, client=second)
    runs = [await c.start(tenants.job, t, 15) for t in "ab" for c in (served.client, second)]
    await until(lambda: tenants.running == {"a": 3, "b": 3})
    tenants.let_go.set()
    assert [await run.result() for run in runs] == [15] * 4
    assert tenants.most == {"a": 3, "b": 3}
    assert tenants.attempts == [1] * 60


async def test_a_busy_key_takes_no_worker_slot_and_starves_no_other(app):
    tenants = Tenants(1)
    await app.worker(tenants.job, tenants.work, concurrency=2)
    busy = await app.client.start(tenants.job, "busy", 300)
    await until_explained(busy, "room for work under the limit 'tenant'")
    assert await app.client.execute(tenants.job, "quiet", 3, False) == 3
    assert tenants.most == {"busy": 1, "quiet": 1}


async def test_waiting_obeys_the_deadline_and_a_cancel_frees_the_slot(app):
    tenants = Tenants(1)

    @workflow
    async def hurried() -> str:
        try:
            async with deadline(0.1):
                return await tenants.work("a")
        except DeadlineExceeded:
            return "gave up"

    await app.worker(tenants.job, tenants.work, hurried)
    holder = await app.client.start(tenants.job, "a")
    await until(lambda: tenants.running["a"])
    assert await app.client.execute(hurried) == "gave up"
    assert tenants.attempts == [1]
    await holder.cancel()
    assert await app.client.execute(tenants.job, "a", 1, False) == 1


async def test_a_dead_workers_slots_come_back(cluster):
    await cluster.start(engine=Config(lease=1.5))
    doomed, heir = Tenants(1), Tenants(1)
    heir.let_go.set()
    with Proxy(cluster.main.address) as proxy:
        await cluster.worker(doomed.job, doomed.work, client=await cluster.connect(proxy))
        run = await cluster.client.start(doomed.job, "a", 2)
        await until(lambda: doomed.running["a"])
        proxy.cut(refuse=True)
        await cluster.worker(heir.job, heir.work)
        assert await run.result() == 2
        proxy.heal()
    assert sorted(heir.attempts) == [1, 2]


async def test_a_pause_before_a_retry_holds_no_slot(app):
    one = Concurrency("one", 1)

    async def flaky() -> None:
        raise OSError

    @workflow
    async def both() -> int:
        retrying = asyncio.create_task(step("a", flaky, limits=[one], retry=Retry(first_delay=50)))
        await asyncio.sleep(0)
        try:
            return await step("b", lambda: 7, limits=[one])
        finally:
            retrying.cancel()

    await app.worker(both)
    run = await app.client.start(both)
    assert await run.result() == 7
    assert [e.kind for e in await run.history()].count("attempt_failed") == 1


async def test_a_rate_spends_no_more_than_its_limit_in_a_window(served):
    starts = []

    @activity(limits=[Rate("tokens", 100, per=0.2, cost=lambda tokens: tokens)])
    async def call(tokens: int) -> None:
        starts.append(time.monotonic())

    @workflow
    async def burst(costs: list[int]) -> None:
        await asyncio.gather(*map(call, costs))

    await served.worker(burst, call)
    began = time.monotonic()
    await served.client.execute(burst, [50] * 8)
    assert len(starts) == 8
    assert all(start - began >= 0.2 * (n // 2) for n, start in enumerate(starts))
    with pytest.raises(RunFailed, match="costs 101 under limit 'tokens'"):
        await served.client.execute(burst, [101])


def test_cheap_calls_do_not_pass_a_dear_one():
    home = Lane(LaneKind.ACTIVITY, "default", "default", "call").text

    def waiter(number, cost):
        options = Options(limits=[Limit(name="tokens", limit=100, per=60, cost=cost)])
        item = Item(step=number, claim=number, since=number, home=home, options=options)
        return permits.Waiter(b"run", item)

    waiters = [waiter(1, 10), waiter(2, 90), waiter(3, 1)]
    [key] = permits.keys_of(waiters[0].item)
    grants = permits.choose(waiters, {home: 9}, {key: permits.Usage(50, 30.0)}, set(), 0.0)
    assert grants.admitted == waiters[:1]
    assert grants.next_due == 30.0


@pytest.mark.parametrize(
    "make",
    [
        lambda: Concurrency("c", 0),
        lambda: Concurrency("c", 1.5),
        lambda: Concurrency("c", 1, key="tenant"),
        lambda: Rate("r", float("nan")),
        lambda: Rate("r", 1, per=0),
        lambda: activity(limits=[3]),
        lambda: activity(limits=[Rate("r", 1), Rate("r", 2, per=60)]),
    ],
)
def test_a_limit_that_makes_no_sense_is_refused(make):
    with pytest.raises(InvalidArgument):
        make()

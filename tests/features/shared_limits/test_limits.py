"""Concurrency and Rate, across workers and servers."""

import asyncio
import time
from collections import Counter
from functools import partial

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
from retoma._worker import calls
from retoma.v1.history_pb2 import Limit, Options
from retoma.v1.storage_pb2 import Item
from retoma_server.core import granting, permits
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


@pytest.mark.slow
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
    def waiter(cost):
        limit = Limit(name="tokens", limit=100, per=60, cost=cost)
        return granting.Waiter(b"run", Item(options=Options(limits=[limit])))

    waiters = [waiter(10), waiter(90), waiter(1)]
    key = permits.key_of("default", waiters[0].item.options.limits[0])
    choice = granting.choose("default", key, waiters, {key: granting.Usage(50, 30.0)})
    assert choice == granting.Choice([granting.Move(waiters[0])], full=True)


async def test_a_limit_that_is_not_reached_costs_no_commit(served):
    @activity
    async def free() -> None: ...

    @activity(limits=[Concurrency("one", 1), Rate("many", 100, per=3600)])
    async def limited() -> None: ...

    @workflow
    async def steps(with_limits: bool) -> None:
        for _ in range(20):
            await (limited if with_limits else free)()

    async def decisions(with_limits):
        count = partial(
            served.main.engine.metrics.registry.get_sample_value, "retoma_decisions_total"
        )
        before = count()
        await served.client.execute(steps, with_limits)
        return count() - before

    await served.worker(steps, free, limited)
    assert await decisions(True) <= await decisions(False) + 2


async def test_keys_that_wait_for_a_rate_are_not_read_until_it_has_room(served, monkeypatch):
    started = []

    @activity(limits=[Rate("hourly", 1, per=3600, key=str)])
    async def mail(user: int) -> None:
        started.append(user)

    @workflow
    async def twice() -> None:
        await asyncio.gather(*map(mail, [*range(150), *range(150)]))

    tenants = Tenants(1)
    await served.worker(twice, mail, tenants.job, tenants.work)
    await served.client.start(twice)
    engine = served.main.engine

    async def parked():
        return (
            len(started) == 150
            and 3000 < await engine.permits.next_due() - engine.clock.now() < 4000
        )

    await until(parked)
    read, waiting = [], engine.store.permits.waiting
    monkeypatch.setattr(engine.store.permits, "waiting", lambda it: read.extend(it) or waiting(it))
    assert await served.client.execute(tenants.job, "a", 5, False) == 5
    assert read
    assert not [lane for lane in read if "mail" in lane]
    assert sorted(started) == list(range(150))


async def test_an_activity_that_nobody_serves_holds_no_permit_for_long(cluster):
    await cluster.start(engine=Config(lease=0.6))
    one, let_go = Concurrency("one", 1), asyncio.Event()

    @activity(limits=[one])
    async def here() -> None:
        await let_go.wait()

    @activity(limits=[one])
    async def elsewhere() -> str:
        return "served"

    @activity
    async def occupy() -> None:
        await asyncio.Event().wait()

    @workflow
    async def call(name: str) -> str | None:
        return await {"here": here, "elsewhere": elsewhere, "occupy": occupy}[name]()

    await cluster.worker(call, here)
    busy = await cluster.worker(elsewhere, occupy, concurrency=1)
    await until_explained(await cluster.client.start(call, "occupy"), "to finish")
    first = await cluster.client.start(call, "here")
    await until_explained(first, "to finish")
    await until_explained(await cluster.client.start(call, "here"), "under the limit")
    stranded = await cluster.client.start(call, "elsewhere")
    await until_explained(stranded, "under the limit")
    let_go.set()
    await until_explained(stranded, "a free worker")
    await cluster.stop(busy)
    await cluster.client.execute(call, "here")
    await cluster.worker(elsewhere)
    assert await stranded.result() == "served"


@pytest.mark.slow
async def test_a_rate_holds_when_its_tasks_are_held_up_on_their_way(served):
    starts = []

    @activity(limits=[Rate("few", 3, per=0.4)])
    async def call() -> int:
        starts.append(time.monotonic())
        return activity_info().attempt

    @workflow
    async def burst() -> list[int]:
        return await asyncio.gather(*(call() for _ in range(15)))

    await served.worker(burst)
    attempts = (await served.worker(call))._session.attempts
    held, accept = [], attempts.accept
    attempts.accept = held.append
    run = await served.client.start(burst)
    await until(lambda: len({task.claim for task in held}) >= 9)
    attempts.accept = accept
    for task in held:
        accept(task)
    assert await run.result() == [1] * 15
    assert min(later - start for start, later in zip(starts, starts[3:], strict=False)) > 0.39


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


@pytest.mark.parametrize("kind", ["concurrency", "rate"])
async def test_a_call_with_two_busy_limits_has_its_turn(served, kind):
    limits = [Rate(it, 1, per=0.2) if kind == "rate" else Concurrency(it, 1) for it in "ab"]
    order = []

    async def serve(name: str) -> None:
        order.append(name)
        # Each call ends in the middle of one under the other limit, so the two are never free.
        await asyncio.sleep(0.1 if order == ["a", "b"] else 0.2)

    first, second = (activity(name=it.name, limits=[it])(serve) for it in limits)
    both = activity(name="both", limits=limits)(serve)

    @workflow
    async def many(name: str) -> None:
        await asyncio.gather(*((first if name == "a" else second)(name) for _ in range(40)))

    @workflow
    async def one() -> None:
        await both("both")

    await served.worker(first, second, both, many, one)
    for name in "ab":
        await served.client.start(many, name)
        await until(partial(order.__contains__, name))
    await served.client.execute(one)
    assert order.index("both") < 20


def test_a_key_is_reserved_by_one_call_and_only_while_a_later_key_is_awaited():
    slow, quick = Limit(name="a", limit=5, cost=1, per=60), Limit(name="b", limit=1, cost=1)
    keys = [permits.key_of("default", it) for it in (slow, quick)]
    item = Item(options=Options(limits=[quick, slow]), cleared=keys)
    waiters = [granting.Waiter(bytes([number]), item) for number in range(3)]

    usage = {keys[1]: granting.Usage(1)}
    moves = granting.choose("default", keys[0], waiters, usage).leaving
    assert [move.reserved_keys for move in moves] == [(keys[0],), (), ()]
    assert {move.next_key for move in moves} == {keys[1]}

    moves = granting.choose("default", keys[1], waiters, {keys[0]: granting.Usage(5)}).leaving
    assert {move[1:] for move in moves} == {(keys[0], ())}


@pytest.mark.parametrize("names", ["xy", "yx"])
@pytest.mark.slow
async def test_a_rate_that_another_keys_waiter_fills_is_looked_at_again(served, monkeypatch, names):
    slow, quick = Rate(names[0], 1, per=2.4), Rate(names[1], 1, per=0.9)
    starts = []

    async def serve(name: str) -> None:
        starts.append(name)

    both = activity(name="both", limits=[quick, slow])(serve)
    often = activity(name="often", limits=[quick])(serve)
    seldom = activity(name="seldom", limits=[slow])(serve)

    @workflow
    async def job() -> None:
        await asyncio.gather(seldom("x"), often("y"), both("xy"), *(often("y") for _ in range(3)))

    await served.worker(both, often, seldom, job)
    run = await served.client.start(job)
    await until(lambda: starts.count("y") == 3)
    # The look is held up, as by a restart, until both keys are due.
    store, resume = served.main.engine.store.permits, time.monotonic() + 1.3
    take_due = store.take_due

    async def late(*args):
        await asyncio.sleep(max(0, resume - time.monotonic()))
        return await take_due(*args)

    monkeypatch.setattr(store, "take_due", late)
    await until(lambda: len(starts) == 6)
    await run.result()


@pytest.mark.slow
async def test_a_call_that_waits_for_a_busy_worker_gives_up_its_slot(cluster):
    await cluster.start(engine=Config(lease=1))
    slot, gates = Concurrency("one", 1), {"first": asyncio.Event(), "long": asyncio.Event()}

    async def serve(name: str) -> None:
        if name in gates:
            await gates[name].wait()

    here, there = (activity(name=name, limits=[slot])(serve) for name in ("here", "there"))
    long = activity(name="long")(serve)

    @workflow
    async def job(name: str) -> None:
        await {"long": long, "there": there}.get(name, here)(name)

    await cluster.worker(job, here)
    await cluster.worker(there, long, concurrency=1)
    for name in gates:
        await until_explained(await cluster.client.start(job, name), "to finish")
    await until_explained(await cluster.client.start(job, "ahead"), "limit")
    waiting = await cluster.client.start(job, "there")
    await until_explained(waiting, "limit")
    gates["first"].set()
    await until_explained(waiting, "a free worker")
    await cluster.client.execute(job, "second", deadline=20)
    gates["long"].set()
    await waiting.result()


@pytest.mark.parametrize("keys", [1, 60])
async def test_a_call_that_is_handed_back_late_keeps_its_place(served, monkeypatch, keys):
    started, missed = [], set()

    def miss_the_first_start(_, task):
        if task.step not in missed:
            missed.add(task.step)
            raise calls.Late

    monkeypatch.setattr(calls.Calls, "_require_in_time", miss_the_first_start)

    @activity(limits=[Rate("hourly", 1, per="1h", key=lambda key, _: str(key))])
    async def hourly(key: int, place: int) -> None:
        started.append(place)

    @workflow
    async def twice() -> None:
        await asyncio.gather(*(hourly(key, place) for place in (1, 2) for key in range(keys)))

    await served.worker(hourly, twice)
    await served.client.start(twice)

    await until(lambda: len(started) == keys)
    assert started == [1] * keys

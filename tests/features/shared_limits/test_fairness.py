"""Who goes next when work waits, for a worker or at a limit."""

import asyncio
from collections import Counter

import pytest

from retoma import Concurrency, InvalidArgument, activity, workflow
from retoma.testing import Environment
from retoma.v1.history_pb2 import Empty
from retoma.v1.run_service_pb2 import StartRequest
from retoma_server.engine import flows
from retoma_server.engine.services import permits
from tests.support.waiting import until, until_described, until_explained

pytestmark = pytest.mark.slow


class Desk:
    """Serves one call at a time. The first, `hold`, keeps the others waiting until `open`."""

    def __init__(self, client, limits):
        self.client, self.served, self._open = client, [], asyncio.Event()

        async def serve(name: str) -> None:
            if name == "hold":
                await self._open.wait()
            else:
                self.served.append(name)

        work = activity(name="work", limits=limits)(serve)
        other = activity(name="other", limits=limits)(serve)

        @workflow
        async def job(name: str, count: int = 1, elsewhere: bool = False) -> None:
            await asyncio.gather(*((other if elsewhere else work)(name) for _ in range(count)))

        @workflow
        async def tree(name: str, depth: int) -> None:
            await (asyncio.gather(*(tree(name, depth - 1) for _ in "abc")) if depth else work(name))

        @workflow
        async def urgent_step(name: str) -> None:
            await work.options(priority=1)(name)

        @workflow
        async def urgent_child(name: str) -> None:
            await job.options(priority=1)(name)

        @workflow
        async def undoing() -> None:
            try:
                await asyncio.sleep(3600)
            finally:
                await work("undo")

        @workflow
        async def chain(name: str) -> None:
            await work("hold")
            for _ in range(30):
                await work(name)

        self.code = work, other, job, tree, urgent_step, urgent_child, undoing, chain
        self.job, self.runs = job, []

    async def hold(self):
        await until_explained(await self.client.start(self.job, "hold"), "to finish")

    async def queue(self, workflow, *args, **options):
        self.runs.append(await self.client.start(workflow, *args, **options))

    async def waiting(self, count):
        async def all_wait():
            report = await self.client._connection.call("Queues", Empty())
            return sum(lane.backlog for lane in report.lanes if lane.kind == "activity") == count

        await until(all_wait)

    async def open(self, count):
        """Let all go once `count` calls wait, and return the order in which they were served."""
        await self.waiting(count)
        self._open.set()
        await until(lambda: len(self.served) >= count)
        return self.served


@pytest.fixture(params=["a worker", "a limit", "a limit and two servers"])
async def desk(request, served):
    limited = "limit" in request.param
    desk = Desk(served.client, [Concurrency("one", 1)] if limited else [])
    await served.worker(*desk.code, concurrency=50 if limited else 1)
    if "two" in request.param:
        await served.worker(*desk.code, client=await served.connect(await served.server()))
    return desk


@pytest.mark.parametrize("elsewhere", [False, True], ids=["same activity", "another"])
async def test_a_fan_out_holds_up_no_other_run(desk, elsewhere):
    await desk.hold()
    await desk.queue("job", "wide", 60)
    await desk.waiting(60)
    await desk.queue("job", "small", 1, elsewhere)
    await desk.queue("job", "also wide", 20, elsewhere)
    served = await desk.open(81)
    assert served.index("small") < 6
    assert served.index("also wide") < 6


async def test_a_tree_of_children_holds_up_no_other_run(desk):
    await desk.hold()
    await desk.queue("tree", "leaf", 4)
    await desk.waiting(81)
    await desk.queue("job", "small")
    assert (await desk.open(82)).index("small") < 6


async def test_runs_that_are_alike_go_oldest_first(desk):
    await desk.hold()
    for number in range(12):
        await desk.queue("job", str(number))
        await desk.waiting(number + 1)
    assert await desk.open(12) == list(map(str, range(12)))


async def test_fairness_keys_take_turns_and_children_inherit_them(desk):
    await desk.hold()
    for _ in range(40):
        await desk.queue("job", "big", fairness_key="big")
    await desk.waiting(40)
    for _ in range(2):
        await desk.queue("tree", "small", 1, fairness_key="small")
    assert Counter((await desk.open(46))[:16])["small"] == 6


async def test_more_keys_than_one_read_lists_all_have_their_turn(desk, monkeypatch):
    monkeypatch.setattr(flows, "_FEW_FLOWS", 3)
    await desk.hold()
    for key in range(10):
        await desk.queue("job", str(key), 4, fairness_key=str(key))
    await desk.queue("job", "plain")
    await desk.queue("job", "urgent", priority=1)
    served = await desk.open(42)
    assert served[0] == "urgent"
    assert len(set(served[:24])) == 12


async def test_priorities_go_in_order_and_are_inherited_or_set_on_a_call(desk):
    await desk.hold()
    for priority in (5, 4, None, 2):
        await desk.queue("tree", str(priority), 0, priority=priority)
    await desk.queue("urgent_step", "1", priority=5)
    await desk.queue("urgent_child", "1", priority=5)
    assert await desk.open(6) == ["1", "1", "2", "None", "4", "5"]


async def test_a_low_priority_is_not_starved(desk):
    await desk.hold()
    await desk.queue("job", "low", priority=5)
    await desk.queue("job", "usual", 60)
    assert 8 < (await desk.open(61)).index("low") < 40


async def test_cleanup_goes_first(desk):
    await desk.hold()
    await desk.queue("job", "urgent", 30, priority=1)
    run = await desk.client.start("undoing", priority=5)
    await until_explained(run, "a timer")
    await run.cancel()
    assert (await desk.open(31))[0] == "undo"


async def test_a_run_does_not_keep_its_slot_from_step_to_step(desk):
    await until_explained(await desk.client.start("chain", "chain"), "to finish")
    await desk.queue("job", "small", 1, True)
    await desk.open(1)
    await desk.runs[0].result()
    assert desk.served.index("small") < 3


async def test_keys_that_share_a_limit_are_served_oldest_first_however_many(monkeypatch):
    monkeypatch.setattr(permits, "_KEYS", 2)
    served = []

    @activity(limits=[Concurrency("all", 1), Concurrency("each", 1, key=str)])
    async def call(user: int) -> None:
        served.append(user)

    @workflow
    async def crowd() -> None:
        await asyncio.gather(*map(call, range(12)))

    async with Environment(crowd, call) as env:
        await env.client.execute(crowd)
    assert served == list(range(12))


@workflow
async def idle() -> None:
    await asyncio.sleep(3600)


async def test_a_fork_and_a_schedule_keep_the_priority_and_the_key(served):
    await served.worker(idle)
    run = await served.client.start(idle.options(priority=2), fairness_key="acme")
    await until_described(run, lambda it: it.pending)
    schedule = await served.client.schedule(
        "s", idle, cron="@yearly", priority=2, fairness_key="acme"
    )
    for each in (run, await run.fork(), await schedule.trigger()):
        described = await each.describe()
        assert (described.priority, described.fairness_key) == (2, "acme")


@pytest.mark.parametrize("priority", [0, 6, -1, "1", 1.0, True])
async def test_a_priority_out_of_range_is_refused(priority):
    async with Environment(idle) as env:
        with pytest.raises(InvalidArgument, match="from 1, which goes first, to 5"):
            await env.client.start(idle, priority=priority)
        with pytest.raises(InvalidArgument, match="to 5"):
            await env.client._connection.call("Start", StartRequest(workflow="idle", priority=9))
    for make in (idle.options, activity):
        with pytest.raises(InvalidArgument, match="to 5"):
            make(priority=priority)


async def test_work_queued_through_another_server_gets_a_busy_workers_next_slot(served):
    order = []

    @activity
    async def work(name: str) -> None:
        order.append(name)
        await asyncio.sleep(0.05)

    @workflow
    async def chain() -> None:
        for _ in range(100):
            await work("chain")

    @workflow
    async def urgent() -> None:
        await work("urgent")

    second = await served.connect(await served.server())
    await served.worker(urgent)
    await served.worker(chain, work, client=second, concurrency=1)
    await second.start(chain)
    await until(lambda: len(order) >= 2)
    await served.client.execute(urgent)
    assert order.index("urgent") < 50

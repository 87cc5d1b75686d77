"""Attached callers: their deadlines, their leaving, and their coming back."""

import asyncio
import signal
import sys
import time

import grpc
import pytest

from retoma import DeadlineExceeded
from retoma.v1.history_pb2 import REASON_DEADLINE, STATUS_TIMED_OUT, Payload
from retoma.v1.run_service_pb2 import RunRequest, StartRequest
from retoma.v1.run_service_pb2_grpc import RunServiceStub
from retoma_server.engine.config import Config
from tests.features.deadlines import stage
from tests.features.deadlines.stage import (
    budgets,
    ended,
    hanging,
    journal,
    opened,
    outcome,
    seen,
    tidy,
    with_enough_time,
)
from tests.support.processes import Processes
from tests.support.waiting import until

pytestmark = pytest.mark.slow


@pytest.fixture
async def processes(database_url, tmp_path):
    async with Processes(database_url, tmp_path) as processes:
        yield processes


@pytest.fixture
async def plain(once):
    async with grpc.aio.insecure_channel(once.main.address) as channel:
        yield RunServiceStub(channel)


def request(id):
    return StartRequest(workflow="hanging", id=id, args=[Payload(json='"work"')])


async def until_attached(server, count):
    await until(lambda: len(server.engine.callers.attached) == count)


async def test_the_deadline_of_a_plain_execute_call_is_the_runs(once, plain):
    async def attempt(budget):
        try:
            answer = await plain.Execute(request(str(budget)), timeout=budget)
            assert answer.status == STATUS_TIMED_OUT
        except grpc.RpcError as error:
            assert error.code() == grpc.StatusCode.DEADLINE_EXCEEDED
        return budget

    budget = await with_enough_time(attempt, "work started")
    await seen("work stopped")
    assert budgets["work"] < budget * 1.04
    answer = await plain.Result(RunRequest(id=str(budget)))
    assert answer.status == STATUS_TIMED_OUT
    assert (answer.failure.reason, answer.failure.origin) == (REASON_DEADLINE, str(budget))


async def test_a_plain_caller_who_hangs_up_cancels_and_start_gives_no_deadline(once, plain):
    call = plain.Execute(request("attached"), timeout=100)
    await seen("work started")
    call.cancel()
    assert (await ended(once.client.run("attached"))).status == "cancelled"
    await plain.Start(request("free"), timeout=100)
    assert (await once.client.run("free").describe()).deadline is None


async def test_an_execute_that_times_out_names_its_run(once):
    error = await with_enough_time(
        lambda budget: outcome(once.client.execute(hanging, "work", deadline=budget)),
        "work started",
    )
    assert isinstance(error, DeadlineExceeded)
    run = once.client.run(str(error).split("'")[1])
    assert (await ended(run)).status == "timed_out"


@pytest.mark.parametrize("deadline", [None, 100])
async def test_hanging_up_cancels_the_run_which_cleans_up(once, deadline):
    call = asyncio.create_task(once.client.execute(tidy, "work", id="r", deadline=deadline))
    await seen("work started")
    call.cancel()
    run = await ended(once.client.run("r"))
    assert (run.status, run.reason) == ("cancelled", "the caller of run 'r' hung up")
    assert journal == ["work started", "work stopped", "work tidied"]


async def test_hanging_up_at_any_moment_leaves_nothing_running(once):
    for number in range(40):
        deadline = 100 if number % 2 else None
        call = asyncio.create_task(once.client.execute(hanging, "work", deadline=deadline))
        await asyncio.sleep(number * 0.0003)
        call.cancel()

    async def all_cancelled():
        return {run.status async for run in once.client.runs()} == {"cancelled"}

    await until(all_cancelled)


async def test_the_run_is_kept_until_its_last_caller_leaves(once):
    first, second = (
        asyncio.create_task(once.client.execute(hanging, "work", id="r")) for _ in range(2)
    )
    await seen("work started")
    await until(lambda: once.main.engine.cache.get(key_of(once)).state.attachments == 2)
    first.cancel()
    await until(lambda: once.main.engine.cache.get(key_of(once)).state.attachments == 1)
    assert (await once.client.run("r").describe()).reason is None
    second.cancel()
    await seen("work stopped")


def key_of(cluster):
    return cluster.main.engine.cache.find("default", "r").key


async def test_a_caller_who_comes_back_in_time_keeps_the_run_and_its_deadline(once):
    def call(deadline):
        return once.client.execute(hanging, "work", id="r", deadline=deadline, abandon_after="1h")

    first = asyncio.create_task(call(100))
    await seen("work started")
    before = await once.client.run("r").describe()
    first.cancel()
    await until_attached(once.main, 0)
    again = asyncio.create_task(call(9000))
    await until_attached(once.main, 1)
    opened.add("work")
    assert await again == "work"
    assert journal == ["work started", "work finished"]
    assert (await once.client.run("r").describe()).deadline == before.deadline


async def test_abandon_after_cancels_when_nobody_comes_and_none_never_does(once):
    client = once.client
    await client.start(hanging, "unread", id="unread", abandon_after=0.1)
    calls = [
        asyncio.create_task(client.execute(hanging, id, id=id, abandon_after=after))
        for id, after in (("left", 0.2), ("kept", None))
    ]
    await seen("left started", "kept started")
    for call in calls:
        call.cancel()
    left = await ended(client.run("left"))
    assert left.reason == "the caller of run 'left' hung up and was not back within 200ms"
    assert (await ended(client.run("unread"))).reason == "nobody waited for the run for 1s"
    opened.add("kept")
    assert await client.run("kept").result() == "kept"


@pytest.mark.parametrize(
    "how", [signal.SIGKILL, signal.SIGSTOP, signal.SIGINT], ids=["killed", "silent", "ctrl-c"]
)
async def test_a_caller_process_that_goes_takes_its_run_along(cluster, processes, how):
    await cluster.start(engine=Config(caller_silence=2) if how == signal.SIGSTOP else None)
    await cluster.worker(stage)
    command = sys.executable, "-m", "tests.features.deadlines.caller", cluster.main.address, "r"
    caller = await processes.program(*command)
    await seen("r started")
    caller.send(how)
    await seen("r stopped")
    assert (await ended(cluster.client.run("r"))).reason == "the caller of run 'r' hung up"
    if how == signal.SIGINT:
        await caller.until_logged("interrupted")
        assert caller.alive


async def test_a_caller_keeps_its_run_through_a_crash_and_a_restart(cluster, processes):
    server = await processes.server("--lease", "2")
    client = processes.client()
    await cluster.worker(stage, client=client)
    calls = [
        asyncio.create_task(client.execute(hanging, id, id=id, deadline=deadline))
        for id, deadline in (("plain", None), ("timed", 1000))
    ]
    await seen("plain started", "timed started")
    deadline = (await client.run("timed").describe()).deadline
    await server.restart()
    await client.run("timed").describe()
    assert await server.terminate() == 0
    await server.start()
    opened.update(["plain", "timed"])
    assert await asyncio.gather(*calls) == ["plain", "timed"]
    assert (await client.run("timed").describe()).deadline == deadline


async def test_only_a_caller_who_never_returns_from_a_lost_server_loses_its_run(cluster):
    config = Config(lease=2, lost_server_grace=2)
    first, second = [await cluster.server(engine=config) for _ in range(2)]
    client = await cluster.connect(second)
    await cluster.worker(stage, client=client)
    callers = {"stays": await cluster.connect(first, second), "gone": await cluster.connect(first)}
    calls = {id: asyncio.create_task(it.execute(hanging, id, id=id)) for id, it in callers.items()}
    await seen("stays started", "gone started")
    await cluster.stop(first)
    calls["gone"].cancel()
    gone = await ended(client.run("gone"))
    assert gone.reason == "the caller of run 'gone' lost its server and was not back within 2s"
    opened.add("stays")
    assert await calls["stays"] == "stays"


async def test_a_deadline_that_passes_while_every_process_is_down(processes):
    server = await processes.server("--lease", "2", wait=False)
    worker = await processes.worker("tests.features.deadlines.stage")
    client = processes.client()

    async def attempt(budget):
        run = await client.start("tidy_chain", deadline=budget * 2, id=f"r{budget}")
        child = client.run(f"{run.id}/child")

        async def settled():
            leaf = await outcome(child.describe())
            return getattr(leaf, "pending", None) or (await run.describe()).closed_at

        await until(settled)
        top = await run.describe()
        in_time.append((top.deadline.timestamp() - time.time()) > 0.2)
        return run, child, top.deadline

    in_time = []
    run, child, deadline = await with_enough_time(attempt, lambda: in_time[-1])
    server.kill()
    worker.kill()
    await until(lambda: time.time() > deadline.timestamp())
    await server.start()
    for each in (run, child):  # with no worker yet
        with pytest.raises(DeadlineExceeded, match=f"of run '{run.id}' ran out"):
            await each.result()
    await worker.start()
    assert [(await ended(each)).status for each in (run, child)] == ["timed_out"] * 2
    assert [event.payload for event in await stage.events(child, "result")] == ["work tidied"]
    assert not await stage.events(child, "attempt_failed")

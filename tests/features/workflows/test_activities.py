"""Calling activities: threads, keys, resources, queues and concurrency."""

import asyncio
import threading
from contextlib import suppress

import pytest

import retoma
from retoma import Retry, activity, activity_info, resource, workflow
from tests.features.workflows.histories import events, until_pending
from tests.support.waiting import until, until_explained


@activity
async def add_one(number: int) -> int:
    return number + 1


@activity
def double(number: int) -> int:
    assert threading.current_thread() is not threading.main_thread()
    return 2 * number


@workflow
async def arithmetic(number: int) -> int:
    return sum(await asyncio.gather(double(await add_one(number)), add_one(number=0)))


async def test_runs_async_and_threaded_activities(app):
    await app.worker(arithmetic, add_one, double)
    assert await app.client.execute(arithmetic, 4) == 11


async def test_outside_a_workflow_an_activity_runs_once_as_attempt_one():
    calls = []

    @activity
    def fail() -> None:
        calls.append(activity_info().attempt)
        raise KeyError("as itself")

    with pytest.raises(KeyError):
        await fail()
    assert calls == [1]
    assert await add_one.fn(1) == await double(1) == 2


async def test_a_call_is_scheduled_when_it_is_awaited(app):
    @workflow
    async def lazy() -> None:
        never, second = add_one(0), add_one(2)
        await add_one(1)
        await second
        never.close()

    await app.worker(lazy, add_one)
    run = await app.client.start(lazy)
    await run.result()
    assert [event.preview for event in await events(run, "activity")] == ["1", "2"]


async def test_a_key_is_shared_by_attempts_and_by_nothing_else(app):
    seen = []

    @activity(retry=Retry(first_delay=0))
    async def pay(cents: int) -> str:
        info = activity_info()
        seen.append((info.idempotency_key, info.attempt, info.run_id))
        if info.attempt == 1:
            raise ConnectionError
        return info.idempotency_key

    @workflow
    async def pays() -> list[str]:
        chosen = pay.options(idempotency_key=f"order:{retoma.run_info().id}")
        return [await pay(5), await pay(5), await chosen(5)]

    await app.worker(pays, pay)
    keys = {id: await app.client.execute(pays, id=id) for id in "ab"}
    assert len({*keys["a"], *keys["b"]}) == 6 and keys["a"][2] == "order:a"
    assert seen == [(key, attempt, id) for id in "ab" for key in keys[id] for attempt in (1, 2)]


async def test_resources_open_once_for_each_worker_and_close_after_its_activities(served):
    story = []

    @resource
    async def pool():
        story.append("pool opened")
        try:
            yield "pool"
        finally:
            story.append("pool closed")

    @resource
    async def session():
        yield f"session on {pool.get()}"
        story.append("session closed")

    @activity
    def on_a_thread() -> str:
        return session.get()

    @activity
    async def hang() -> None:
        story.append(f"using {pool.get()}")
        try:
            await asyncio.Event().wait()
        finally:
            story.append("interrupted")

    @workflow
    async def uses() -> None:
        assert await on_a_thread() == await retoma.step("inline", session.get) == "session on pool"
        with pytest.raises(retoma.RetomaError, match="workflows do no I/O"):
            pool.get()
        await hang()

    worker = await served.worker(uses, pool, session, on_a_thread, hang)
    await served.client.start(uses)
    await until(lambda: "using pool" in story)
    await served.stop(worker)
    assert story == ["pool opened", "using pool", "interrupted", "session closed", "pool closed"]
    with pytest.raises(retoma.RetomaError, match="pass it, or its module, to the Worker"):
        pool.get()


async def test_a_resource_that_fails_to_open_stops_the_worker(served):
    @resource
    async def broken():
        raise ConnectionRefusedError("no database")
        yield

    with pytest.raises(ConnectionRefusedError):
        await served.worker(arithmetic, broken)


async def test_work_goes_only_to_workers_of_its_queue(app):
    def on(machine):
        return activity(name="where")(lambda: machine)

    @workflow
    async def travel() -> list[str]:
        return [await on("")(), await on("").options(queue="gpu")()]

    await app.worker(travel, on("laptop"))
    run = await app.client.start(travel)
    await until_explained(run, "Nobody is polling for activity 'where' on queue 'gpu'")
    await app.worker(on("cluster"), queue="gpu")
    assert await run.result() == ["laptop", "cluster"]


async def test_concurrency_is_filled_and_never_passed(app):
    running, peak, go = set(), [], asyncio.Event()

    @activity
    async def work(number: int) -> int:
        running.add(number)
        peak.append(len(running))
        await go.wait()
        running.remove(number)
        return number

    @workflow
    async def many() -> list[int]:
        return list(await asyncio.gather(*map(work, range(10))))

    await app.worker(many, work, concurrency=3)
    run = await app.client.start(many)
    await until(lambda: len(running) == 3)
    assert len(await until_pending(run, "queued", 7)) == 7
    go.set()
    assert await run.result() == list(range(10))
    assert max(peak) == 3 and len(peak) == 10


async def test_a_second_worker_takes_what_the_first_has_no_room_for(served):
    both = asyncio.Barrier(2)

    @activity
    async def meet() -> None:
        await both.wait()

    @workflow
    async def meeting() -> str:
        await asyncio.gather(meet(), meet())
        return "met"

    await served.worker(meeting, meet, concurrency=1)
    run = await served.client.start(meeting)
    await until_pending(run, "queued")
    await served.worker(meet, concurrency=1)
    assert await run.result() == "met"


async def test_what_a_returning_run_leaves_running_is_interrupted(app):
    started, stopped = asyncio.Event(), asyncio.Event()

    @activity
    async def hang() -> None:
        started.set()
        with suppress(asyncio.CancelledError):
            await asyncio.Event().wait()
        stopped.set()

    @activity
    async def once_it_hangs() -> str:
        await started.wait()
        return "done"

    @workflow
    async def leaves() -> str:
        _background = asyncio.create_task(hang())  # noqa: RUF006
        return await once_it_hangs()

    await app.worker(leaves, hang, once_it_hangs)
    assert await app.client.execute(leaves) == "done"
    await stopped.wait()

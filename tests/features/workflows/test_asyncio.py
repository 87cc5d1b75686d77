"""Stock asyncio, and time and chance, as durable code."""

import asyncio
import time
from contextlib import aclosing, suppress
from datetime import datetime
from uuid import UUID

import pytest
from structlog.testing import capture_logs

import retoma
from retoma import ActivityError, FatalError, activity, workflow
from tests.features.workflows.histories import events, until_pending


@activity
async def echo(value: int) -> int:
    if value < 0:
        raise FatalError("negative")
    return value


@activity
async def hang() -> None:
    await asyncio.Event().wait()


async def result_of(app, code):
    definition = workflow(code)
    await app.worker(definition, echo, hang)
    return await app.client.execute(definition)


async def test_gather_wait_and_as_completed(app):
    async def code():
        one, error = await asyncio.gather(echo(1), echo(-1), return_exceptions=True)
        tasks = [asyncio.create_task(call) for call in (hang(), echo(2), hang())]
        done, waiting = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        for task in waiting:
            task.cancel()
        order = [await each for each in asyncio.as_completed([echo(n) for n in (3, 4, 5)])]
        return [one, error.type, done.pop().result(), sorted([await echo(n) for n in order])]

    assert await result_of(app, code) == [1, "FatalError", 2, [3, 4, 5]]


async def test_wait_for_and_timeout(app):
    async def code():
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(hang(), 0.01)
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(3600) as timeout:
                await echo(0)
                timeout.reschedule(asyncio.get_running_loop().time() + 0.01)
                await asyncio.sleep(7200)
        return await asyncio.wait_for(echo(1), 3600)

    assert await result_of(app, code) == 1


async def test_a_failed_task_group_interrupts_its_other_activities(app):
    started, stopped = asyncio.Event(), asyncio.Event()

    @activity
    async def sibling() -> None:
        started.set()
        with suppress(asyncio.CancelledError):
            await asyncio.Event().wait()
        stopped.set()

    @activity
    async def fail() -> None:
        await started.wait()
        raise FatalError("no")

    @activity
    async def once_stopped() -> str:
        await stopped.wait()
        return "stopped"

    @workflow
    async def group() -> str:
        with suppress(ActivityError):
            try:
                async with asyncio.TaskGroup() as tasks:
                    tasks.create_task(sibling())
                    tasks.create_task(fail())
            except ExceptionGroup as errors:
                raise errors.exceptions[0] from None
        return await once_stopped()

    await app.worker(group, sibling, fail, once_stopped)
    assert await app.client.execute(group) == "stopped"


async def test_queue_lock_semaphore_and_event(app):
    async def code():
        queue, lock, room = asyncio.Queue(2), asyncio.Lock(), asyncio.Semaphore(2)
        go, total = asyncio.Event(), 0

        async def consume():
            nonlocal total
            await go.wait()
            while True:
                async with room:
                    value = await echo(await queue.get())
                async with lock:
                    total = await echo(total + value)
                queue.task_done()

        consumers = [asyncio.create_task(consume()) for _ in range(3)]
        go.set()
        for value in range(1, 7):
            await queue.put(value)
        await queue.join()
        for consumer in consumers:
            consumer.cancel()
        return total

    assert await result_of(app, code) == 21


async def test_aclosing_runs_an_abandoned_generators_finally(app):
    async def code():
        closed = []

        async def pages():
            try:
                yield await echo(1)
                yield await echo(2)
            finally:
                closed.append(await echo(9))

        async with aclosing(pages()) as each:
            async for page in each:  # noqa: B007
                break
        return [page, *closed]

    assert await result_of(app, code) == [1, 9]


async def test_timers_never_fire_early_and_fire_once(app):
    delays = [0.001, 0.002, 0.005, 0.02, 0.05]

    @activity
    async def wall_clock() -> float:
        return time.time()

    async def measure(delay):
        before = await wall_clock()
        await retoma.sleep(delay)
        return await wall_clock() - before

    @workflow
    async def sleeps() -> list[float]:
        return list(await asyncio.gather(*map(measure, delays)))

    await app.worker(sleeps, wall_clock)
    run = await app.client.start(sleeps)
    for slept, delay in zip(await run.result(), delays, strict=True):
        assert slept >= delay
    fired = sorted(event.step for event in await events(run, "timer_fired"))
    assert fired == [event.step for event in await events(run, "timer")] and len(fired) == 5


async def test_odd_delays_are_capped_or_refused(app):
    @workflow
    async def odd() -> None:
        await retoma.sleep(0)
        await asyncio.sleep(-1)
        for delay in (-1, float("nan"), 1e300, "soon"):
            with pytest.raises(retoma.InvalidArgument):
                await retoma.sleep(delay)
        with pytest.raises(ValueError, match="NaN"):
            await asyncio.sleep(float("nan"))
        await asyncio.sleep(1e300)

    await app.worker(odd)
    run = await app.client.start(odd)
    (timer,) = await until_pending(run, "waiting")
    assert 99 <= timer.due.year - datetime.now().year <= 100


async def test_time_and_chance_are_the_same_on_replay_and_differ_between_runs(app):
    drawn = []

    @activity
    async def keep(draw: tuple[datetime, float, UUID]) -> None:
        drawn.append(draw)

    @workflow
    async def draws() -> list[tuple[datetime, float, UUID]]:
        made = []
        for _ in range(3):
            made.append((retoma.now(), retoma.random().random(), retoma.uuid4()))
            await keep(made[-1])
        return made

    await app.worker(draws, keep)
    made = await app.client.execute(draws) + await app.client.execute(draws)
    assert made == drawn
    times, numbers, ids = zip(*made, strict=True)
    assert sorted(times[:3]) == list(times[:3]) and abs(times[0].timestamp() - time.time()) < 120
    assert len(set(numbers)) == len(set(ids)) == 6 and ids[0].version == 4


async def test_log_names_the_run_and_is_silent_on_replay(app):
    @workflow
    async def chatty() -> None:
        for count in range(3):
            retoma.log.info("counted", count=count)
            await echo(count)

    await app.worker(chatty, echo)
    with capture_logs() as lines:
        await app.client.execute(chatty, id="a")
    counted = [(line["run"], line["count"]) for line in lines if line["event"] == "counted"]
    assert counted == [("a", 0), ("a", 1), ("a", 2)]


@pytest.mark.parametrize("call", [retoma.now, retoma.random, retoma.uuid4, retoma.run_info])
def test_workflow_tools_say_where_they_work(call):
    with pytest.raises(retoma.RetomaError, match="only inside a workflow"):
        call()

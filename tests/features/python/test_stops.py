"""What a workflow cannot do blocks its run, with the user's own line."""

import asyncio
import inspect
import itertools

import anyio
import pytest
from structlog.testing import capture_logs

from retoma import RunFailed, Signal, activity, workflow
from tests.features.deploys.deploying import why_blocked
from tests.support.waiting import until_explained

go = Signal("go")


def line_of(function, text):
    """Say where `text` is in a function, as a message does."""
    lines, first = inspect.getsourcelines(function)
    number = first + next(n for n, line in enumerate(lines) if text in line)
    return f'test_stops.py", line {number}'


@pytest.mark.parametrize(
    "make", [lambda: asyncio.Semaphore(1), asyncio.Lock, lambda: anyio.Semaphore(1), anyio.Lock]
)
async def test_a_second_run_that_waits_for_a_shared_lock_is_blocked(served, make):
    shared = make()

    @workflow
    async def flow() -> None:
        async with shared:
            await go.receive()

    await served.worker(flow)
    first = await served.client.start(flow)
    await until_explained(first, "signal 'go'")
    reason = await why_blocked(await served.client.start(flow))
    assert "shared" in reason and "Concurrency" in reason
    assert line_of(flow.fn, "async with") in reason
    await first.signal(go)
    await first.result()


async def test_a_wait_for_a_shared_event_queue_or_future_is_blocked(served):
    event, queue, future = asyncio.Event(), asyncio.Queue(), asyncio.Future()
    waits = [event.wait, queue.get, lambda: future, lambda: asyncio.gather(future)]

    @workflow
    async def flow(index: int) -> None:
        await waits[index]()

    await served.worker(flow)
    for index in range(len(waits)):
        reason = await why_blocked(await served.client.start(flow, index))
        assert "shared" in reason and "test_stops.py" in reason


async def test_a_lock_that_the_workflow_makes_works(app):
    @activity
    async def echo(number: int) -> int:
        return number

    @workflow
    async def flow() -> list[int]:
        room = asyncio.Semaphore(2)

        async def one(number):
            async with room:
                return await echo(number)

        return await asyncio.gather(*map(one, range(5)))

    await app.worker(flow, echo)
    assert await app.client.execute(flow) == list(range(5))


@pytest.mark.parametrize(
    "call",
    [
        lambda: asyncio.to_thread(int),
        lambda: asyncio.gather(asyncio.to_thread(int)),
        lambda: asyncio.wait_for(asyncio.create_task(asyncio.to_thread(int)), 5),
        lambda: anyio.to_thread.run_sync(int),
    ],
)
async def test_a_thread_is_refused_with_the_users_line_and_the_log_names_the_run(served, call):
    @workflow
    async def flow() -> None:
        await call()

    await served.worker(flow)
    with capture_logs() as logs:
        reason = await why_blocked(await served.client.start(flow, id="order-7"))
    assert "cannot use threads" in reason and "test_stops.py" in reason.splitlines()[0]
    assert [it["run"] for it in logs if it["event"] == "a run is blocked"][:1] == ["order-7"]


async def test_values_that_differ_on_replay_are_shown_where_they_differ(served):
    counter = itertools.count(41)

    @activity
    async def book(order: dict[str, list[int]]) -> None: ...

    @workflow
    async def flow() -> None:
        await book({"lines": [1, next(counter)]})

    await served.worker(flow, book, verify=True)
    run = await served.client.start(flow)
    reason = await why_blocked(run)
    assert "at order.lines[1]" in reason and line_of(flow.fn, "await book") in reason
    (blocked, *_) = [it for it in await run.history() if it.kind == "blocked"]
    assert "It was 41, and then 42." in blocked.error.traceback


async def test_a_refused_argument_names_the_line_of_the_call(served):
    @activity
    async def book(cents: int) -> None: ...

    @workflow
    async def flow() -> None:
        await asyncio.gather(book(1), book("many"))

    await served.worker(flow, book)
    with pytest.raises(RunFailed) as caught:
        await served.client.execute(flow)
    assert "'cents'" in caught.value.message
    assert line_of(flow.fn, "gather") in caught.value.message

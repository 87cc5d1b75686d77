"""A cancel is never swallowed, and waits only for what may not be cancelled."""

import asyncio

import anyio
import pytest

from retoma import RunCancelled, activity, deadline, sleep, workflow
from tests.faults.production.common import Gate
from tests.features.workflows.histories import until_recorded
from tests.support.waiting import until


async def test_an_anyio_timeout_waits_out_an_activity_that_cannot_be_cancelled(app):
    gate = Gate(cancellable=False)

    @workflow
    async def flow() -> bool:
        with anyio.move_on_after(0.5) as scope:
            await gate.gated.fn()
        return scope.cancelled_caught

    @workflow
    async def neighbour() -> int:
        return 1

    await app.worker(flow, neighbour, *gate.code)
    run = await app.client.start(flow)
    await gate.reached()
    await until_recorded(run, "timer_fired")
    assert await app.client.execute(neighbour) == 1
    assert (await run.describe()).status == "running" and not gate.stopped.is_set()
    gate.open.set()
    assert await run.result() is True


async def test_anyio_task_groups_and_scopes_replay(app):
    @activity
    async def echo(number: int) -> int:
        return number

    @workflow
    async def flow() -> list[int]:
        found = []

        async def add(number):
            found.append(await echo(number))

        async def for_ever():
            with anyio.CancelScope():
                await anyio.sleep(3600)

        async with anyio.create_task_group() as outer:
            for _ in range(5):
                outer.start_soon(for_ever)
            async with anyio.create_task_group() as inner:
                for number in range(3):
                    inner.start_soon(add, number)
            outer.cancel_scope.cancel()
        with pytest.raises(TimeoutError), anyio.fail_after(0.01):
            await anyio.sleep(3600)
        return sorted(found)

    await app.worker(flow, echo)
    assert await app.client.execute(flow) == [0, 1, 2]


async def fails_when_cancelled():
    try:
        await sleep(3600)
    finally:
        raise ValueError("in cleanup")


async def with_asyncio():
    async with asyncio.TaskGroup() as group:
        group.create_task(fails_when_cancelled())


async def with_anyio():
    async with anyio.create_task_group() as group:
        group.start_soon(fails_when_cancelled)


async def handling_errors(group, note):
    try:
        await group()
    except* ValueError:
        await note("handled")
    await note("went on")


def noting():
    notes = []

    @activity
    async def note(text: str) -> None:
        notes.append(text)

    return notes, note


groups = pytest.mark.parametrize("group", [with_asyncio, with_anyio])


@groups
async def test_a_runs_cancel_outlasts_the_error_of_a_task_group(app, group):
    notes, note = noting()

    @workflow
    async def flow() -> None:
        await handling_errors(group, note)

    await app.worker(flow, note)
    run = await app.client.start(flow)
    await until_recorded(run, "timer")
    await run.cancel()
    with pytest.raises(RunCancelled):
        await run.result()
    assert notes == ["handled"]


@groups
@pytest.mark.parametrize("limit", [asyncio.timeout, deadline])
async def test_a_timeout_outlasts_the_error_of_a_task_group(app, group, limit):
    notes, note = noting()

    @workflow
    async def flow() -> str:
        try:
            async with limit(0.05):
                await handling_errors(group, note)
        except TimeoutError:
            return "timed out"
        return "ended"

    await app.worker(flow, note)
    assert await app.client.execute(flow) == "timed out"
    assert notes == ["handled"]


async def test_shield_keeps_an_activity_from_a_timeout_but_not_from_the_runs_cancel(served):
    gate = Gate()

    @workflow
    async def flow() -> None:
        work = asyncio.ensure_future(gate.gated.fn())
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(asyncio.shield(work), 0.01)
        await asyncio.shield(work)

    await served.worker(flow, *gate.code)
    run = await served.client.start(flow)
    await gate.reached()
    await until_recorded(run, "timer_fired")
    assert not gate.stopped.is_set()
    await run.cancel()
    await until(gate.stopped.is_set)

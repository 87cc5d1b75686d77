"""In a retry, timers and messages reach the code in their first order, and none is stuck."""

import asyncio
from contextlib import suppress

import pytest

from retoma import Signal, Update, condition, finish_handlers, sleep, workflow
from retoma.testing import Environment
from tests.features.updates.app import approve, log, model, opened, order
from tests.features.updates.test_retries import failed, job, pay

note = Update("note", str, str)
go = Signal("go")


@workflow
async def needs_go() -> None:
    await sleep("10m")
    await model("fatal")
    await go.receive()


@workflow
async def releasing() -> None:
    child = await needs_go.start()

    async def release(_: str) -> str:
        await sleep("1h")
        await child.signal(go)
        return "released"

    async def watch() -> None:
        await child

    pay.on(release)
    note.on(lambda text: text)
    work = asyncio.ensure_future(watch())
    await order.receive()
    await work
    await finish_handlers()


@pytest.mark.parametrize("deadline", [None, "2h"])
async def test_a_step_that_runs_again_may_need_the_timer_of_a_handler_that_was_cut_off(deadline):
    async with Environment(releasing, needs_go, model) as env:
        run = await env.client.start(releasing)
        reply = await run.start_update(pay, "a", deadline=deadline)
        await env.advance("20m")
        await run.update(note, "any other update")
        await failed(run)
        await run.retry()
        await env.advance("30d")
        assert (await run.describe()).status == "completed"
        assert await reply.result() == "released"


@workflow
async def vetoable(how: str) -> None:
    work, vetoes = asyncio.ensure_future(job()), []
    note.on(lambda text: text)
    if how == "condition":
        approve.on(lambda *_: vetoes.append(True))
        vetoed = await condition(lambda: vetoes, timeout="1h")
    elif how == "receive":
        vetoed = await approve.receive(timeout="1h")
    else:
        vetoed = False
        with suppress(TimeoutError):
            vetoed = await asyncio.wait_for(approve.receive(), 3600)
    if not vetoed:
        await model("charge")
    await order.receive()
    await work


@pytest.mark.parametrize("step", [None, 1])
@pytest.mark.parametrize("how", ["receive", "condition", "wait_for"])
async def test_a_timeout_does_not_overtake_the_signal_that_came_in_time(how, step):
    async with Environment(vetoable, job, model) as env:
        run = await env.client.start(vetoable, how)
        await env.advance("20m")
        await run.update(note, "any update")
        await run.signal(approve)
        await env.advance("1m")
        await failed(run)
        await run.retry(step=step)
        await run.result()
        assert "charge began" not in log


@workflow
async def slower_now() -> None:
    await sleep("1d" if "fatal" in opened else "1m")


@workflow
async def bounded(in_a_task: bool) -> str:
    try:
        async with asyncio.timeout(3600):
            await (asyncio.ensure_future(slower_now()) if in_a_task else slower_now())
            await approve.receive()
    except TimeoutError:
        return "too late"
    await order.receive()
    return await model("fatal")


@pytest.mark.parametrize("in_a_task", [False, True])
async def test_a_timeout_around_a_step_that_runs_again_still_ends_it(in_a_task):
    async with Environment(bounded, slower_now, model) as env:
        run = await env.client.start(bounded, in_a_task)
        await env.advance("20m")
        await run.signal(approve)
        await env.advance("1m")
        await failed(run)
        await run.retry(step=1)
        assert await run.result() == "too late"

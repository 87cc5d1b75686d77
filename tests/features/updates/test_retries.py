"""A retry repeats what led to each reply, and carries out only what was cut off."""

import asyncio
from contextlib import suppress

import pytest

from retoma import (
    DeadlineExceeded,
    InvalidArgument,
    RunFailed,
    Update,
    finish_handlers,
    sleep,
    workflow,
)
from retoma.testing import Environment
from tests.features.updates.app import approve, ending, log, model, opened, order

pay = Update("pay", str, str)


async def failed(run):
    await run.signal(order, "fail")
    with pytest.raises(RunFailed):
        await run.result()
    opened.add("fatal")


@workflow
async def job() -> None:
    await sleep("10m")
    await model("fatal")
    await sleep("1d")


@workflow
async def later(text: str) -> None:
    await sleep("1h")
    await model(text)


@workflow
async def beside_a_job() -> None:
    async def charge(how: str) -> str:
        if how == "in a child":
            await later("charge")
        elif how != "next" and not await approve.receive(timeout="1h"):
            await model("charge")
        return "done"

    pay.on(charge, busy="interrupt")
    work = asyncio.ensure_future(job())
    await order.receive()
    await work


@pytest.mark.parametrize("how", ["stop", "interrupt", "signal", "deadline"])
async def test_a_handlers_timer_does_not_overtake_what_ended_it(how):
    async with Environment(beside_a_job, job, model) as env:
        run = await env.client.start(beside_a_job)
        reply = await run.start_update(pay, "a", deadline="30m" if how == "deadline" else None)
        await env.advance("20m")
        if how == "stop":
            await reply.cancel()
        elif how == "interrupt":
            await run.update(pay, "next")
        elif how == "signal":
            await run.signal(approve)
        with suppress(DeadlineExceeded):
            await ending(reply)
        await failed(run)
        await run.retry()
        await run.result()
        assert "charge began" not in log


async def test_work_that_a_stop_cut_short_is_not_run_again():
    async with Environment(beside_a_job, job, later, model) as env:
        run = await env.client.start(beside_a_job)
        reply = await run.start_update(pay, "in a child")
        await env.advance("20m")
        await reply.cancel()
        await failed(run)
        with pytest.raises(InvalidArgument, match="has answered update 'pay'"):
            await run.retry(step=1)


@workflow
async def starter(awaits: bool) -> None:
    jobs = []

    async def begin(_: str) -> str:
        jobs.append(await job.start())
        await sleep(0 if awaits else "1h")
        return "started"

    pay.on(begin)
    await order.receive()
    await (jobs[0] if awaits else model("fatal"))


@pytest.mark.parametrize("awaits", [True, False])
async def test_a_failed_child_that_had_no_part_in_a_reply_does_not_prevent_a_retry(awaits):
    async with Environment(starter, job, model) as env:
        run = await env.client.start(starter, awaits)
        assert await run.update(pay, "a") == "started"
        await failed(run)
        await run.retry()
        await run.result()
        assert (await run.describe()).status == "completed"


@workflow
async def undoing() -> None:
    async def charge(_: str) -> str:
        try:
            await sleep("1d")
        except asyncio.CancelledError:
            await later("refund")
            raise
        return "charged"

    pay.on(charge)
    await sleep("3h")
    await finish_handlers()


async def test_a_retry_finishes_the_cleanup_of_a_handler_that_had_run_out_of_time():
    async with Environment(undoing, later, model) as env:
        run = await env.client.start(undoing, deadline="90m")
        await run.start_update(pay, "a", deadline="1h")
        with pytest.raises(DeadlineExceeded):
            await run.result()
        await env.advance("5m")
        await run.retry(deadline="1d")
        await run.result()
        assert log == ["refund began"]

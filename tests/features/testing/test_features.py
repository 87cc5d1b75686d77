"""Events, limits and streams under skipped time."""

import asyncio
from datetime import timedelta

import pytest

from retoma import (
    Concurrency,
    Rate,
    RetomaError,
    RunCancelled,
    Signal,
    activity,
    emit,
    sleep,
    wait_for_event,
    workflow,
)
from retoma.testing import Environment

shipped = Signal("shipped", dict[str, str])


@workflow
async def track(order: str) -> bool:
    return await wait_for_event(shipped, match={"order": order}, timeout="7 days") is not None


@activity(limits=[Rate("model", 2, per="1h"), Concurrency("model", 1)])
async def call_model(number: int) -> None:
    raise AssertionError("the real model was called")


@workflow
async def batch() -> None:
    await asyncio.gather(*map(call_model, range(5)))


@workflow
async def daily() -> None:
    for day in range(3):
        await emit(day)
        await sleep("1 day")


async def test_an_event_wakes_its_run_and_the_other_times_out():
    async with Environment(track, shipped) as env:
        runs = [await env.client.start(track, order) for order in "ab"]
        await env.advance("6 days")
        await env.client.publish(shipped, {"order": "b"})
        assert [await run.result() for run in runs] == [False, True]


async def test_a_fake_waits_for_the_real_rate():
    hours = []

    def fake(number):
        hours.append(round((env.now() - began) / timedelta(hours=1)))

    async with Environment(batch, replace={call_model: fake}) as env:
        began = env.now()
        run = await env.client.start(batch)
        await env.advance("90m")
        assert hours == [0, 0, 1, 1]
        await run.result()
        assert hours == [0, 0, 1, 1, 2]


async def test_a_limited_activity_that_the_worker_lacks_is_named():
    async with Environment(batch) as env:
        with pytest.raises(RetomaError, match="activity 'call_model'"):
            await env.client.execute(batch)


async def test_reading_a_stream_skips_only_as_far_as_its_next_chunk():
    async with Environment(daily) as env:
        began = env.now()
        run = await env.client.start(daily)
        read = []
        async for chunk in run.stream():
            await asyncio.sleep(0.02)
            read.append((chunk.value, round((env.now() - began) / timedelta(days=1))))
        assert read == [(0, 0), (1, 1), (2, 2)]
        assert (await run.describe()).status == "completed"


async def test_a_run_that_nobody_reads_is_abandoned_in_skipped_time():
    async with Environment(daily) as env:
        run = await env.client.start(daily, abandon_after="1h")
        await env.advance("2h")
        await env.settle()
        with pytest.raises(RunCancelled, match="nobody waited"):
            await run.result()

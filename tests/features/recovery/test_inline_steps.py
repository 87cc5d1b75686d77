"""Inline steps have no input, and still keep their results and keys."""

import asyncio

import pytest

from retoma import (
    Retry,
    sleep,
    step,
    workflow,
)
from tests.features.recovery.app import (
    charge_or_release,
    do,
    failed,
    retry_as_advised,
    world,
)
from tests.support.waiting import until_status

ONCE = Retry(attempts=1)


async def paid(name, **settings):
    async def call() -> str:
        return await do.fn(name)

    return await step("pay", call, retry=ONCE, **settings)


@workflow
async def payroll(inline: bool) -> list[list[str]]:
    one_at_a_time = asyncio.Semaphore(1)

    async def one(names):
        async with one_at_a_time:
            return [await (paid if inline else do)(name) for name in names]

    results = await asyncio.gather(one(["a1", "a2"]), one(["b1", "b2"]), return_exceptions=True)
    for result in results:
        if isinstance(result, Exception):
            raise result
    return results


@pytest.mark.parametrize("inline", [False, True])
async def test_a_semaphore_gives_no_call_another_s_result(env, inline):
    run = await failed(env.client, payroll, inline, at=["a1"])
    await retry_as_advised(run)
    if inline:
        await until_status(run, "blocked")
        assert "not clear which idempotency key" in (await run.describe()).explanation
        assert world.done == ["b1", "b2", "a1"]
    else:
        assert await run.result() == [["A1", "A2"], ["B1", "B2"]]
    assert len(set(world.requests)) == len({key for _, key in world.requests})


@workflow
async def pool() -> None:
    names, finished = list("abcd"), asyncio.Event()

    async def work(worker):
        while names:
            await paid(names.pop(0))
            if f"slow {worker}" in world.hanging:
                await finished.wait()
        finished.set()

    await asyncio.gather(work(0), work(1))
    await charge_or_release()


@pytest.mark.parametrize("how", ["retry", "fork"])
async def test_tasks_that_share_a_queue_swap_no_keys(env, how):
    world.hanging.add("slow 0")
    run = await failed(env.client, pool, at=["charge"])
    world.hanging = {"slow 1"}
    if how == "fork":
        await (await run.fork(1)).result()
    else:
        await run.retry(step=1)
        await until_status(run, "blocked")
    assert [len(world.keys_of(name)) for name in "abcd"] == [1] * 4


@workflow
async def latecomer() -> list[object]:
    lock = asyncio.Lock()

    async def first():
        async with lock:
            await do("check")
            return await paid("a")

    async def second():
        await sleep(60)
        async with lock:
            return await paid("b")

    results = await asyncio.gather(first(), second(), return_exceptions=True)
    if isinstance(results[0], Exception):
        raise results[0]
    return results


async def test_a_step_that_is_reached_in_another_order_takes_no_other_s_result(env):
    run = await failed(env.client, latecomer, at=["check"])
    await run.retry()
    await until_status(run, "blocked")
    assert "retry it with step=3" in (await run.describe()).explanation
    await run.terminate()
    await run.retry(step=3)
    assert await run.result() == ["A", "B"]
    assert len(world.keys_of("b")) == 1
    assert world.keys_of("a") != world.keys_of("b")


@workflow
async def inline_pair() -> None:
    async def one(name):
        if f"slow {name}" in world.hanging:
            await until_paid.wait()
        await paid(name)
        until_paid.set()

    async def renamed(name):
        await one(name)

    until_paid = asyncio.Event()
    await asyncio.gather(*map(renamed if "renamed" in world.hanging else one, "ab"))
    await charge_or_release()


@pytest.mark.parametrize("how", ["retry", "fork"])
async def test_inline_steps_keep_their_keys_when_their_tasks_change_places(env, how):
    world.hanging.add("slow a")
    run = await failed(env.client, inline_pair, at=["charge"])
    world.hanging = {"slow b"}
    run = await run.fork(1) if how == "fork" else await run.retry(step=1) and run
    await run.result()
    assert world.done == ["b", "a", "release", "a", "b", "charge"]
    assert len(world.keys_of("a")) == len(world.keys_of("b")) == 1


async def test_an_inline_step_whose_key_is_in_doubt_blocks_the_run(env):
    run = await failed(env.client, inline_pair, at=["charge"])
    world.hanging.add("renamed")
    await run.retry(step=1)
    await until_status(run, "blocked")
    assert "not clear which idempotency key" in (await run.describe()).explanation
    assert world.done == ["a", "b", "release"]

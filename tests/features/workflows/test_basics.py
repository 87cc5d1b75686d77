import asyncio

import pytest
from pydantic import BaseModel

import retoma
from retoma import Signal, activity, workflow
from tests.support.waiting import until_explained, until_status


class Decision(BaseModel):
    approved: bool


approve = Signal("approve", Decision)


@activity
async def add_one(number: int) -> int:
    return number + 1


@activity
def double(number: int) -> int:
    return 2 * number


@workflow
async def arithmetic(number: int) -> int:
    return sum(await asyncio.gather(double(await add_one(number)), add_one(0)))


async def test_a_cancel_reaches_a_grandchilds_activity(app):
    hanging, stopped, cleaned = asyncio.Event(), asyncio.Event(), []

    @activity
    async def hang() -> None:
        hanging.set()
        try:
            await asyncio.Event().wait()
        finally:
            stopped.set()

    @activity
    async def clean(depth: int) -> None:
        cleaned.append(depth)

    @workflow
    async def chain(depth: int) -> None:
        try:
            await (chain(depth - 1) if depth else hang())
        finally:
            await clean(depth)

    await app.worker(chain, hang, clean)
    run = await app.client.start(chain, 2)
    await hanging.wait()
    await run.cancel()
    await stopped.wait()
    with pytest.raises(retoma.RunCancelled):
        await run.result()
    async for each in app.client.runs():
        await until_status(app.client.run(each.id), "cancelled")
    assert sorted(cleaned) == [0, 1, 2]


async def test_a_mixture_of_everything(app):
    total = retoma.Query("total", int)

    @workflow
    async def mixture(round: int) -> list[int]:
        seen = [await retoma.step("inline", lambda: round + 10)]
        total.on(lambda: sum(seen))
        hook = approve.hook(f"round:{round}")
        seen.append(int((await hook.receive()).approved))
        try:
            async with retoma.deadline(0.02):
                await retoma.sleep(60)
        except retoma.DeadlineExceeded:
            seen.append(await (await arithmetic.start(1)))
        if not round:
            retoma.continue_as_new(1)
        return seen

    await app.worker(mixture, arithmetic, add_one, double)
    run = await app.client.start(mixture, 0)
    for round in (0, 1):
        await until_explained(run, f"round:{round}")
        assert await run.query(total) == 10 + round
        await app.client.resume(f"round:{round}", Decision(approved=True))
    assert await run.result() == [11, 1, 5]
    assert await (await run.fork(step=3)).result() == [11, 1, 5]

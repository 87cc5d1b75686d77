import asyncio

import pytest

from retoma import RunFailed, patched, workflow
from tests.features.forks.app import do, go, world
from tests.support.waiting import until_status


@workflow(name="job")
async def original() -> list[str]:
    await asyncio.gather(do("old" if patched("first") else "older"), do("b"))
    await do("c")
    raise ValueError("a bug")


@workflow(name="job")
async def with_patches() -> list[str]:
    seen = [str(patched("first")), str(patched("early"))]
    seen += await asyncio.gather(do("old"), do("b"))
    return [*seen, await do("c"), str(patched("late")), await do("d")]


@workflow(name="job")
async def with_a_wait_first() -> list[str]:
    return [await go.receive(), await do("old"), await do("b"), await do("c")]


@workflow(name="job")
async def with_another_step() -> list[str]:
    await asyncio.sleep(0.001)
    return [await do("c")]


async def deployed(served, code):
    worker = await served.worker(original, do)
    source = await served.client.start(original)
    with pytest.raises(RunFailed, match="a bug"):
        await source.result()
    await served.stop(worker)
    await served.worker(code, do)
    world.mend()
    return source


async def test_a_patch_holds_from_the_forked_step_on(served):
    fork = await (await deployed(served, with_patches)).fork(4)
    assert await fork.result() == ["True", "False", "OLD", "B", "C", "True", "D"]
    assert world.done == ["d"]


async def test_results_wait_for_code_that_reaches_their_steps_later(served):
    fork = await (await deployed(served, with_a_wait_first)).fork(3)
    await fork.signal(go, "now")
    assert await fork.result() == ["now", "OLD", "B", "C"]
    assert world.done == ["c"]


async def test_another_step_blocks_the_fork_and_says_where_to_fork(served):
    source = await deployed(served, with_another_step)
    blocked = await until_status(await source.fork(3), "blocked")
    assert "Fork from step 1 or earlier" in blocked.explanation
    assert await (await source.fork(1)).result() == ["C"]

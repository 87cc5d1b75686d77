"""A cancel or a termination that was acknowledged reaches the whole tree."""

import asyncio

import pytest

from retoma import Signal, Unavailable, run_info, workflow
from tests.features.deadlines import stage
from tests.features.deadlines.stage import ended, go, hang, journal, opened, seen
from tests.support.waiting import until, until_explained

approve = Signal("approve", str)


@workflow
async def leaf() -> None:
    try:
        await hang(run_info().id)
    finally:
        await hang(f"{run_info().id} cleanup")


@workflow
async def middle() -> None:
    await leaf.options(id="grandchild")()


@workflow(signals=[go])
async def top(how: str) -> None:
    await leaf.options(id="detached", detached=True).start()
    children = asyncio.gather(leaf.options(id="child")(), middle.options(id="middle")())
    try:
        await go.receive()
        children.cancel()
        if how == "stops waiting":
            await hang("top")
    finally:
        if how == "cleans up":
            await hang("top cleanup")


@pytest.mark.parametrize("how", ["cleans up", "has ended", "stops waiting", "completes"])
async def test_terminate_cuts_the_cleanup_of_the_whole_tree(served, how):
    await served.worker(stage, top, middle, leaf)
    run = await served.client.start(top, how)
    await seen("child started", "grandchild started", "detached started")
    await (run.cancel() if how in ("cleans up", "has ended") else run.signal(go))
    await seen("child cleanup started", "grandchild cleanup started")
    await ended(served.client.run("middle"))
    if how in ("has ended", "completes"):
        await ended(run)

    await run.terminate("enough")
    for id in ("child", "grandchild"):
        assert (await served.client.run(id).describe()).status == "terminated"
    await seen("child cleanup stopped", "grandchild cleanup stopped")
    assert (await served.client.run("detached").describe()).status == "running"
    opened.update(["detached", "detached cleanup"])


async def test_terminate_reaches_a_child_whose_start_was_not_delivered_yet(served):
    @workflow
    async def impatient() -> None:
        child = asyncio.ensure_future(leaf.options(id="child")())
        await go.receive()
        child.cancel()

    async def undeliverable(*_):
        raise Unavailable("the database is busy")

    courier = served.main.engine.outbox
    deliver, courier._deliver = courier._deliver, undeliverable
    await served.worker(stage, impatient, leaf)
    run = await served.client.start(impatient)
    await until(lambda: courier.busy)
    await run.signal(go)
    await run.result()
    await run.terminate()
    courier._deliver = deliver
    assert (await ended(served.client.run("child"))).status == "terminated"
    assert "child cleanup started" not in journal


@workflow(signals=[approve])
async def asks() -> str:
    return await approve.hook("token").receive()


@workflow
async def delegates() -> str:
    return await asks.options(id="child")()


@pytest.mark.parametrize(("verb", "status"), [("cancel", "cancelled"), ("terminate", "terminated")])
async def test_a_reason_may_hold_any_text(served, verb, status):
    await served.worker(delegates, asks)
    run = await served.client.start(delegates)

    async def open_approvals():
        return [it async for it in served.client.approvals()]

    await until(open_approvals)
    await until_explained(run, "child")
    await getattr(run, verb)("user left\x00\ud800")
    for each in (run, served.client.run("child")):
        assert (await asyncio.wait_for(ended(each), 10)).status == status
    assert await open_approvals() == []

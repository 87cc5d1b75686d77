import asyncio

import pytest

import retoma
from retoma import ChildError, FatalError, RunCancelled, RunExists, activity, workflow
from tests.features.deadlines.stage import (
    chain,
    ended,
    go,
    hang,
    hanging,
    journal,
    note,
    opened,
    seen,
    tidy,
)
from tests.support.waiting import until


@workflow
async def square(number: int) -> int:
    if number < 0:
        raise FatalError("negative", details={"number": number})
    return number * number


@workflow
async def listener() -> str:
    await go.receive()
    return "heard"


@workflow
async def family() -> list:
    results = [await square(2), await asyncio.gather(*map(square, range(4)))]
    first, second = await listener.start(), await listener.options(id="second").start()
    await first.signal(go)
    await second.cancel("not needed")
    results.append(await first)
    for failing in (second.result, lambda: square(-1), lambda: square.options(id="second")(1)):
        try:
            await failing()
        except ChildError as error:
            results.append([error.type, error.message, error.details])
        except (RunCancelled, RunExists) as error:
            results.append(type(error).__name__)
    return results


async def test_children_are_awaited_fanned_out_signalled_and_cancelled(staffed):
    assert await staffed.client.execute(family, id="family") == [
        4,
        [0, 1, 4, 9],
        "heard",
        "RunCancelled",
        ["FatalError", "negative", {"number": -1}],
        "RunExists",
    ]
    second = await staffed.client.run("second").describe()
    assert (second.status, second.parent_id) == ("cancelled", "family")
    assert second.reason == "cancelled by run 'family': not needed"


@workflow
async def meddler(cancelled: str, signalled: str) -> str:
    await retoma.other_run(cancelled).cancel()
    await retoma.other_run(signalled).signal(go)
    try:
        await retoma.other_run("nobody").cancel()
    except retoma.RunNotFound:
        return "no such run"
    return "found"


async def test_a_workflow_signals_and_cancels_unrelated_runs(staffed):
    client = staffed.client
    one, other = await client.start(listener), await client.start(listener)
    assert await client.execute(meddler, one.id, other.id, id="meddler") == "no such run"
    assert await other.result() == "heard"
    with pytest.raises(RunCancelled, match="by run 'meddler'"):
        await one.result()


@workflow
async def leaves_children(ending: str) -> None:
    await tidy.options(id=f"attached-{ending}").start(f"attached-{ending}")
    await hanging.options(id=f"free-{ending}", detached=True).start(f"free-{ending}")
    await go.receive()
    if ending == "fail":
        raise ValueError("no")


async def test_any_end_of_a_parent_stops_attached_children_and_spares_detached_ones(staffed):
    client = staffed.client

    async def check(ending):
        parent = await client.start(leaves_children, ending, deadline="1h")
        await seen(f"attached-{ending} started", f"free-{ending} started")
        stop = {"cancel": parent.cancel, "terminate": parent.terminate}.get(ending)
        await (stop() if stop else parent.signal(go))
        child = await ended(client.run(f"attached-{ending}"))
        assert child.status == ("terminated" if ending == "terminate" else "cancelled")
        assert parent.id in child.reason
        await seen(f"attached-{ending} stopped")
        assert (f"attached-{ending} tidied" in journal) == (ending != "terminate")
        await ended(parent)
        opened.add(f"free-{ending}")
        free = client.run(f"free-{ending}")
        assert await free.result() == f"free-{ending}"
        assert (await free.describe()).deadline is None

    await asyncio.gather(*map(check, ["return", "fail", "cancel", "terminate"]))


async def test_a_cancel_reaches_the_leaf_with_no_turn_of_any_workflow(app):
    flows = await app.worker(chain)
    await app.worker(hang)
    run = await app.client.start(chain, 3, id="a")
    await seen("leaf started")
    await app.stop(flows)
    await run.cancel("enough")
    await seen("leaf stopped")
    await app.worker(chain)
    for id in ("a", "a/3", "a/3/2", "a/3/2/1"):
        level = await ended(app.client.run(id))
        assert (level.status, level.reason) == ("cancelled", "run 'a' was cancelled: enough")


@workflow
async def changes_its_mind() -> None:
    asking = asyncio.create_task(listener.options(id="unwanted").start())
    await asyncio.sleep(0)
    asking.cancel()
    await note("moved on")
    await go.receive()


async def test_a_child_that_is_cancelled_before_it_starts_is_no_orphan(staffed):
    parent = await staffed.client.start(changes_its_mind)
    assert (await ended(staffed.client.run("unwanted"))).status == "cancelled"
    assert (await parent.describe()).status == "running"


async def test_a_cancel_at_any_point_of_a_growing_chain_leaves_no_orphan(staffed):
    async def cancel_after(calls):
        run = await staffed.client.start(chain, 4)
        for _ in range(calls):
            await run.describe()
        await run.cancel()

    await asyncio.gather(*map(cancel_after, range(12)))

    async def all_cancelled():
        statuses = {run.status async for run in staffed.client.runs()}
        return statuses == {"cancelled"} and not staffed.main.engine.outbox.busy

    await until(all_cancelled)
    await until(lambda: journal.count("leaf started") == journal.count("leaf stopped"))


@activity
async def idle() -> None:
    journal.append("started")
    try:
        await asyncio.Event().wait()
    finally:
        journal.append("stopped")


@workflow
async def tree(widths: list[int]) -> None:
    if widths:
        await asyncio.gather(*(tree(widths[1:]) for _ in range(widths[0])))
    else:
        await idle()


@pytest.mark.slow
async def test_a_tree_of_a_thousand_children_stops(served):
    await served.worker(tree, idle, concurrency=1000)
    run = await served.client.start(tree, [2, 500])
    await until(lambda: len(journal) == 1000, timeout=50)
    await run.cancel()
    await until(lambda: len(journal) == 2000)

    async def none_running():
        return await anext(served.client.runs(status="running"), None) is None

    await until(none_running, pause=0.2)
    assert len([run async for run in served.client.runs(status="cancelled")]) == 1003

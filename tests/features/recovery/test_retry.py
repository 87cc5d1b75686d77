"""A retry goes on under the run's id, and does nothing twice that succeeded."""

import asyncio

import pytest

from retoma import (
    ActivityError,
    DeadlineExceeded,
    InvalidArgument,
    RunFailed,
    continue_as_new,
    emit,
    now,
    sleep,
    uuid4,
    workflow,
)
from tests.features.deploys.deploying import Fleet
from tests.features.recovery.app import approve, chain, do, failed, waiter, world
from tests.support.waiting import until, until_status


@workflow
async def approved(hook: bool) -> list[str]:
    await do("quote")
    by = await (approve.hook("ok").receive() if hook else approve.receive())
    await sleep(0.01)
    return [by, await do("pay"), str(uuid4()), now().isoformat()[:4]]


@workflow
async def tree(depth: int, named: bool) -> list[str]:
    if not depth:
        return await chain([str(number) for number in range(10)])
    below = tree.options(id=f"level-{depth}") if named else tree
    return [await do(f"level {depth}"), *await below(depth - 1, named)]


@workflow
async def wide(names: list[str]) -> list[list[str]]:
    return await asyncio.gather(*(chain([f"before {name}", name]) for name in names))


@workflow
async def saga() -> str:
    await do("reserve")
    try:
        return await do("charge")
    except ActivityError:
        await do("release")
        raise


@workflow
async def fallback() -> list[str]:
    try:
        first = await do("primary")
    except ActivityError:
        first = await do("secondary")
    return [first, await do("last")]


@workflow
async def looping(turn: int) -> str:
    await emit(turn)
    result = await do(f"turn {turn}")
    return result if turn == 2 else continue_as_new(turn + 1)


async def test_it_goes_on_at_the_step_that_failed_under_the_same_key(app):
    await app.worker(chain, do)
    run = await failed(app.client, chain, list("abc"), at="b", id="order", labels={"team": "x"})
    before = [event.kind for event in await run.history()]
    assert await run.retry()
    assert await run.result() == list("ABC")
    assert world.done == list("abc")
    assert len(world.keys_of("b")) == 1
    described = await run.describe()
    assert (described.executions, described.labels) == (2, {"team": "x"})
    assert [event.kind for event in await run.history(execution=1)] == before
    assert [it.id async for it in app.client.runs()] == ["order"]


@pytest.mark.parametrize("hook", [False, True])
async def test_no_approval_is_asked_for_again(client, hook):
    world.down.add("pay")
    run = await client.start(approved, hook)
    await until(lambda: anext(client.approvals(), None))
    await (client.resume("ok", "ana") if hook else run.signal(approve, "ana"))
    for _ in range(2):
        with pytest.raises(RunFailed, match="pay is down"):
            await run.result()
        world.down &= {"pay"} if len(world.requests) < 3 else set()
        await run.retry()
    assert (await run.result())[:2] == ["ana", "PAY"]
    assert world.done == ["quote", "pay"]
    assert len(world.keys_of("pay")) == 1


@pytest.mark.parametrize("how", ["retry", "fork"])
async def test_a_run_whose_code_raised_after_its_approval_keeps_that(served, how):
    def version(field):
        @workflow(name="order")
        async def flow() -> str:
            await do("reserve")
            return await do({"by": await approve.receive()}[field])

        return flow

    fleet = Fleet(served)
    await fleet.deploy(version("typo"), do)
    run = await fleet.waiting("order", signal="approve")
    await run.signal(approve, "ana")
    await until_status(run, "failed")
    await fleet.deploy(version("by"), do)
    run = await run.fork() if how == "fork" else await run.retry() and run
    assert await run.result() == "ANA"
    assert world.done == ["reserve", "ana"]


@pytest.mark.parametrize("named", [False, True])
async def test_a_grandchild_that_failed_at_its_tenth_call_makes_one_more(client, named):
    run = await failed(client, tree, 2, named, at="9")
    await run.retry()
    assert await run.result() == ["LEVEL 2", "LEVEL 1", *"0123456789"]
    assert world.done == ["level 2", "level 1", *"0123456789"]
    assert [it.status async for it in client.runs()] == ["completed"] * 4


async def test_a_fork_runs_although_its_children_have_names(client):
    run = await failed(client, tree, 2, True, at="9")
    assert await (await run.fork()).result() == ["LEVEL 2", "LEVEL 1", *"0123456789"]
    assert len(world.keys_of("9")) == 1


async def test_children_that_were_cut_short_go_on_and_finished_ones_stay(client):
    world.hanging.add("c")
    world.hanging.add("before b")
    run = await client.start(wide, list("abc"), deadline=1)
    await until(lambda: "a" in world.done and world.keys_of("c"))
    with pytest.raises(DeadlineExceeded):
        await run.result()
    world.hanging.clear()
    await until_status(run, "timed_out")
    assert await run.retry(deadline="1h")
    assert [last for _, last in await run.result()] == list("ABC")
    assert sorted(world.done) == ["a", "b", "before a", "before b", "before c", "c"]
    assert len(world.keys_of("c")) == 1


async def test_it_gets_as_long_a_deadline_as_it_had(env):
    run = await env.client.start(waiter, deadline="1h")
    await env.advance("90m")
    await until_status(run, "timed_out")
    await run.retry()
    await env.advance("59m")
    assert (await run.describe()).status == "running"
    await env.advance("2m")
    await until_status(run, "timed_out")


async def test_many_at_once_through_two_servers_retry_once(served):
    await served.worker(chain, do)
    other = await served.connect(await served.server())
    run = await failed(served.client, chain, list("ab"), at="b")
    world.hanging.add("b")
    retried = await asyncio.gather(*(it.run(run.id).retry() for it in [served.client, other] * 4))
    assert sorted(retried) == [False] * 7 + [True]
    assert (await run.describe()).executions == 2


async def test_a_running_or_completed_run_is_left_alone(env):
    run = await env.client.start(waiter)
    assert not await run.retry()
    await run.signal(approve, "yes")
    await run.result()
    assert not await run.retry()
    assert (await run.describe()).executions == 1


async def test_after_an_undo_it_must_be_told_where_to_go_on(client):
    run = await failed(client, saga, at=["charge"])
    with pytest.raises(InvalidArgument, match=r"step 3 \(do\) after its failure.*step=2$"):
        await run.retry()
    with pytest.raises(InvalidArgument, match="choose one from 1 to 4"):
        await run.retry(step=5)
    assert (await run.describe()).status == "failed"
    await run.retry(step=1)
    assert await run.result() == "CHARGE"
    assert world.done == ["reserve", "release", "reserve", "charge"]


async def test_a_failure_that_the_code_handled_stays_as_it_was(env):
    run = await failed(env.client, fallback, at=["primary", "last"])
    await run.retry()
    assert await run.result() == ["SECONDARY", "LAST"]
    assert world.done == ["secondary", "last"]


async def test_a_cancelled_run_needs_a_step(env):
    world.hanging.add("b")
    run = await env.client.start(chain, list("ab"))
    await until(lambda: world.keys_of("b"))
    await run.terminate()
    world.hanging.clear()
    with pytest.raises(InvalidArgument, match="was terminated, and did not fail"):
        await run.retry()
    await run.retry(step=2)
    assert await run.result() == list("AB")
    assert world.done == list("ab")


async def test_it_goes_on_in_the_generation_that_failed_and_emits_nothing_twice(client):
    run = await failed(client, looping, 0, at=["turn 1"])
    await run.retry()
    assert await run.result() == "TURN 2"
    assert world.done == ["turn 0", "turn 1", "turn 2"]
    assert len(world.keys_of("turn 1")) == 1
    assert [chunk.value async for chunk in run.stream()] == [0, 1, 2]


async def test_a_retried_run_can_be_forked(env):
    run = await failed(env.client, chain, list("abc"), at="b")
    await run.retry()
    await run.result()
    assert await (await run.fork(3)).result() == list("ABC")
    assert world.done == list("abcc")

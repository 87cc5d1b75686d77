"""A bug or an outage parks a run, and does not fail it."""

import pytest

from retoma import (
    DeadlineExceeded,
    FatalError,
    InvalidArgument,
    Retry,
    RunCancelled,
    RunFailed,
    Worker,
    workflow,
)
from tests.features.deploys.deploying import Fleet, why_blocked
from tests.features.recovery.app import approve, do, world
from tests.support.waiting import until, until_status

patient = do.options(retry=Retry(attempts=2, first_delay=0, then="block"))


def order(field, **options):
    @workflow(name="order", **options)
    async def flow() -> str:
        await do("reserve")
        answer = {"by": await approve.receive()}
        return await do(f"pay {answer[field]}")

    return flow


@workflow
async def careful(name: str) -> str:
    try:
        return await patient(name)
    finally:
        await do("clean up")


@workflow
async def above(name: str) -> str:
    return await careful(name)


@workflow(on_error="block")
async def deliberate(kind: str) -> None:
    if kind == "fatal":
        raise FatalError("no such customer")
    await do(kind)


@pytest.mark.parametrize("where", ["workflow", "worker"])
async def test_a_bug_blocks_its_run_until_mended_code_arrives(app, where):
    fleet, blocking = Fleet(app), {"on_error": "block"}
    own, workers = (blocking, {}) if where == "workflow" else ({}, blocking)
    await fleet.deploy(order("typo", **own), do, **workers)
    run = await fleet.waiting("order", signal="approve")
    await run.signal(approve, "ana")
    assert "KeyError: 'typo'" in await why_blocked(run)
    assert "test_blocking.py" in (await run.describe()).reason
    await fleet.deploy(order("by", **own), do, **workers)
    assert await run.result() == "PAY ANA"
    assert world.done == ["reserve", "pay ana"]


async def test_a_workflow_s_own_choice_goes_before_its_worker_s(served):
    await served.worker(order("typo", on_error="fail"), do, on_error="block")
    run = await served.client.start("order", signal=(approve, "ana"))
    with pytest.raises(RunFailed, match="typo"):
        await run.result()


@pytest.mark.parametrize("kind", ["fatal", "outage"])
async def test_an_error_that_is_no_bug_still_fails_the_run(env, kind):
    world.down.add("outage")
    with pytest.raises(RunFailed, match=r"no such customer|outage is down"):
        await env.client.execute(deliberate, kind)


async def test_used_up_attempts_block_until_a_retry_gives_fresh_ones(client):
    world.down.add("charge")
    run = await client.start(careful, "charge")
    blocked = await until_status(run, "blocked")
    assert "charge is down" in blocked.reason
    assert [(it.state, it.attempt) for it in blocked.pending] == [("blocked", 2)]
    assert await run.retry()
    await until_status(run, "blocked")
    assert len(world.requests) == 4
    world.down.clear()
    assert await run.retry()
    assert await run.result() == "CHARGE"
    assert world.done == ["charge", "clean up"]
    assert len(world.keys_of("charge")) == 1


async def test_a_parked_step_waits_through_days_and_deploys(env):
    world.down.add("charge")
    run = await env.client.start(careful, "charge")
    await until_status(run, "blocked")
    async with Worker(env.client, careful, do, grace=0):
        await env.advance("3 days")
    assert ((await run.describe()).status, len(world.requests)) == ("blocked", 2)


async def test_a_retry_of_a_parent_reaches_its_blocked_child(client):
    world.down.add("charge")
    run = await client.start(above, "charge")
    await until(lambda: anext(client.runs(status="blocked"), None))
    world.down.clear()
    assert await run.retry()
    assert await run.result() == "CHARGE"


@pytest.mark.parametrize("ending", [RunCancelled, DeadlineExceeded])
async def test_a_parked_run_still_stops_and_cleans_up(env, ending):
    world.down.add("charge")
    run = await env.client.start(careful, "charge", deadline="1h")
    await until_status(run, "blocked")
    await (run.cancel() if ending is RunCancelled else env.advance("1h"))
    with pytest.raises(ending):
        await run.result()
    await until(lambda: world.done == ["clean up"])


def test_a_choice_that_does_not_exist_is_refused():
    with pytest.raises(InvalidArgument, match="choose 'fail' or 'block'"):
        Retry(then="wait")
    with pytest.raises(InvalidArgument, match="choose 'fail' or 'block'"):
        order("by", on_error="park")

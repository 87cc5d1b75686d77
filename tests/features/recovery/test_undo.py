"""No retry goes on as if work that the code has undone still stood."""

import asyncio

import pytest

from retoma import (
    ActivityError,
    ChildError,
    InvalidArgument,
    Signal,
    other_run,
    sleep,
    workflow,
)
from tests.features.recovery.app import (
    approve,
    chain,
    charge_or_release,
    do,
    failed,
    outcome,
    world,
)
from tests.support.waiting import until, until_status

order = Signal("order", str)


@workflow
async def saga() -> str:
    await do("reserve")
    return await charge_or_release("notify")


async def test_undo_is_remembered_after_a_timeout_during_it(env):
    world.down.add("charge")
    world.hanging.add("notify")
    run = await env.client.start(saga, deadline=1)
    await until_status(run, "timed_out")
    world.down.clear()
    world.hanging.clear()
    await run.retry(deadline="1h")
    assert await outcome(env, run) == "failed"
    with pytest.raises(InvalidArgument, match="may have undone"):
        await run.retry()
    await run.retry(step=1)
    assert await outcome(env, run) == "CHARGE"
    assert world.done == ["reserve", "release", "notify", "reserve", "charge"]


async def test_undo_is_remembered_by_a_fork(env):
    run = await failed(env.client, saga, at=["charge"])
    fork = await run.fork(5)
    assert await outcome(env, fork) == "failed"
    with pytest.raises(InvalidArgument, match="may have undone"):
        await fork.retry()


@workflow
async def undoes_its_child() -> list[str]:
    try:
        return await chain.options(id="reserver")(["reserve", "charge"])
    except ChildError:
        await do("release")
        raise


async def test_step_runs_a_failed_child_afresh(env):
    run = await failed(env.client, undoes_its_child, at=["charge"])
    await run.retry(step=1)
    await run.result()
    assert world.done == ["reserve", "release", "reserve", "charge"]


async def test_a_child_that_was_retried_by_itself_is_not_started_afresh(env):
    run = await failed(env.client, undoes_its_child, at=["charge"])
    child = env.client.run("reserver")
    await child.retry()
    await child.result()
    await run.retry(step=1)
    assert await run.result() == ["RESERVE", "CHARGE"]
    assert world.done == ["reserve", "release", "charge"]


@workflow
async def sibling_undoes(is_late: bool) -> str:
    await do("reserve")
    charge = asyncio.ensure_future(do("charge"))

    async def guard():
        await (sleep(60) if is_late else asyncio.wait([charge]))
        if charge.exception():
            await do("release")

    await asyncio.gather(guard(), do("mail"))
    return charge.result()


@pytest.mark.parametrize("is_late", [False, True])
async def test_an_undo_by_a_sibling_task_is_seen(env, is_late):
    run = await failed(env.client, sibling_undoes, is_late, at=["charge"])
    with pytest.raises(InvalidArgument, match="may have undone"):
        await run.retry()


@workflow
async def ledger() -> list[str]:
    lines = []
    while (line := await order.receive()) != "end":
        lines.append(line)
    return lines


@workflow
async def holds_by_signal() -> str:
    await other_run("ledger").signal(order, "hold")
    try:
        return await do("charge")
    except ActivityError:
        await other_run("ledger").signal(order, "release")
        raise


async def test_a_signal_that_was_undone_is_not_passed_over(env):
    book = await env.client.start(ledger, id="ledger")
    run = await failed(env.client, holds_by_signal, at=["charge"])
    with pytest.raises(InvalidArgument, match="fork the run at step 1"):
        await run.retry(step=1)
    await (await run.fork(1)).result()
    await book.signal(order, "end")
    assert await book.result() == ["hold", "release", "hold"]


@workflow
async def two_children() -> None:
    async def other():
        await approve.receive()
        await do("other")

    await asyncio.gather(saga(), other())


async def test_undo_is_remembered_by_a_child_that_was_cut_short(env):
    world.down.update(["charge", "other"])
    world.hanging.add("notify")
    run = await env.client.start(two_children)
    await until(lambda: world.keys_of("notify"))
    await run.signal(approve, "go")
    assert await outcome(env, run) == "failed"
    world.down.clear()
    world.hanging.clear()
    await run.retry()
    assert await outcome(env, run) == "failed"
    with pytest.raises(InvalidArgument, match="may have undone"):
        await run.retry()


@workflow
async def asks_then_reserves() -> str:
    await approve.receive(prompt="Go?")
    return await do("reserve")


@workflow
async def parent_of_a_question() -> str:
    await asks_then_reserves.options(id="asker")()
    return await charge_or_release()


async def test_a_child_that_starts_afresh_asks_its_question_again(env):
    world.down.add("charge")
    run = await env.client.start(parent_of_a_question)
    await env.settle()
    await env.client.run("asker").signal(approve, "yes")
    assert await outcome(env, run) == "failed"
    world.down.clear()
    await run.retry(step=1)
    assert await outcome(env, run) == "running"
    await env.client.run("asker").signal(approve, "yes")
    assert await outcome(env, run) == "CHARGE"

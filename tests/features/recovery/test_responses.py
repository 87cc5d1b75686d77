"""What a retry does again depends on how the code responded to each failure."""

import asyncio
from contextlib import suppress

import pytest

from retoma import (
    ActivityError,
    InvalidArgument,
    RunClosed,
    Signal,
    activity,
    deadline,
    emit,
    other_run,
    sleep,
    uuid4,
    workflow,
)
from tests.features.recovery.app import (
    approve,
    chain,
    do,
    failed,
    later,
    outcome,
    retry_as_advised,
    world,
)
from tests.support.waiting import until

order = Signal("order", str)


def bug():
    if "bug" in world.down:
        raise KeyError("typo")


# Errors and timeouts


@workflow
async def by_hand(seconds: float | None) -> str:
    with suppress(ActivityError, TimeoutError):
        async with asyncio.timeout(seconds):
            return await do("card")
    how = await approve.receive(prompt="The card failed. How was it paid?")
    bug()
    return how


@pytest.mark.parametrize("seconds", [None, 0.2])
@pytest.mark.parametrize("ending", ["failed", "timed_out"])
async def test_a_failure_that_led_to_a_question_stays(env, seconds, ending):
    (world.hanging if seconds else world.down).add("card")
    world.down.add("bug")
    run = await env.client.start(by_hand, seconds, deadline="1h")
    await env.settle()
    if ending == "failed":
        await run.signal(approve, "cash")
    assert await outcome(env, run, "2h") == ending
    world.reset()
    await run.retry()
    if ending == "timed_out":
        await run.signal(approve, "cash")
    assert (await outcome(env, run), world.requests) == ("cash", [])


@workflow
async def batch(names: list[str], undoes: bool) -> list[str]:
    async def one(name):
        await do(f"check {name}")
        await sleep(0.05)
        return await do(f"pay {name} {uuid4()}")

    results = await asyncio.gather(*map(one, names), return_exceptions=True)
    for result in results:
        if isinstance(result, Exception):
            if undoes:
                await do("undo all")
            raise result
    return [result[:5] for result in results]


async def test_tasks_that_only_went_on_keep_their_steps(client):
    run = await failed(client, batch, list("abcd"), False, at=["check a", "check c"])
    await run.retry()
    assert await run.result() == ["PAY A", "PAY B", "PAY C", "PAY D"]
    assert sorted(it[:5] for it in world.done if "pay" in it) == [
        "pay a",
        "pay b",
        "pay c",
        "pay d",
    ]


async def test_an_undo_outside_an_except_block_is_an_undo_too(env):
    run = await failed(env.client, batch, list("ab"), True, at=["check a"])
    with pytest.raises(InvalidArgument, match="may have undone"):
        await run.retry()


@workflow
async def timed(scope: bool, waits: bool, cleans_up: bool) -> str:
    try:
        async with (deadline if scope else asyncio.timeout)(0.3):
            await do("a")
            return await (approve.receive() if waits else do("b"))
    finally:
        if cleans_up:
            await do("log")


@pytest.mark.parametrize("scope", [False, True])
@pytest.mark.parametrize(("waits", "cleans_up"), [(False, False), (False, True), (True, False)])
async def test_a_timeout_that_ended_the_run_begins_again(env, scope, waits, cleans_up):
    world.hanging.add("b")
    run = await failed(env.client, timed, scope, waits, cleans_up, at=[])
    world.hanging.clear()
    await (retry_as_advised(run) if cleans_up else run.retry())
    if waits:
        await run.signal(approve, "B")
    assert await run.result() == "B"
    assert world.done.count("a") == 1


# Answers


@activity
async def quote() -> int:
    world.done.append("quote")
    return 100 * (world.done.count("quote") if "prices" in world.hanging else 1)


@workflow
async def quoted(hook: bool) -> str:
    prompt = f"Pay {await quote()}?"
    await (approve.hook("t", prompt=prompt).receive() if hook else approve.receive(prompt=prompt))
    try:
        return await do("pay")
    except ActivityError:
        await do("release")
        raise


@pytest.mark.parametrize("hook", [False, True])
@pytest.mark.parametrize("changes", [False, True])
async def test_an_answer_counts_only_for_the_question_that_it_answered(env, hook, changes):
    world.down.add("pay")
    run = await env.client.start(quoted, hook)
    await env.settle()
    await (env.client.resume("t", "yes") if hook else run.signal(approve, "yes"))
    assert await outcome(env, run) == "failed"
    world.down.clear()
    world.hanging.update(["prices"] * changes)
    await run.retry(step=1)
    assert await outcome(env, run) == ("running" if changes else "PAY")
    assert [it.prompt async for it in env.client.approvals()] == ["Pay 200?"] * changes


# Children and other runs


@workflow
async def changes_its_mind() -> None:
    await (await later.start("card")).cancel()
    await do("transfer")
    await sleep(600)


async def test_a_child_that_the_code_cancelled_stays_cancelled(env):
    run = await failed(env.client, changes_its_mind, at=["transfer"])
    await env.settle()
    await run.retry()
    await run.result()
    assert world.done == ["transfer"]


@workflow
async def starter(names: list[str]) -> list[list[str]]:
    children = []
    for name in names:
        children.append(await chain.start([name]))
        await sleep(1)
    return [await child for child in children]


@pytest.mark.parametrize("mended", ["abcde", "a"])
async def test_started_children_go_on_together_however_often(env, mended):
    down = list("abcde")
    run = await failed(env.client, starter, down, at=down)
    while down:
        down = down[len(mended) :]
        world.down.update(down)
        await run.retry()
        result = await outcome(env, run, 10)
        world.down.clear()
    assert (result, sorted(world.done)) == ([[it] for it in "ABCDE"], list("abcde"))


@workflow
async def clerk() -> list[str]:
    await do("prepare")
    done = []
    while (name := await order.receive()) != "end":
        done.append(await do(name))
    return done


@workflow
async def manager(is_lenient: bool) -> list[str]:
    child = await clerk.start()
    await sleep(5)
    with suppress(*[RunClosed] * is_lenient):
        await child.signal(order, "pay")
    await sleep(5)
    try:
        await do("ship")
    except ActivityError:
        await do("release")
        raise
    with suppress(RunClosed):
        await child.signal(order, "end")
    return await child


@pytest.mark.parametrize(
    ("down", "is_lenient"), [("prepare", False), ("prepare", True), ("ship", False)]
)
async def test_a_child_gets_each_of_its_parent_s_signals_once(env, down, is_lenient):
    run = await failed(env.client, manager, is_lenient, at=[down])
    await env.settle()
    await (retry_as_advised(run) if is_lenient or down == "ship" else run.retry())
    assert await run.result() == ["PAY"]
    assert world.done.count("pay") == 1


async def test_a_child_that_starts_afresh_is_sent_its_signals_again(env):
    run = await failed(env.client, manager, False, at=["ship"])
    await env.settle()
    await run.retry(step=1)
    assert await run.result() == ["PAY"]
    assert world.done == ["prepare", "pay", "release", "prepare", "pay", "ship"]
    assert len(world.keys_of("pay")) == 1


@workflow
async def sender() -> None:
    sending = asyncio.ensure_future(other_run("clerk").signal(order, "credit"))
    await do("check")
    await sending


async def test_a_signal_that_was_on_its_way_is_delivered_once(served, monkeypatch):
    await served.worker(clerk, sender, do)
    outbox, may_deliver = served.main.engine.outbox, asyncio.Event()

    async def deliver(*message, deliver=outbox._deliver):
        await may_deliver.wait()
        await deliver(*message)

    monkeypatch.setattr(outbox, "_deliver", deliver)
    book = await served.client.start(clerk, id="clerk")
    run = await failed(served.client, sender, at=["check"])
    may_deliver.set()
    await until(lambda: "credit" in world.done)
    await run.retry()
    await run.result()
    await book.signal(order, "end")
    assert await book.result() == ["CREDIT"]


@workflow
async def with_a_named_child(name: str) -> list[str]:
    return await chain.options(id="named")([name])


async def test_a_restart_s_named_child_takes_its_id_over(client):
    for name in "abc":
        result = await client.execute(with_a_named_child, name, id="one", if_ended="restart")
        assert result == [name.upper()]


# Streams


@workflow
async def talker(names: list[str]) -> None:
    async def one(name):
        await emit(await do(name))

    await emit("hello")
    await asyncio.gather(*map(one, names))
    await emit("before")
    bug()
    await emit("after")


@pytest.mark.parametrize(("names", "down"), [("abc", "c"), ("abc", "a"), ("a", "bug"), ("", "bug")])
async def test_each_chunk_is_emitted_once(client, names, down):
    run = await failed(client, talker, list(names), at=[down])
    await run.retry()
    chunks = sorted([chunk.value async for chunk in run.stream()])
    assert chunks == [*names.upper(), "after", "before", "hello"]

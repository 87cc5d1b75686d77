"""Retries follow one another, and meet events, forks, limits and `continue_as_new`."""

import asyncio
from contextlib import suppress

import pytest

from retoma import (
    ActivityError,
    Concurrency,
    InvalidArgument,
    Rate,
    Retry,
    Signal,
    activity,
    activity_info,
    continue_as_new,
    emit,
    step,
    wait_for_event,
    workflow,
)
from tests.features.recovery.app import (
    approve,
    chain,
    charge_or_release,
    do,
    failed,
    later,
    outcome,
    world,
)
from tests.support.waiting import until, until_status

order = Signal("order", str)
shipped = Signal("shipped", str)
ONCE = Retry(attempts=1)


# Answers and events


@activity
async def quote() -> int:
    return 200 if "prices" in world.hanging else 100


@workflow
async def quoted(hook: bool) -> str:
    prompt = f"Pay {(amount := await quote())}?"
    await (approve.hook("t", prompt=prompt).receive() if hook else approve.receive(prompt=prompt))
    await do("check")
    await charge_or_release()
    return f"paid {amount}"


@pytest.mark.parametrize("hook", [False, True])
@pytest.mark.parametrize("first", ["retry", "fork"])
async def test_an_answer_keeps_its_prompt_through_two_retries(env, hook, first):
    world.down.update(["check", "charge"])
    run = await env.client.start(quoted, hook)
    await env.settle()
    await (env.client.resume("t", "yes") if hook else run.signal(approve, "yes"))
    assert await outcome(env, run) == "failed"
    world.down.remove("check")
    run = await run.fork() if first == "fork" else await run.retry() and run
    assert await outcome(env, run) == "failed"
    world.down.clear()
    world.hanging.add("prices")
    await run.retry(step=1)
    assert await outcome(env, run) == "running"


@workflow
async def on_event(first: bool) -> str:
    if not first:
        await do("reserve")
    parcel = await wait_for_event(shipped)
    return parcel + await charge_or_release()


@pytest.mark.parametrize("first", [False, True])
async def test_step_1_finds_the_event_again(env, first):
    world.down.add("charge")
    run = await env.client.start(on_event, first)
    await env.client.publish(shipped, "p")
    assert await outcome(env, run) == "failed"
    world.down.clear()
    await run.retry(step=1)
    assert await outcome(env, run, 3600) == "pCHARGE"


@workflow
async def event_loop() -> list[str]:
    return [await do(await wait_for_event(shipped)) for _ in range(3)]


async def test_events_come_once_each_over_two_retries(env):
    world.down.update("ab")
    run = await env.client.start(event_loop)
    for name in "abc":
        await env.client.publish(shipped, name)
        await env.settle()
    for name in "ab":
        assert await outcome(env, run) == "failed"
        world.down.remove(name)
        await run.retry()
    assert await outcome(env, run) == list("ABC")


@workflow
async def waits_in_its_handler() -> str:
    try:
        await do("charge")
    except ActivityError:
        await wait_for_event(shipped)
        raise
    return await wait_for_event(shipped)


async def test_an_event_of_a_dropped_step_is_found_again(env):
    world.down.add("charge")
    run = await env.client.start(waits_in_its_handler)
    await env.client.publish(shipped, "p")
    assert await outcome(env, run) == "failed"
    world.down.clear()
    await run.retry(step=1)
    assert await outcome(env, run, 3600) == "p"


# Steps that were cut short


async def pair():
    async with asyncio.TaskGroup() as group:
        group.create_task(do("slow"))
        group.create_task(do("charge"))


@workflow
async def beside_a_question() -> str:
    results = await asyncio.gather(pair(), approve.receive(), return_exceptions=True)
    if results[0]:
        raise results[0]
    return results[1]


async def test_a_step_cut_short_before_a_signal_runs_again(env):
    world.down.add("charge")
    world.hanging.add("slow")
    run = await env.client.start(beside_a_question)
    await env.settle()
    await run.signal(approve, "yes")
    assert await outcome(env, run) == "failed"
    world.reset()
    await run.retry()
    assert await outcome(env, run, 86400) == "yes", (await run.describe()).explanation


@workflow
async def falls_back() -> str:
    with suppress(ExceptionGroup):
        await pair()
    return await do("last")


async def test_step_at_a_failure_that_cut_an_earlier_step(env):
    world.hanging.add("slow")
    run = await failed(env.client, falls_back, at=["charge", "last"])
    world.reset()
    await run.retry(step=2)
    assert await outcome(env, run, 86400) == "LAST", (await run.describe()).explanation


# continue_as_new


@workflow
async def inbox(done: list[str]) -> list[str]:
    if (name := await order.receive()) == "end":
        return done
    continue_as_new([*done, await do(name)])


async def test_queued_signals_survive_retries_across_generations(env):
    world.hanging.add("a")
    world.down.update("bc")
    run = await env.client.start(inbox, [])
    for name in [*"abcd", "end"]:
        await run.signal(order, name)
    await until(lambda: world.keys_of("a"))
    await run.terminate()
    world.hanging.clear()
    await run.retry(step=1)
    for name in "bc":
        assert await outcome(env, run) == "failed"
        world.down.remove(name)
        await run.retry()
    assert await outcome(env, run) == list("ABCD")


@workflow
async def patient(turn: int) -> str:
    if turn:
        return await order.receive()
    try:
        await do("charge")
    except ActivityError:
        await approve.receive(prompt="Seen the failure?")
        raise
    continue_as_new(1)


async def test_a_held_signal_survives_continue_as_new(env):
    world.down.add("charge")
    run = await env.client.start(patient, 0)
    await env.settle()
    await run.signal(order, "next")
    await run.signal(approve, "seen")
    assert await outcome(env, run) == "failed"
    world.down.clear()
    await run.retry()
    assert await outcome(env, run) == "next"


# Detached children


@workflow
async def with_detached(awaits: bool) -> str:
    child = await later.options(detached=True).start("payout")
    await do("a")
    await do("b")
    return await child if awaits else "PAYOUT"


@pytest.mark.parametrize("pause", [0, 100])
@pytest.mark.parametrize("awaits", [False, True])
async def test_a_detached_child_runs_once_over_two_retries(env, awaits, pause):
    world.down.update("ab")
    run = await env.client.start(with_detached, awaits)
    for name in "ab":
        assert await outcome(env, run, pause) == "failed"
        world.down.remove(name)
        await run.retry()
    assert await outcome(env, run, 100) == "PAYOUT"
    assert world.done.count("payout") == 1


async def test_a_retry_of_a_fork_starts_no_second_detached_child(env):
    world.down.add("a")
    run = await env.client.start(with_detached, True)
    assert await outcome(env, run) == "failed"
    world.down.clear()
    fork = await run.fork()
    assert await outcome(env, fork) == "failed"
    with pytest.raises(InvalidArgument, match="belongs to the run that was forked"):
        await fork.retry()
    await outcome(env, fork, 100)
    assert world.done.count("payout") == 1


# Limits


@activity(
    retry=Retry(attempts=1, then="block"),
    limits=[Concurrency("one", 1), Rate("many", 1000)],
)
async def limited(name: str) -> str:
    world.requests.append(("in", activity_info().idempotency_key))
    try:
        await asyncio.sleep(0.02)
        return await do.fn(name)
    finally:
        world.requests.append(("out", ""))


@workflow
async def uses_a_limit(name: str) -> list[str]:
    return await asyncio.gather(limited(name), limited(name * 2))


async def test_limits_hold_through_blocking_and_retry(client):
    world.down.update(["a", "aa", "b"])
    runs = [await client.start(uses_a_limit, name) for name in "abc"]
    assert await runs[2].result() == ["C", "CC"]
    await until(lambda: len(world.requests) == 18)
    for run in runs[:2]:
        await until_status(run, "blocked")
    await runs[1].terminate()
    world.down.clear()
    await asyncio.gather(runs[0].retry(), runs[1].retry(step=1))
    assert [await run.result() for run in runs[:2]] == [["A", "AA"], ["B", "BB"]]
    doors = [name for name, _ in world.requests if name in ("in", "out")]
    assert doors == ["in", "out"] * (len(doors) // 2)


# Forks


@workflow
async def mixed(names: list[str]) -> list[str]:
    async def call() -> str:
        return await do.fn("inline")

    await emit(first := await step("s", call, retry=ONCE))
    by = await approve.receive()
    children = await asyncio.gather(*(chain([name]) for name in names))
    return [first, by, *(it for [it] in children), await do("last")]


@pytest.mark.parametrize("at", [2, 4, 5])
async def test_a_fork_of_a_run_that_was_retried_three_times(env, at):
    world.down.update(["inline", "x", "last"])
    run = await env.client.start(mixed, list("xy"))
    await run.signal(approve, "ana")
    for name in ["inline", "x", "last"]:
        assert await outcome(env, run) == "failed"
        world.down.remove(name)
        await run.retry()
    expected = ["INLINE", "ana", "X", "Y", "LAST"]
    assert await outcome(env, run) == expected
    assert [chunk.value async for chunk in run.stream()] == ["INLINE"]
    assert await outcome(env, await run.fork(at)) == expected
    assert all(len(world.keys_of(name)) == 1 for name, _ in world.requests)


async def test_a_retry_of_a_fork_with_children(env):
    world.down.update(["x", "last"])
    run = await env.client.start(mixed, list("xy"))
    await run.signal(approve, "ana")
    assert await outcome(env, run) == "failed"
    fork = await run.fork()
    for name in ["x", "last"]:
        assert await outcome(env, fork) == "failed"
        world.down.remove(name)
        await fork.retry()
    assert await outcome(env, fork) == ["INLINE", "ana", "X", "Y", "LAST"]
    assert all(len(world.keys_of(name)) == 1 for name, _ in world.requests)

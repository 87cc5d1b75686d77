import asyncio

import pytest

from retoma import (
    ActivityError,
    ChildError,
    DeadlineExceeded,
    HookTaken,
    InvalidArgument,
    RunCancelled,
    RunExists,
    RunFailed,
    continue_as_new,
    deadline,
    emit,
    now,
    other_run,
    random,
    sleep,
    step,
    uuid4,
    wait_for_event,
    workflow,
)
from retoma_server.core.run import PAGE_SIZE
from tests.features.forks.app import chain, do, go, listener, world


async def failed(client, flow, *args, at, **options):
    world.broken.add(at)
    run = await client.start(flow, *args, **options)
    with pytest.raises(RunFailed, match=f"{at} is broken"):
        await run.result()
    world.mend()
    return run


async def test_a_fork_begins_at_the_step_that_failed_and_leaves_its_source_alone(app):
    await app.worker(chain, do)
    source = await failed(app.client, chain, list("abc"), at="b", labels={"team": "x"})
    history = [event.kind for event in await source.history()]
    fork = await source.fork()
    assert await fork.result() == list("ABC")
    assert world.done == list("bc")
    assert (await fork.describe()).labels == {"team": "x"}
    assert [event.kind for event in await source.history()] == history


async def test_a_bad_step_and_a_used_id_are_refused(env):
    source = await failed(env.client, chain, list("ab"), at="b")
    for number in (0, -1, 4):
        with pytest.raises(InvalidArgument, match="choose one from 1 to 3"):
            await source.fork(number)
    assert (await source.fork(2, id="again")).id == (await source.fork(2, id="again")).id
    with pytest.raises(RunExists, match="a fork at step 2"):
        await source.fork(1, id="again")
    with pytest.raises(RunExists):
        await source.fork(id=source.id)


@workflow
async def everything() -> list[str]:
    async def branch(name, pause):
        await sleep(pause)
        return await do(name) + await do(name * 2)

    seen = [str(uuid4()), str(random().random())]
    seen += await asyncio.gather(branch("a", 20), branch("b", 10))
    try:
        await do("flaky")
    except ActivityError as error:
        seen.append(error.message)
    try:
        async with deadline(60):
            await listener()
    except DeadlineExceeded:
        seen.append("late")
    handle = await chain.start(["c"])
    seen.append(await step("inline", lambda: "I"))
    async with deadline(3600):
        seen.append(await do("d"))
    return [*seen, *await handle, await do("e")]


async def test_every_step_can_be_forked_and_forked_again(env):
    world.broken.add("flaky")
    source = await env.client.start(everything)
    expected = await source.result()
    events = await source.history()
    kinds = ("activity", "inline", "timer", "child")
    last = max(event.step for event in events if event.kind in kinds)
    steps = {e.preview.strip('["]'): e.step for e in events if e.kind in ("activity", "child")}
    del steps[""]  # the listener
    for number in range(1, last + 2):
        world.done.clear()
        fork = await source.fork(number)
        assert await fork.result() == expected
        assert sorted(world.done) == sorted(name for name, at in steps.items() if at >= number)
        assert await (await fork.fork(max(1, last + 1 - number))).result() == expected


@workflow
async def siblings() -> list[str]:
    outcomes = await asyncio.gather(*map(do, "abcd"), return_exceptions=True)
    return [outcome if isinstance(outcome, str) else "failed" for outcome in outcomes]


async def test_of_the_steps_beside_the_forked_one_only_successes_are_reused(env):
    world.broken.update("ac")
    source = await env.client.start(siblings)
    assert await source.result() == ["failed", "B", "failed", "D"]
    world.mend()
    assert await (await source.fork(3)).result() == list("ABCD")
    assert sorted(world.done) == list("acd")


@workflow
async def asking(how: str) -> list[str]:
    began = now()
    await sleep("1 day")
    if how == "signal":
        answer = await go.receive(timeout="2 days")
    elif how == "hook":
        answer = await go.hook("question").receive()
    else:
        answer = await wait_for_event(go)
    return [answer, began.isoformat(), now().isoformat(), await do("last")]


@pytest.mark.parametrize("how", ["signal", "hook", "event"])
async def test_an_earlier_answer_is_reused_and_a_later_one_is_asked_for_again(env, how):
    async def answer(run, text):
        await env.advance("25h")
        if how == "signal":
            await run.signal(go, text)
        elif how == "hook":
            await env.client.resume("question", text)
        else:
            await env.client.publish(go, text)
        return await run.result()

    source = await env.client.start(asking, how)
    first = await answer(source, "yes")
    await env.advance("1h")
    fork = await source.fork(3)
    await env.settle()
    assert (await fork.describe()).result == first
    assert await (await fork.fork(3)).result() == first
    assert (await answer(await source.fork(2), "no"))[:2] == ["no", first[1]]


@workflow
async def supervisor() -> list[str]:
    child = await listener.start()
    await child.signal(go, "hello")
    seen = [await do("a"), await do("b")]
    await child.signal(go, "bye")
    return [*seen, await child]


async def test_an_unfinished_child_starts_again_and_gets_its_signals_again(app):
    await app.worker(supervisor, listener, do)
    source = await failed(app.client, supervisor, at="b")
    world.broken.add("b")
    fork = await source.fork()
    with pytest.raises(RunFailed):
        await fork.result()
    world.mend()
    assert await (await fork.fork()).result() == ["A", "B", "hello"]
    assert world.done == ["b"]


@workflow
async def launcher(wait: bool) -> str:
    child = await listener.options(id="apart", detached=True).start()
    await do("a")
    try:
        return await child if wait else child.id
    except (ChildError, InvalidArgument) as error:
        return str(error)


@pytest.mark.parametrize(("wait", "result"), [(False, "apart"), (True, "fork from step 1")])
async def test_a_detached_child_is_not_started_twice(env, wait, result):
    fork = await (await failed(env.client, launcher, wait, at="a")).fork()
    assert result in await fork.result()
    assert len([run async for run in env.client.runs(workflow="listener")]) == 1


@workflow
async def impatient(stock: bool) -> str:
    try:
        async with (asyncio.timeout if stock else deadline)(60):
            await listener()
    except TimeoutError:
        return await do("fallback")


@pytest.mark.parametrize("stock", [False, True])
async def test_a_step_that_was_given_up_is_not_started_again(env, stock):
    fork = await (await failed(env.client, impatient, stock, at="fallback")).fork()
    assert await fork.result() == "FALLBACK"
    assert len([run async for run in env.client.runs(workflow="listener")]) == 1


@workflow
async def notifier() -> None:
    await asyncio.gather(other_run("ear").signal(go, "once"), do("a"))
    await do("b")


async def test_a_signal_sent_beside_the_forked_step_is_not_sent_again(env):
    ear = await env.client.start(listener, id="ear")
    source = await failed(env.client, notifier, at="b")
    await (await source.fork(2)).result()
    await env.settle()
    assert [event.kind for event in await ear.history()].count("signal") == 1


@workflow
async def claimant() -> str:
    try:
        return await go.hook("seat").receive()
    except HookTaken:
        return await do("stand")


async def test_a_hook_that_was_taken_stays_taken(env):
    owner = await env.client.start(claimant)
    await env.settle()
    source = await failed(env.client, claimant, at="stand")
    await owner.terminate()
    assert await (await source.fork()).result() == "STAND"


@workflow
async def tidy() -> None:
    try:
        await do("a")
        await go.receive(timeout="1 day")
        await emit("heard")
    finally:
        await do("undo")
        await do("sweep")


async def test_a_cancelled_run_forks_before_its_cleanup(env):
    source = await env.client.start(tidy)
    await env.settle()
    await source.cancel()
    with pytest.raises(RunCancelled):
        await source.result()
    with pytest.raises(InvalidArgument, match="2 steps before its cleanup"):
        await source.fork(4)
    world.mend()
    fork = await source.fork()
    await fork.signal(go, "on")
    assert [chunk.value async for chunk in fork.stream()] == ["heard"]
    assert world.done == ["undo", "sweep"]


@workflow
async def rolling(left: int) -> list[str]:
    if left:
        continue_as_new(left - 1)
    return [await do(str(uuid4())), str(uuid4()), await do("last")]


async def test_a_fork_takes_up_the_latest_history(env):
    source = await env.client.start(rolling, 2)
    expected = await source.result()
    assert await (await source.fork(1)).result() == expected


async def test_more_results_than_fit_one_turn_are_reused(env):
    names = [str(number) for number in range(PAGE_SIZE + 2)]
    fork = await (await failed(env.client, chain, names, at=names[-1])).fork()
    assert await fork.result() == names
    assert world.done == names[-1:]

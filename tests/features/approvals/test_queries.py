import pytest

from retoma import Query, QueryFailed, RunNotFound, Signal, condition, random, sleep, workflow
from tests.features.approvals.app import tell, told
from tests.support.waiting import until

add = Signal("add", int)
seen = Query("seen", tuple[int, ...])


@workflow(signals=[add])
async def collector() -> int:
    numbers: list[int] = []
    seen.on(lambda: tuple(numbers))
    Query("broken").on(lambda: 1 / 0)
    Query("dice").on(lambda: random().random())
    Query("stepping").on(lambda: add.hook("t"))
    add.on(numbers.append)
    try:
        await condition(lambda: 0 in numbers)
        await sleep(0)
        return 10 // numbers[0]
    finally:
        await tell("done")


async def test_a_query_sees_all_that_was_accepted_and_changes_nothing(app):
    await app.worker(collector, tell)
    run = await app.client.start(collector)
    assert await run.query(seen) == ()
    for number in (1, 2, 3):
        await run.signal(add, number)
        assert await run.query(seen) == (1, 2, 3)[:number]

    async def settled():
        events = await run.history()
        return [event.kind for event in events].count("signal") == 3 and events

    before = await until(settled)
    for name, problem in [
        ("broken", "ZeroDivisionError"),
        ("dice", "may only read"),
        ("stepping", "may only read"),
        ("sen", "it has: broken, dice, seen, stepping"),
    ]:
        with pytest.raises(QueryFailed, match=problem):
            await run.query(name)
    assert await run.query("seen") == [1, 2, 3]
    assert (await run.history(), told) == (before, [])
    await run.signal(add, 0)
    assert await run.result() == 10


@pytest.mark.parametrize("status", ["completed", "failed", "cancelled", "terminated"])
async def test_an_ended_run_answers_with_its_last_state(env, status):
    numbers = {"completed": (1, 0), "failed": (0,)}.get(status, (1,))
    run = await env.client.start(collector)
    for number in numbers:
        await run.signal(add, number)
    await env.settle()
    if 0 not in numbers:
        await (run.cancel() if status == "cancelled" else run.terminate())
    await env.advance(1)
    assert (await run.describe()).status == status
    before = len(await run.history()), list(told)
    assert await run.query(seen) == numbers
    await env.settle()
    assert (len(await run.history()), told) == before


async def test_a_query_does_not_begin_a_delayed_run(env):
    run = await env.client.start(collector, delay="1 day", signal=(add, 0))
    assert await run.query(seen) == (0,)
    await env.settle()
    assert [event.kind for event in await run.history()] == ["created"]
    with pytest.raises(RunNotFound):
        await env.client.run("nobody").query(seen)

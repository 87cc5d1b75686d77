"""Each wait for a signal is a question of its own, and all of them are listed."""

import asyncio

import pytest

from retoma import (
    HookClosed,
    InvalidArgument,
    InvalidPayload,
    Signal,
    condition,
    continue_as_new,
    workflow,
)
from tests.features.approvals.app import NO, YES, Decision, approve, go, questions, until_asked
from tests.support.waiting import until

item = Signal("item", int)


@workflow(signals=[approve])
async def same_question_twice(by_handler: bool) -> list[bool]:
    heard: list[Decision] = []
    if by_handler:
        approve.on(heard.append)
    for count in (1, 2):
        if by_handler:
            await condition(lambda count=count: len(heard) == count, prompt="Pay?")
        else:
            heard.append(await approve.receive(prompt="Pay?"))
    return [decision.approved for decision in heard]


@pytest.mark.parametrize("by_handler", [False, True])
async def test_a_second_answer_to_one_wait_does_not_answer_the_next(app, by_handler):
    await app.worker(same_question_twice)
    run = await app.client.start(same_question_twice, by_handler)
    first = await until_asked(app.client, run)
    answers = [run.signal(approve, YES, since=first.since) for _ in range(5)]
    outcomes = await asyncio.gather(*answers, return_exceptions=True)
    assert sorted(type(it).__name__ for it in outcomes) == ["HookClosed"] * 4 + ["NoneType"]
    second = await until_asked(app.client, run)
    assert second.since > first.since
    with pytest.raises(HookClosed, match="already answered"):
        await run.signal(approve, YES, since=first.since)
    await run.signal(approve, NO, since=second.since)
    assert await run.result() == [True, False]


@workflow(signals=[approve, go])
async def moves_on(continues: bool, again: bool = False) -> bool:
    if not again:
        first = asyncio.create_task(approve.receive(prompt="10 EUR?"))
        await go.receive()
        if continues:
            continue_as_new(continues, True)
        first.cancel()
    return (await approve.receive(prompt="1,000 EUR?")).approved


@pytest.mark.parametrize("continues", [False, True])
async def test_an_answer_that_a_run_has_moved_past_is_not_used_for_the_next(app, continues):
    client, worker = app.client, await app.worker(moves_on)
    run = await client.start(moves_on, continues)
    await until_asked(client, run)
    [small] = [it for it in await questions(client) if it.prompt == "10 EUR?"]
    await app.stop(worker)
    await run.signal(go)
    await run.signal(approve, YES, since=small.since)  # no worker can say that it is too late
    await app.worker(moves_on)

    async def warnings():
        return [str(it.error) for it in await run.history() if it.kind == "warning"]

    [warning] = await until(warnings)
    assert "had already ended" in warning
    large = await until_asked(client, run)
    assert large.prompt == "1,000 EUR?"
    await run.signal(approve, NO, since=large.since)
    assert await run.result() is False


@workflow(signals=[item])
async def many(count: int, matching: bool = False) -> list[int]:
    def wait(n):
        return item.receive(prompt=str(n), match=(lambda it: it == n) if matching else None)

    return await asyncio.gather(*map(wait, range(count)))


@pytest.mark.parametrize("count", [21, 1200])
async def test_every_wait_is_listed(served, count):
    await served.worker(many)
    await until_asked(served.client, await served.client.start(many, count))
    assert [it.prompt for it in await questions(served.client)] == list(map(str, range(count)))


@pytest.mark.slow
async def test_waits_keep_their_identity_while_others_are_answered_in_any_order(app):
    await app.worker(many)
    run = await app.client.start(many, 45)
    await until_asked(app.client, run)
    asked = {int(it.prompt): it.since for it in await questions(app.client)}
    for n in [*range(19, -1, -1), 44, *range(20, 44)]:
        await run.signal(item, n, since=asked.pop(n))
        assert {int(it.prompt): it.since for it in await questions(app.client)} == asked
    assert await run.result() == list(range(45))


async def test_an_answer_that_does_not_match_its_wait_is_refused_or_shown(app):
    client, worker = app.client, await app.worker(many)
    run = await client.start(many, 2, True)
    zero = await until_asked(client, run)
    with pytest.raises(InvalidPayload, match="match="):
        await run.signal(item, 1, since=zero.since)
    await app.stop(worker)
    await run.signal(item, 1, since=zero.since)
    await app.worker(many)

    async def rejected():
        return [it for it in await questions(client) if it.rejection]

    [shown] = await until(rejected)
    assert (shown.since, shown.rejection.answer) == (zero.since, 1)
    assert len(await questions(client)) == 2


async def test_a_fork_gives_each_answer_to_the_wait_that_had_it(served):
    await served.worker(many)
    run = await served.client.start(many, 3)
    await until_asked(served.client, run)
    for asked in reversed(await questions(served.client)):
        await run.signal(item, int(asked.prompt), since=asked.since)
    assert await run.result() == await (await run.fork()).result() == [0, 1, 2]


async def test_since_must_come_from_an_approval(served):
    with pytest.raises(InvalidArgument, match="`since` of an `Approval`"):
        await served.client.run("a").signal(go, since=12.5)

"""`step`: a closure that is retried and recorded as an activity is."""

import asyncio
from decimal import Decimal

import pytest

import retoma
from retoma import ActivityError, Retry, Signal, activity_info, step, workflow
from tests.features.workflows.histories import events, fetch, until_pending
from tests.support.waiting import until, until_explained, until_status

AT_ONCE = Retry(attempts=3, first_delay=0)
go = Signal("go")


async def test_a_step_is_retried_under_one_key_and_its_input_is_never_stored(app):
    seen = []

    @workflow
    async def pays() -> Decimal:
        card = "4242" * 4

        async def pay() -> Decimal:
            seen.append((activity_info().idempotency_key, activity_info().attempt, card))
            if activity_info().attempt == 1:
                raise ConnectionError
            return Decimal("0.10")

        first = await step("pay", pay, retry=AT_ONCE)
        return first + await step("pay", lambda: pay(), result=Decimal, retry=AT_ONCE)

    await app.worker(pays)
    assert await app.client.execute(pays) == Decimal("0.20")
    keys, attempts, _ = zip(*seen, strict=True)
    assert attempts == (1, 2, 1, 2) and keys[0] == keys[1] != keys[2] == keys[3]
    rows = await fetch(app.database_url, "SELECT body FROM retoma.history")
    assert not any(b"4242" * 4 in row["body"] for row in rows)


async def test_a_step_times_out_fails_fatally_or_takes_a_chosen_key(app):
    def refuse():
        raise retoma.FatalError("no", details=activity_info().attempt)

    async def hang():
        await asyncio.Event().wait()

    @workflow
    async def tries() -> list:
        with pytest.raises(ActivityError) as timed_out:
            await step("hang", hang, timeout=0.02, retry=AT_ONCE)
        with pytest.raises(ActivityError) as refused:
            await step("refuse", refuse)
        with pytest.raises(retoma.InvalidArgument, match="lambda"):
            await step("called already", hang())
        key = await step("key", lambda: activity_info().idempotency_key, idempotency_key="mine")
        return [timed_out.value.type, refused.value.details, key]

    await app.worker(tries)
    assert await app.client.execute(tries) == ["TimeoutError", 1, "mine"]


async def test_parallel_steps_run_at_once_each_with_its_own_closure(app):
    together, calls = asyncio.Barrier(8), []

    async def square(number):
        calls.append(number)
        await together.wait()
        return number**2

    @workflow
    async def squares() -> list[int]:
        steps = [step("square", lambda n=n: square(n)) for n in range(8)]
        return list(await asyncio.gather(*steps))

    await app.worker(squares)
    assert await app.client.execute(squares) == [n**2 for n in range(8)]
    assert sorted(calls) == list(range(8))


def story(calls, name="second"):
    async def second(first):
        calls.append((first, activity_info().idempotency_key))
        if len(calls) == 2:
            await asyncio.Event().wait()
        return first + 1

    @workflow
    async def resumes() -> int:
        first = await step("first", lambda: calls.append("first") or 41)
        return await step(name, lambda: second(first))

    return resumes


async def test_another_worker_replays_its_way_to_an_unfinished_step(app):
    calls = []
    worker = await app.worker(story(calls))
    run = await app.client.start("resumes")
    await until(lambda: len(calls) == 2)
    await app.stop(worker)
    await until_pending(run, "queued")
    await app.worker(story(calls))
    assert await run.result() == 42
    assert calls == ["first", (41, calls[1][1]), calls[1]]


@pytest.mark.slow
async def test_a_step_that_new_code_cannot_reach_blocks_the_run_and_costs_no_attempt(served):
    calls = []
    worker = await served.worker(story(calls))
    run = await served.client.start("resumes")
    await until(lambda: len(calls) == 2)
    await served.stop(worker)
    worker = await served.worker(story(calls, "renamed"))
    assert "inline step renamed" in (await until_status(run, "blocked")).reason
    await served.stop(worker)
    await served.worker(story(calls))
    assert await run.result() == 42
    assert [event.attempt for event in await events(run, "result")] == [1, 1]


async def test_a_running_step_outlasts_the_eviction_of_other_turns(app):
    finish = asyncio.Event()

    @workflow
    async def busy() -> bool:
        slow = asyncio.create_task(step("slow", finish.wait))
        await go.receive()
        return await slow

    await app.worker(busy, cache_size=0)
    run = await app.client.start(busy)
    await until_explained(run, "attempt 1 of slow")
    await run.signal(go)
    await until(lambda: events(run, "signal"))
    finish.set()
    assert await run.result() is True
    assert await events(run, "attempt_failed") == []

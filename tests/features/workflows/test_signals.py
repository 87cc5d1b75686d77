"""Signals: durable, ordered and buffered, and how they race timeouts."""

import asyncio

import pytest
from pydantic import BaseModel, field_validator

import retoma
from retoma import Signal, activity, condition, workflow
from tests.features.workflows.histories import events, until_database_time, until_pending
from tests.support.waiting import until_explained


class Decision(BaseModel):
    approved: bool
    order: str = ""

    @field_validator("order")
    @classmethod
    def in_capitals(cls, order):
        if order != order.upper():
            raise ValueError("must be in capitals")
        return order


approve = Signal("approve", Decision)
number = Signal("number", int)
stop = Signal("stop")


@activity
async def echo(value: int) -> int:
    return value


@workflow(signals=[approve])
async def by_condition(timeout: float) -> bool | None:
    decisions = []
    approve.on(decisions.append)
    if not await condition(lambda: bool(decisions), timeout=timeout):
        return None
    return decisions[0].approved


@workflow(signals=[approve])
async def by_receive(timeout: float) -> bool | None:
    decision = await approve.receive(timeout)
    return decision and decision.approved


@workflow(signals=[number, stop])
async def collect(count: int) -> list[int]:
    return [await number.receive() for _ in range(count)]


both_dialects = pytest.mark.parametrize("approval", [by_condition, by_receive], ids=repr)


async def test_signals_sent_with_no_worker_arrive_once_and_in_order(app):
    run = await app.client.start(collect, 3)
    for value in (0, 2, 1):
        await run.signal(number, value)
    await app.worker(collect)
    assert await run.result() == [0, 2, 1]
    assert [event.payload for event in await events(run, "signal")] == [0, 2, 1]


async def test_an_inbox_of_several_pages_keeps_its_order(app):
    run = await app.client.start(collect, 1100)
    await run.signal(number, 0)
    await asyncio.gather(*(run.signal(number, value) for value in range(1, 1100)))
    await app.worker(collect)
    result = await run.result()
    assert sorted(result) == list(range(1100))
    assert result == [event.payload for event in await events(run, "signal")]


@both_dialects
async def test_a_signal_beats_a_long_timeout_and_the_timer_is_gone(app, approval):
    await app.worker(approval)
    run = await app.client.start(approval, 4 * 3600)
    await until_explained(run, "signal 'approve'")
    await run.signal(approve, Decision(approved=False))
    assert await run.result() is False
    assert (await run.describe()).pending == []


@both_dialects
async def test_a_wait_times_out(app, approval):
    await app.worker(approval)
    assert await app.client.execute(approval, 0.02) is None


@both_dialects
async def test_a_timeout_counts_from_when_the_code_reaches_the_wait(served, approval):
    run = await served.client.start(approval, 0)
    await run.signal(approve, Decision(approved=True))
    await served.worker(approval)
    assert await run.result() is True


@pytest.mark.slow
async def test_with_everything_down_the_time_of_acceptance_decides(served):
    worker = await served.worker(by_condition, by_receive)
    early, late = [], []
    for approval in (by_condition, by_receive):
        for runs in (early, late):
            runs.append((await served.client.start(approval, 2)).id)
    timers = [await until_pending(served.client.run(id), "waiting") for id in early + late]
    await served.stop(worker)
    for id in early:
        await served.client.run(id).signal(approve, Decision(approved=True))
    await served.stop(served.main)
    await until_database_time(served.database_url, max(timer.due for (timer,) in timers))

    await served.start()
    for id in late:
        await served.client.run(id).signal(approve, Decision(approved=True))
    await served.worker(by_condition, by_receive)
    for id, (timer,) in zip(early + late, timers, strict=True):
        run = served.client.run(id)
        won = await run.result() is True
        (signal,) = await events(run, "signal") or [None]
        # On a slow machine an early signal may be late too. The rule holds either way.
        assert won == (signal is not None and signal.at < timer.due)
        assert not (won and id in late)


async def test_match_picks_from_the_buffer_and_leaves_the_rest_in_order(app):
    @workflow
    async def picky() -> list[str]:
        await stop.receive()
        by_path = await approve.receive(match={"order": "C", "approved": True})
        by_predicate = await approve.receive(match=lambda decision: not decision.approved)
        rest = [await approve.receive(), await approve.receive()]
        assert await approve.receive(timeout=0) is None
        return [decision.order for decision in (by_path, by_predicate, *rest)]

    await app.worker(picky)
    run = await app.client.start(picky)
    for order in "ABCD":
        await run.signal(approve, Decision(approved=order != "B", order=order))
    await run.signal(stop)
    assert await run.result() == ["C", "B", "A", "D"]


async def test_a_predicate_that_raises_ends_its_wait_and_keeps_the_signal(app):
    @workflow
    async def careless() -> int:
        with pytest.raises(ZeroDivisionError):
            await number.receive(match=lambda value: 1 / value)
        await stop.receive()
        return await number.receive()

    await app.worker(careless)
    run = await app.client.start(careless, signal=(number, 0))
    assert "'number'" not in (await until_explained(run, "signal 'stop'")).explanation
    await run.signal(stop)
    assert await run.result() == 0


async def test_a_waiting_receive_goes_first_and_the_handler_gets_the_rest(app):
    @workflow
    async def shared() -> list[int]:
        handled = []
        await stop.receive()
        number.on(handled.append)
        received = await number.receive()
        await condition(lambda: len(handled) == 2)
        return [received, *handled]

    run = await app.client.start(shared, signal=(number, 1))
    await run.signal(stop)
    await run.signal(number, 2)
    await run.signal(number, 3)
    await app.worker(shared)
    assert await run.result() == [2, 1, 3]


async def test_async_handlers_run_activities_and_a_lock_keeps_them_in_order(app):
    @workflow
    async def handles() -> list[int]:
        done, lock = [], asyncio.Lock()

        @number.on
        async def handle(value):
            async with lock:
                done.append(await echo(value))

        await condition(lambda: len(done) == 5)
        return done

    await app.worker(handles, echo)
    run = await app.client.start(handles)
    for value in range(5):
        await run.signal(number, value)
    assert await run.result() == [0, 1, 2, 3, 4]


async def test_an_error_in_a_handler_fails_the_run(app):
    async def later(value):
        await echo(value)
        1 / value

    @workflow
    async def fragile(at_once: bool) -> None:
        number.on((lambda value: 1 / value) if at_once else later)
        await condition(lambda: False)

    await app.worker(fragile, echo)
    for at_once in (True, False):
        with pytest.raises(retoma.RunFailed, match="ZeroDivisionError"):
            await (await app.client.start(fragile, at_once, signal=(number, 0))).result()


async def test_a_cancelled_receive_gives_back_the_signal_that_it_was_handed(app):
    @workflow
    async def changes_its_mind() -> int:
        def cancel_meanwhile(_):
            asyncio.get_running_loop().call_soon(first.cancel)
            return True

        first = asyncio.create_task(number.receive(match=cancel_meanwhile))
        await asyncio.wait([first])
        assert first.cancelled()
        return await number.receive()

    await app.worker(changes_its_mind)
    run = await app.client.start(changes_its_mind, signal=(number, 7))
    assert await run.result() == 7


async def test_a_repeated_key_is_dropped_also_after_the_end(app):
    await app.worker(collect)
    run = await app.client.start(collect, 2)
    await asyncio.gather(*(run.signal(number, 1, key="a") for _ in range(5)))
    await run.signal(number, 9, key="a")
    await run.signal(number, 2, key="b")
    assert await run.result() == [1, 2]
    await run.signal(number, 2, key="b")
    with pytest.raises(retoma.RunClosed, match="completed"):
        await run.signal(number, 3, key="c")


async def test_signal_with_start_starts_once_and_signals_each_time(app):
    await app.worker(collect)
    starts = [app.client.start(collect, 4, id="cart", signal=(number, n)) for n in range(4)]
    runs = await asyncio.gather(*starts)
    assert sorted(await runs[0].result()) == [0, 1, 2, 3]
    assert len([run async for run in app.client.runs()]) == 1


async def test_bad_signals_are_refused_or_recorded_and_never_delivered(app):
    worker = await app.worker(by_receive)
    run = await app.client.start(by_receive, 3600)
    with pytest.raises(retoma.InvalidPayload, match="Did you mean 'approve'"):
        await run.signal("aprove", {"approved": True})
    with pytest.raises(retoma.InvalidPayload, match="at 'approved'"):
        await run.signal("approve", {"approved": "perhaps"})
    with pytest.raises(retoma.InvalidPayload):
        await run.signal(approve, "yes")
    with pytest.raises(retoma.RunNotFound, match="'nobody'"):
        await app.client.run("nobody").signal(approve, Decision(approved=True))
    # Only the worker has the model's own validators.
    invalid = {"approved": False, "order": "small"}
    with pytest.raises(retoma.InvalidPayload, match="must be in capitals"):
        await run.signal("approve", invalid)
    await app.stop(worker)
    await run.signal("approve", invalid)
    await run.signal("approve", {"approved": True})
    await app.worker(by_receive)
    assert await run.result() is True
    (rejected,) = await events(run, "rejected")
    assert "must be in capitals" in rejected.error.message
    assert len(await events(run, "signal")) == 2


async def test_closing_records_the_signals_left_unread(app):
    run = await app.client.start(collect, 1, signal=stop)
    for value in (1, 2, 3):
        await run.signal(number, value)
    await app.worker(collect)
    assert await run.result() == [1]
    unread = [(event.name, event.payload) for event in await events(run, "unread")]
    assert unread == [("stop", True), ("number", 2), ("number", 3)]

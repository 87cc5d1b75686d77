import asyncio
import threading
from contextlib import suppress

import pytest

import retoma
from retoma import DeadlineExceeded, Retry, RunCancelled, activity, deadline, workflow
from tests.features.deadlines.stage import (
    ended,
    events,
    go,
    hang,
    journal,
    note,
    opened,
    outcome,
    seen,
    tidy,
    with_enough_time,
)
from tests.support.waiting import until, until_described, until_status

pay = hang.options(cancellable=False)


async def test_a_cancel_interrupts_at_once_then_cleans_up_and_a_second_does_nothing(staffed):
    run = await staffed.client.start(tidy, "work", id="r")
    await seen("work started")
    await run.cancel("first")
    await run.cancel("second")
    with pytest.raises(RunCancelled, match=r"^run 'r' was cancelled: first$"):
        await run.result()
    assert journal == ["work started", "work stopped", "work tidied"]
    history = await run.history()
    await run.cancel()
    await run.terminate()
    assert len(await run.history()) == len(history)
    kinds = [event.kind for event in history]
    assert [kinds.count(kind) for kind in ("stopping", "cancel", "closed")] == [1, 1, 1]


async def test_a_cancel_before_the_first_turn_needs_no_worker(served):
    run = await served.client.start(tidy, "work")
    await run.cancel()
    assert (await run.describe()).status == "cancelled"


async def test_terminate_skips_cleanup_and_says_so(staffed):
    run = await staffed.client.start(tidy, "work")
    await seen("work started")
    await run.terminate("now")
    with pytest.raises(RunCancelled, match="terminated: now"):
        await run.result()
    await seen("work stopped")
    assert "skipped" in (await events(run, "cleanup_cut"))[0].error.message
    assert [event.name for event in await events(run, "activity")] == ["hang"]


@workflow
async def busy() -> None:
    id = retoma.run_info().id
    try:
        while True:
            await note(id)
    finally:
        await note(f"{id} tidied")


async def test_a_cancel_at_every_position_of_a_loop_ends_it_once(staffed):
    async def cancel_at(position):
        run = await staffed.client.start(busy)
        await until(lambda: journal.count(run.id) >= position, pause=0.001)
        await asyncio.gather(run.cancel(), run.cancel())
        assert isinstance(await outcome(run.result()), RunCancelled)
        assert journal.count(f"{run.id} tidied") == len(await events(run, "cancel")) <= 1
        assert position == 0 or f"{run.id} tidied" in journal
        assert len(await events(run, "closed")) == 1

    await asyncio.gather(*map(cancel_at, range(10)))


@workflow
async def brief() -> str:
    await retoma.sleep(0.1)
    return await note("done")


@workflow
async def witness(id: str, budget: float) -> str:
    try:
        return await brief.options(id=id, deadline=budget)()
    except (DeadlineExceeded, RunCancelled) as error:
        return type(error).__name__


async def test_when_a_cancel_a_deadline_and_a_completion_race_all_observers_agree(staffed):
    statuses = {"done": "completed", "DeadlineExceeded": "timed_out", "RunCancelled": "cancelled"}

    async def race(number):
        child = staffed.client.run(f"child-{number}")
        parent = await staffed.client.start(witness, child.id, 0.15 + number % 5 * 0.1)
        await asyncio.sleep(0.1 + number // 5 * 0.1)
        with suppress(retoma.RunNotFound):
            await child.cancel()
        told = await parent.result()
        if isinstance(await outcome(child.describe()), retoma.RunNotFound):
            assert told == "DeadlineExceeded"  # no time was left to start it
            return
        heard = await outcome(child.result())
        assert told == (heard if isinstance(heard, str) else type(heard).__name__)
        assert (await ended(child)).status == statuses[told]
        assert len(await events(child, "closed")) == 1

    await asyncio.gather(*map(race, range(20)))


@activity
def stubborn_thread() -> str:
    journal.append("thread started")
    while not retoma.activity_info().cancelled:
        threading.Event().wait(0.01)
    journal.append("thread returned")
    return "late"


@activity
async def stubborn_task() -> str:
    with suppress(asyncio.CancelledError):
        await hang("task")
    return "late"


@workflow
async def stubborn() -> None:
    try:
        await asyncio.gather(stubborn_thread(), stubborn_task())
    finally:
        await hang("cleanup")


async def test_a_thread_sees_the_cancel_and_late_results_are_refused(staffed):
    run = await staffed.client.start(stubborn)
    await seen("thread started", "task started")
    await run.cancel()
    await seen("thread returned", "task stopped")
    opened.add("cleanup")
    assert (await ended(run)).status == "cancelled"
    assert [event.payload for event in await events(run, "result")] == ["cleanup"]


@workflow
async def races(how: str) -> None:
    if how == "task group":
        with suppress(ExceptionGroup):
            async with asyncio.TaskGroup() as group:
                group.create_task(hang(how))
                await go.receive()
                raise ValueError
    else:
        loser = asyncio.create_task(tidy(how) if how == "child" else hang(how))
        await asyncio.wait(
            [loser, asyncio.create_task(go.receive())], return_when="FIRST_COMPLETED"
        )
        loser.cancel()
    await go.receive()


async def test_a_cancelled_task_stops_its_work_while_the_run_goes_on(staffed):
    async def check(how):
        run = await staffed.client.start(races, how)
        await seen(f"{how} started")
        await run.signal(go)
        await seen(f"{how} stopped")
        await run.signal(go)
        await run.result()

    await asyncio.gather(*map(check, ["activity", "child", "task group"]))
    await seen("child tidied")


@activity(retry=Retry(first_delay="1h", max_delay="1h", jitter=False))
async def failing() -> None:
    raise ConnectionError


@workflow
async def waits_its_turn() -> None:
    try:
        await asyncio.gather(failing(), note.options(queue="elsewhere")("queued"))
    finally:
        await note.options(queue="elsewhere")("cleanup")


async def test_queued_and_backing_off_activities_never_start(staffed):
    run = await staffed.client.start(waits_its_turn)
    await until_described(run, lambda it: {s.state for s in it.pending} == {"queued", "retrying"})
    await run.cancel()
    assert all(step.step > 2 for step in (await run.describe()).pending)
    await staffed.worker(note, queue="elsewhere")
    await ended(run)
    assert journal == ["cleanup"]


@workflow
async def acts_on_a_signal() -> None:
    try:
        await go.receive()
        await asyncio.gather(note("acted"), pay("paid"), tidy.options(detached=True)("child"))
    finally:
        await note("cleanup")


async def test_steps_issued_before_the_code_sees_the_cancel_never_start(staffed, sources):
    run = await staffed.client.start(acts_on_a_signal)
    await until_described(run, lambda it: "signal 'go'" in it.explanation)
    await staffed.stop(staffed.staff)
    await run.signal(go)
    await run.cancel()
    await staffed.worker(*sources)
    assert (await ended(run)).status == "cancelled"
    assert journal == ["cleanup"]
    assert [each.id async for each in staffed.client.runs()] == [run.id]


@workflow(cleanup=0.2)
async def never_done_tidying() -> None:
    while True:
        with suppress(asyncio.CancelledError):
            await hang("work")


@workflow
async def fails_to_tidy() -> None:
    try:
        await hang("work")
    finally:
        raise ValueError("no broom")


@pytest.mark.parametrize(
    ("flow", "why"),
    [(never_done_tidying, "cut short after 200ms"), (fails_to_tidy, "raised ValueError: no broom")],
)
async def test_cleanup_that_does_not_finish_is_recorded(staffed, flow, why):
    run = await staffed.client.start(flow)
    await seen("work started")
    await run.cancel()
    assert (await ended(run)).status == "cancelled"
    assert why in (await events(run, "cleanup_cut"))[0].error.message
    await until(lambda: journal.count("work started") == journal.count("work stopped"))


@workflow
async def tidies_in_steps() -> None:
    try:
        await hang("work")
    finally:
        await note("first")
        await go.receive()
        await asyncio.gather(note("second"), brief())


async def test_cleanup_is_durable_and_may_wait_and_start_children(staffed, sources):
    run = await staffed.client.start(tidies_in_steps)
    await seen("work started")
    await run.cancel()
    await until(lambda: events(run, "result"))
    await staffed.stop(staffed.staff)
    await staffed.worker(*sources)
    await run.signal(go)
    assert (await ended(run)).status == "cancelled"
    assert sorted(journal[2:]) == ["done", "first", "second"]
    assert not await events(run, "cleanup_cut")


async def test_a_blocked_run_ends_when_cancelled(served):
    @workflow(name="acts_on_a_signal")
    async def edited() -> None:
        await note("new")

    worker = await served.worker(acts_on_a_signal)
    run = await served.client.start(acts_on_a_signal)
    await until_described(run, lambda it: "signal 'go'" in it.explanation)
    await served.stop(worker)
    await served.worker(edited)
    await run.signal(go)
    await until_status(run, "blocked")
    await run.cancel()
    assert (await ended(run)).status == "cancelled"
    assert "blocked" in (await events(run, "cleanup_cut"))[0].error.message


# cancellable=False


@workflow
async def purchase(scope: float | None = None) -> None:
    try:
        async with deadline(scope or 1000), asyncio.TaskGroup() as group:
            group.create_task(pay("payment"))
            group.create_task(hang("sibling"))
        await note("shipped")
    finally:
        await note("undo")


@pytest.mark.parametrize("cause", ["cancel", "deadline", "scope"])
async def test_an_undo_never_precedes_its_payment(staffed, cause):
    async def attempt(budget):
        run = await staffed.client.start(
            purchase,
            budget if cause == "scope" else None,
            deadline=budget if cause == "deadline" else None,
        )
        if cause == "cancel":
            await seen("payment started", "sibling started")
            await run.cancel()
        if cause == "deadline":
            assert isinstance(await outcome(run.result()), DeadlineExceeded)
        await until_described(run, lambda it: "sibling stopped" in journal or it.closed_at)
        opened.add("payment")
        await ended(run)
        return run

    run = await with_enough_time(attempt, "sibling stopped")
    assert journal[2:] == ["sibling stopped", "payment finished", "undo"]
    assert [it.payload for it in await events(run, "result") if it.payload] == ["payment", "undo"]
    statuses = {"cancel": "cancelled", "deadline": "timed_out", "scope": "failed"}
    assert (await run.describe()).status == statuses[cause]


async def test_terminate_interrupts_even_a_payment(once):
    run = await once.client.start(purchase)
    await seen("payment started")
    await run.cancel()
    await run.terminate()
    await seen("payment stopped")
    assert (await run.describe()).status == "terminated"


@activity(cancellable=False, retry=Retry(first_delay=0))
async def declined() -> None:
    await hang("payment")
    raise ConnectionError("declined")


@workflow
async def failing_purchase() -> None:
    try:
        await declined()
    finally:
        await note("undo")


async def test_a_payment_that_fails_after_a_cancel_is_not_retried_and_is_still_undone(staffed):
    run = await staffed.client.start(failing_purchase)
    await seen("payment started")
    await run.cancel()
    opened.add("payment")
    assert (await ended(run)).status == "cancelled"
    assert journal == ["payment started", "payment finished", "undo"]


@workflow
async def pays_then_goes_on() -> None:
    try:
        await pay("payment")
        await note("shipped")
    except asyncio.CancelledError:
        await note("undo")
        raise


async def test_nothing_follows_a_payment_that_finishes_after_a_cancel(staffed):
    run = await staffed.client.start(pays_then_goes_on)
    await seen("payment started")
    await run.cancel()
    opened.add("payment")
    assert (await ended(run)).status == "cancelled"
    assert journal == ["payment started", "payment finished", "undo"]


@workflow
async def queued_purchase(timeout: float | None) -> None:
    try:
        await asyncio.wait_for(pay.options(queue="elsewhere")("payment"), timeout)
    finally:
        await note("undo")


async def test_a_payment_that_has_not_started_is_not_waited_for(staffed):
    assert (await ended(await staffed.client.start(queued_purchase, 0.01))).status == "failed"
    run = await staffed.client.start(queued_purchase, None)
    await until_described(run, lambda it: it.pending)
    await run.cancel()
    assert (await ended(run)).status == "cancelled"
    assert journal == ["undo", "undo"]


async def test_a_cancel_that_waits_for_a_payment_survives_the_loss_of_its_worker(staffed, sources):
    run = await staffed.client.start(pays_then_goes_on)
    await seen("payment started")
    await run.cancel()
    await staffed.stop(staffed.staff)
    await staffed.worker(*sources)
    assert (await ended(run)).status == "cancelled"
    assert journal == ["payment started", "payment stopped", "undo"]

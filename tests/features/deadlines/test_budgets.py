import asyncio
from datetime import timedelta

import pytest

import retoma
from retoma import DeadlineExceeded, Retry, RunFailed, activity, deadline, remaining, workflow
from tests.features.deadlines.stage import (
    budgets,
    chain,
    ended,
    events,
    go,
    hang,
    hanging,
    journal,
    note,
    opened,
    outcome,
    run_out,
    seen,
    tidy,
    with_enough_time,
)
from tests.support.waiting import until, until_described


@workflow
async def report(name: str) -> float | None:
    await note(name)
    return remaining()


@workflow
async def nested_budgets() -> dict[str, float | None]:
    left = {"run": remaining()}
    await note("run")
    await note.options(timeout=100)("own timeout")
    async with deadline(400):
        left["scope"] = remaining()
        async with deadline(9000):
            left["wider scope"] = remaining()
            left["child"] = await report("child")
        left["greedy child"] = await report.options(deadline=9000)("greedy child")
        left["modest child"] = await report.options(deadline=200)("modest child")
        left["detached child"] = await report.options(detached=True)("detached child")
    left["after"] = remaining()
    return left


async def test_a_budget_only_shrinks(staffed):
    def hundreds(values):
        return {name: left and -(-left // 100) * 100 for name, left in values.items()}

    shared = {"run": 500, "child": 400, "greedy child": 400, "modest child": 200}
    assert hundreds(await staffed.client.execute(nested_budgets, deadline=500)) == shared | {
        "scope": 400,
        "wider scope": 400,
        "detached child": None,
        "after": 500,
    }
    budgets["own timeout"] -= 0.001
    assert hundreds(budgets) == shared | {"own timeout": 100, "detached child": 600}


async def test_a_deadline_stops_a_whole_chain_and_each_level_says_whose_it_was(staffed):
    run = await run_out(staffed, chain, 2, reached="leaf started")
    with pytest.raises(DeadlineExceeded, match=f"deadline of run '{run.id}' ran out") as caught:
        await run.result()
    await seen("leaf stopped")
    top = await run.describe()
    for id in (run.id, f"{run.id}/2", f"{run.id}/2/1"):
        level = await ended(staffed.client.run(id))
        assert (level.status, level.reason) == ("timed_out", str(caught.value))
        assert level.deadline == top.deadline <= level.closed_at
    assert journal == ["leaf started", "leaf stopped"]


@workflow
async def slow_to_tidy() -> str:
    try:
        await hang("work")
    finally:
        await hang("cleanup")
        return "ignored"  # noqa: B012


async def test_callers_hear_of_a_deadline_before_cleanup_which_has_its_own_time(staffed):
    async def attempt(budget):
        run = await staffed.client.start(slow_to_tidy, deadline=budget)
        assert isinstance(await outcome(run.result()), DeadlineExceeded)
        return run

    run = await with_enough_time(attempt, "work started")
    await seen("work stopped", "cleanup started")
    assert 20 < budgets["cleanup"] <= 60
    assert (await run.describe()).closed_at is None
    opened.add("cleanup")
    assert (await ended(run)).status == "timed_out"
    assert not await events(run, "cleanup_cut")


async def test_terminate_after_a_deadline_does_not_contradict_what_callers_heard(once):
    async def attempt(budget):
        await outcome((run := await once.client.start(slow_to_tidy, deadline=budget)).result())
        return run

    run = await with_enough_time(attempt, "work started")
    await seen("cleanup started")
    await run.terminate()
    await seen("cleanup stopped")
    assert (await run.describe()).status == "timed_out"
    assert "cut short" in (await events(run, "cleanup_cut"))[0].error.message


async def test_with_no_time_at_all_no_code_runs(once):
    run = await once.client.start(tidy, "never", deadline=0)
    assert (await ended(run)).status == "timed_out"
    with pytest.raises(DeadlineExceeded):
        await once.client.execute(tidy, "never", deadline=0)
    assert not journal


@workflow
async def falls_back(how: str, budget: float) -> str:
    slow = tidy.options(id=f"{retoma.run_info().id}/slow")
    try:
        if how == "child budget":
            return await slow.options(deadline=budget)("slow")
        async with deadline(budget):
            return await (hang if how == "activity in scope" else slow)("slow")
    except DeadlineExceeded as error:
        return await note(str(error))


@pytest.mark.parametrize("how", ["activity in scope", "child in scope", "child budget"])
async def test_a_parent_falls_back_when_a_scope_or_a_child_runs_out(staffed, how):
    async def attempt(budget):
        run = await staffed.client.start(falls_back, how, budget)
        return run, await run.result()

    run, message = await with_enough_time(attempt, "slow started")
    whose = f"scope at step 1 of run '{run.id}'" if "scope" in how else f"of run '{run.id}/slow'"
    assert message.endswith(f"{whose} ran out")
    await seen("slow stopped")
    if "child" in how:
        child = await ended(staffed.client.run(f"{run.id}/slow"))
        assert (child.status, child.reason) == ("timed_out", message)
        assert "slow tidied" in journal


@workflow
async def tidies_in_scope() -> list[str]:
    done = []
    try:
        async with deadline(500), deadline(0.01):
            try:
                await go.receive()
            finally:
                done.append(await note("plain"))
                done += await asyncio.gather(note("left"), note("right"))
                done.append(await asyncio.shield(note("shielded")))
    except DeadlineExceeded as error:
        done.append(str(error))
    return done


async def test_cleanup_is_free_of_the_scope_that_ran_out_but_not_of_outer_ones(staffed):
    assert await staffed.client.execute(tidies_in_scope, id="r") == [
        *("plain", "left", "right", "shielded"),
        "the 10ms deadline() scope at step 2 of run 'r' ran out",
    ]
    assert all(400 < left <= 500 for left in budgets.values())


@workflow
async def issues_late() -> None:
    async with deadline(1):
        await go.receive()
        await note("too late")


async def test_a_step_issued_under_a_scope_that_has_fired_never_starts(app):
    async def attempt(_):
        worker = await app.worker(issues_late, note)
        run = await app.client.start(issues_late)
        await until_described(run, lambda it: it.pending or it.closed_at)
        await app.stop(worker)
        await outcome(run.signal(go))
        in_time.append(any(step.kind == "timer" for step in (await run.describe()).pending))
        await until_described(run, lambda it: all(step.kind != "timer" for step in it.pending))
        return run

    in_time = []
    run = await with_enough_time(attempt, lambda: in_time[-1])
    await app.worker(issues_late, note)
    with pytest.raises(RunFailed, match=r"the 1s deadline\(\) scope") as caught:
        await run.result()
    assert caught.value.type == "DeadlineExceeded"
    assert await events(run, "activity") and not journal
    assert "0s" not in str([event.error for event in await run.history()])


@activity(retry=Retry(first_delay="1h", max_delay="1h", jitter=False))
async def flaky() -> None:
    journal.append("tried")
    raise ConnectionError("the model is down")


@workflow
async def cannot_retry() -> list[str]:
    try:
        await flaky()
    except DeadlineExceeded as error:
        return [str(error), error.cause.type, error.cause.message]
    return []


async def test_a_retry_that_cannot_start_in_time_fails_at_once_with_its_cause(staffed):
    run = await staffed.client.start(cannot_retry, id="r", deadline="10m")
    assert await run.result() == [
        "attempt 2 of flaky could not start before the 10m deadline of run 'r' ran out",
        "ConnectionError",
        "the model is down",
    ]
    assert journal == ["tried"]


@workflow
async def goes_on(rounds: int) -> float | None:
    if rounds:
        retoma.continue_as_new(rounds - 1)
    return remaining()


async def test_continuing_as_new_keeps_the_deadline(staffed):
    run = await staffed.client.start(goes_on, 3, deadline=100)
    assert 0 < await run.result() < 100
    described = await run.describe()
    assert abs(described.deadline - described.created_at - timedelta(seconds=100)).seconds == 0


async def test_an_activity_that_is_queued_at_the_deadline_never_starts(app):
    await app.worker(hanging)
    run = await app.client.start(hanging, "queued", deadline=0.2)
    assert (await ended(run)).status == "timed_out"
    await app.worker(hang, note, report)
    await app.client.execute(report, "later")
    assert journal == ["later"]


@activity
async def calls_retoma(address: str, id: str) -> str:
    async with retoma.Client(address) as client:
        return await client.execute(hanging, "inner", id=id, deadline="1 day")


@activity
def calls_retoma_from_a_thread(address: str, id: str) -> str:
    with retoma.SyncClient(address) as client:
        return client.execute(hanging, "inner", id=id)


@workflow
async def outer(address: str, threaded: bool) -> str:
    call = calls_retoma_from_a_thread if threaded else calls_retoma
    return await call(address, f"{retoma.run_info().id}/inner")


@pytest.mark.parametrize("threaded", [False, True])
async def test_execute_in_an_activity_takes_its_budget_and_its_cancel(once, threaded):
    run = await once.client.start(outer, once.main.address, threaded, deadline=100)
    await seen("inner started")
    assert 50 < budgets["inner"] < 100
    await run.cancel()
    await seen("inner stopped")
    assert (await ended(once.client.run(f"{run.id}/inner"))).status == "cancelled"

    run = await run_out(once, outer, once.main.address, threaded, reached="inner started")
    await until(lambda: "inner stopped" in journal)
    assert (await run.describe()).status == "timed_out"
    assert (await ended(once.client.run(f"{run.id}/inner"))).status == "timed_out"

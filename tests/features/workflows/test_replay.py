"""Replay: the same code finds the same results, and other code blocks the run."""

import asyncio
import gc
import itertools
import time
from collections import Counter, defaultdict

import pytest
from structlog.testing import capture_logs

import retoma
from retoma import Signal, activity, workflow
from retoma._replay.instance import Instance
from retoma._replay.turns import replay
from retoma.v1.history_pb2 import Record
from tests.features.workflows.histories import events, fetch, until_recorded
from tests.support.waiting import until, until_explained, until_status

go = Signal("go")


@activity
async def charge(account: str) -> str:
    return f"charged {account}"


@activity
async def notify(account: str) -> str:
    return f"notified {account}"


def version(before_the_wait):
    @workflow
    async def billing():
        seen = await before_the_wait()
        await go.receive()
        return seen

    return billing


async def redeployed(served, old, new):
    """A run that began on the old code, and has been woken on the new."""
    worker = await served.worker(version(old), charge, notify)
    run = await served.client.start("billing")
    await until_explained(run, "signal 'go'")
    await served.stop(worker)
    await served.worker(version(new), charge, notify)
    await run.signal(go)
    return run


async def nothing():
    pass


async def twice():
    await charge("a")
    await charge("a")


@pytest.mark.parametrize(
    ("new", "problem"),
    [
        (
            lambda: notify("a"),
            "step 1 the history has activity charge, but the code issued activity notify",
        ),
        (lambda: retoma.sleep(1), "the history has activity charge, but the code issued a timer"),
        (nothing, "the history has activity charge, but the code issued nothing"),
        (twice, "step 2 the history has no command, but the code issued activity charge"),
    ],
    ids=["renamed", "another kind", "removed", "added"],
)
async def test_other_code_blocks_the_run_until_fitting_code_returns(served, new, problem):
    run = await redeployed(served, lambda: charge("a"), new)
    reason = (await until_status(run, "blocked")).reason
    assert problem in reason and "test_replay.py" in reason and "patched()" in reason
    await served.worker(version(lambda: charge("a")), charge)
    assert await run.result() == "charged a"
    assert len(await events(run, "activity")) == 1


async def test_an_edited_input_only_warns(served):
    with capture_logs() as lines:
        run = await redeployed(served, lambda: charge("old prompt"), lambda: charge("new prompt"))
        assert await run.result() == "charged old prompt"
    assert any("an input differs" in line["event"] for line in lines)


async def test_swapped_inputs_block_the_run(served):
    run = await redeployed(
        served,
        lambda: asyncio.gather(charge("a"), charge("b")),
        lambda: asyncio.gather(charge("b"), charge("a")),
    )
    assert "results would be swapped" in (await until_status(run, "blocked")).reason


async def test_a_result_that_new_code_cannot_read_blocks_the_run(served):
    @activity(name="charge")
    async def retyped(account: str) -> int: ...

    run = await redeployed(served, lambda: charge("a"), lambda: retyped("a"))
    assert "this code cannot read it" in (await until_status(run, "blocked")).reason


async def test_verify_catches_a_stray_clock_at_once_and_holds_up_no_other_run(served):
    @workflow
    async def stray(where: str) -> str:
        if where == "input":
            await charge(str(time.time_ns()))
        elif where == "timer":
            await asyncio.sleep(time.time() % 1000 + 1)
        elif where == "io":
            await asyncio.to_thread(print)
        return str(time.time_ns()) if where == "result" else "fine"

    await served.worker(stray, charge, verify=True)
    for where in ("input", "timer", "result", "io"):
        run = await served.client.start(stray, where)
        reason = (await until_status(run, "blocked")).reason
        assert ("activity" if where == "io" else "not deterministic") in reason
        assert await events(run, "activity") == []
    assert await served.client.execute(stray, "nowhere") == "fine"


def orders_of(branches):
    """Every order in which two activities in each branch can finish."""
    return sorted(set(itertools.permutations([*range(branches)] * 2)))


@pytest.mark.slow
async def test_each_result_reaches_its_own_call_in_every_order(served):
    """With no cache, the run's code dies after each event."""
    gates, calls = defaultdict(asyncio.Event), Counter()

    @activity
    async def gated(branch: int, depth: int) -> str:
        key = retoma.activity_info().run_id, branch, depth
        calls[key] += 1
        await gates[key].wait()
        return f"{branch}.{depth}"

    @workflow
    async def branches() -> list[str]:
        finished = []

        async def branch(number):
            for depth in (0, 1):
                finished.append(f"{number}.{depth}={await gated(number, depth)}")

        await asyncio.gather(*map(branch, range(3)))
        return finished

    async def play(order):
        run, expected = await served.client.start(branches), []
        for count, branch in enumerate(order):
            depth = order[:count].count(branch)
            gates[run.id, branch, depth].set()
            expected.append(f"{branch}.{depth}={branch}.{depth}")
            await until_recorded(run, "result", count + 1)
        assert await run.result() == expected

    await served.worker(branches, gated, cache_size=0)
    await asyncio.gather(*map(play, orders_of(3)))
    assert len(calls) == 90 * 6 and set(calls.values()) == {1}


async def test_every_prefix_of_a_race_replays_with_the_recorded_winners(app):
    tick, replayed = Signal("tick"), []

    @workflow
    async def race() -> list[bool]:
        winners = replayed[-1] if replayed else []
        while len(winners) < 12 or len(set(winners)) < 2:
            winners.append(bool(await tick.receive(timeout=0.01)))
        return winners

    await app.worker(race)
    run = await app.client.start(race, signal=tick)
    for pause in range(8):
        await asyncio.sleep(pause * 0.004)  # either side may win
        try:
            await run.signal(tick)
        except retoma.RunClosed:
            break
    winners = await run.result()

    rows = await fetch(app.database_url, "SELECT run, body FROM retoma.history ORDER BY number")
    records, lengths = [Record.FromString(row["body"]) for row in rows], []
    for end in range(2, len(records) + 1):
        replayed.append([])
        instance = Instance(race, rows[0]["run"], records[0].events[0].start)
        for record in records[:end]:
            replay(instance, record)
        instance.close()
        lengths.append(len(replayed[-1]))
        assert replayed[-1] == winners[: lengths[-1]]
    assert lengths == sorted(lengths) and lengths[-1] == len(winners)


async def test_a_finally_issues_nothing_at_eviction_and_runs_once_at_the_real_exit(served):
    cleaned, unwound = [], []

    @activity
    async def clean() -> None:
        cleaned.append(retoma.activity_info().run_id)

    @workflow
    async def guarded() -> None:
        try:
            await go.receive()
        finally:
            unwound.append(1)
            await clean()

    worker = await served.worker(guarded, clean, cache_size=1)
    runs = [await served.client.start(guarded, id=id) for id in "abc"]
    for run in runs:
        await until_explained(run, "signal 'go'")
    await until(lambda: len(unwound) == 2)
    gc.collect()
    await served.stop(worker)
    gc.collect()
    assert len(unwound) == 3 and cleaned == []
    assert [await events(run, "activity") for run in runs] == [[], [], []]

    await served.worker(guarded, clean)
    for run in runs:
        await run.signal(go)
        await run.result()
    assert cleaned == ["a", "b", "c"]

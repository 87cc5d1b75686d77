import asyncio
import itertools
import subprocess
import sys
import threading
from datetime import timedelta
from unittest.mock import AsyncMock

import pytest

from retoma import (
    DeadlineExceeded,
    InvalidArgument,
    PermissionDenied,
    Query,
    RetomaError,
    Retry,
    RunFailed,
    Signal,
    activity,
    activity_info,
    now,
    remaining,
    sleep,
    workflow,
)
from retoma.testing import Environment, _time
from tests.features.testing import app
from tests.features.testing.app import Decision, approve, ask, bank, nap, naps, pay, refund

YES = Decision(approved=True)


def hours_since(env, began):
    return round((env.now() - began) / timedelta(hours=1), 1)


async def test_awaiting_a_result_skips_a_two_day_timeout():
    async with Environment(app) as env:
        began = env.now()
        run = await env.client.start(refund)
        assert await run.result() == "expired"
        assert hours_since(env, began) == 48


async def test_a_signal_wins_until_the_timeout():
    async with Environment(app, replace={pay: lambda decision: 42}) as env:
        in_time = await env.client.start(refund)
        late = await env.client.start(refund)
        await env.advance("47h 50m")
        await in_time.signal(approve, YES)
        assert await in_time.result() == "paid 42"
        assert (await late.describe()).status == "running"
        await env.advance("10m")
        assert (await late.describe()).status == "completed"


async def test_advance_fires_timers_in_order_and_runs_code_between_them():
    ticks = []

    @activity
    def tick(name: str) -> None:
        ticks.append((name, hours_since(env, began)))

    @workflow
    async def every(name: str, hours: float) -> None:
        while True:
            await sleep(hours * 3600)
            await tick(name)

    async with Environment(every, tick) as env:
        began = env.now()
        await env.client.start(every, "a", 2)
        await env.client.start(every, "b", 2.5)
        await env.settle()
        assert (ticks, hours_since(env, began)) == ([], 0)
        await env.advance("6h")
        assert ticks == [("a", 2), ("b", 2.5), ("a", 4), ("b", 5), ("a", 6)]


async def test_children_deadlines_and_delays_skip():
    async with Environment(app) as env:
        assert await env.client.execute(naps) == pytest.approx([3, 1, 2], abs=0.1)
        began = env.now()
        with pytest.raises(DeadlineExceeded):
            await env.client.execute(nap, 5, deadline="2h")
        await (await env.client.start(nap, 1, delay="4h")).result()
        assert hours_since(env, began) == 7


async def test_a_fake_keeps_the_name_types_and_retries_of_the_real_activity():
    calls = []

    async def flaky(decision):
        info = activity_info()
        calls.append((info.name, info.attempt, decision, hours_since(env, began)))
        raise ConnectionError("down")

    async with Environment(refund, replace={pay: flaky}) as env:
        began = env.now()
        with pytest.raises(RunFailed, match="down"):
            await (await env.client.start(refund, signal=(approve, YES))).result()
    assert calls == [("pay", 1, YES, 0), ("pay", 2, YES, 1), ("pay", 3, YES, 3)]
    assert pay.fn is not flaky


async def test_a_fake_must_return_the_real_type():
    async with Environment(app, replace={pay: AsyncMock(return_value="much")}) as env:
        with pytest.raises(RunFailed, match="the result of pay"):
            await (await env.client.start(refund, signal=(approve, YES))).result()


async def test_workflows_and_resources_can_be_replaced():
    async def toy_bank():
        yield "the toy bank"

    async with Environment(app, replace={nap: lambda hours: -hours, bank: toy_bank}) as env:
        assert await env.client.execute(naps) == [-3, -1, -2]
        with pytest.raises(RunFailed, match="the toy bank is closed"):
            await (await env.client.start(refund, signal=(approve, YES))).result()


@pytest.mark.parametrize("kind", ["async", "thread"])
async def test_no_time_is_skipped_while_an_activity_runs(kind):
    def on_a_thread() -> float:
        threading.Event().wait(0.2)
        return remaining()

    async def on_the_loop() -> float:
        await asyncio.sleep(0.2)
        return remaining()

    work = activity(timeout="1 day")(on_the_loop if kind == "async" else on_a_thread)

    @workflow
    async def hurried() -> float:
        await sleep("30 days")
        return await asyncio.wait_for(work(), 3600)

    async with Environment(hurried, work) as env:
        began = env.now()
        left = await env.client.execute(hurried, deadline="30d 2h")
        assert left == pytest.approx(7200, abs=120)
        assert hours_since(env, began) == 720


async def test_an_activity_that_hangs_meets_its_deadline_in_real_time():
    @activity
    async def hang() -> None:
        await asyncio.Event().wait()

    @workflow
    async def hangs() -> None:
        await hang()

    async with Environment(hangs, hang) as env:
        with pytest.raises(DeadlineExceeded):
            await (await env.client.start(hangs, deadline=0.2)).result()


async def test_skipping_years_ends_no_lease_and_loses_no_run():
    @workflow
    async def years() -> int:
        for _ in range(20):
            await sleep("365 days")
        return now().year

    async with Environment(years, nap) as env:
        first = await env.client.start(nap, 0)
        members = [m.id for m in (await env._store.members.heartbeat("judge", 1e9, reap=True))[2]]
        assert await env.client.execute(years) == env.now().year
        after = (await env._store.members.heartbeat("judge", 1e9, reap=True))[2]
        assert sorted(m.id for m in after if not m.ended) == sorted(members)
        assert (await first.describe()).status == "completed"


async def test_client_as_names_the_sender():
    async with Environment(app) as env:
        run = await env.client.start(ask)
        await env.settle()
        with pytest.raises(PermissionDenied):
            await env.client_as("bo").resume("question", YES)
        await env.client_as("ana").resume("question", YES)
        assert await run.result() == "ana"
        assert await env.client.execute(ask) == "expired"


async def test_a_wait_in_the_background_skips_nothing_while_the_test_goes_on():
    async with Environment(app, replace={pay: lambda decision: 1}) as env:
        waiting = asyncio.create_task(env.client.execute(refund, id="r"))
        await env.advance("1 day")
        await env.client.run("r").signal(approve, YES)
        assert await waiting == "paid 1"


async def test_a_query_sees_skipped_time():
    days = Query("days", int)

    @workflow
    async def count() -> None:
        passed = []
        days.on(lambda: len(passed))
        while True:
            passed.append(await sleep("1 day"))

    async with Environment(count) as env:
        run = await env.client.start(count)
        await env.advance("30 days")
        assert await run.query(days) == 30


async def test_code_that_is_not_deterministic_fails_the_test():
    dice = itertools.count()

    @workflow
    async def gamble() -> None:
        await nap(next(dice))

    async with Environment(gamble, nap) as env:
        run = await env.client.start(gamble, id="g")
        with pytest.raises(RetomaError, match=r"Run 'g': Blocked: .*test_environment\.py"):
            await run.result()
        with pytest.raises(RetomaError, match="Blocked"):
            await env.advance("1h")
        await run.terminate()
        assert await env.client.execute(nap, 1) == pytest.approx(1, abs=0.1)


async def test_what_the_worker_lacks_fails_the_test_by_name():
    async with Environment(refund, naps) as env:
        with pytest.raises(RetomaError, match="workflow 'nap'"):
            await env.client.execute(naps)
        run = await env.client.start(refund, signal=(approve, YES))
        with pytest.raises(RetomaError, match="activity 'pay'"):
            await run.result()


async def test_a_wait_that_nothing_can_end_fails():
    @workflow
    async def forever() -> None:
        await Signal("go").receive()

    async with Environment(forever, patience=0.05) as env:
        with pytest.raises(RetomaError, match=r"(?s)wait for ever.*signal 'go'"):
            await env.client.execute(forever)


async def test_endless_retries_fail_the_test(monkeypatch):
    monkeypatch.setattr(_time, "_MOST_SKIPS", 20)

    @workflow
    async def stubborn() -> int:
        return await pay.options(retry=Retry(attempts=None))(YES)

    async with Environment(app, stubborn) as env:
        with pytest.raises(RetomaError, match=r"(?s)skipped 20 times.*pay"):
            await env.client.execute(stubborn)


async def test_misuse_is_named():
    with pytest.raises(InvalidArgument, match="cannot be replaced"):
        Environment(app, replace={pay.fn: print})
    with pytest.raises(InvalidArgument, match="give a function"):
        await Environment(app, replace={pay: 42}).__aenter__()
    with pytest.raises(RetomaError, match="async with"):
        await Environment(app).settle()
    async with Environment(app) as env:
        with pytest.raises(InvalidArgument, match="duration"):
            await env.advance(-1)
        with pytest.raises(RetomaError, match="another event loop"):
            await asyncio.to_thread(asyncio.run, env.client.start(refund))


async def test_environments_share_nothing_and_leave_nothing_running():
    before = asyncio.all_tasks()
    async with Environment(app) as first, Environment(app) as second:
        began = second.now()
        await first.client.execute(nap, 5, id="same")
        await second.client.start(nap, 6, id="same")
        assert hours_since(second, began) == 0
    await asyncio.sleep(0.01)
    assert asyncio.all_tasks() == before


def test_it_needs_no_database_socket_or_process():
    script = """
import asyncio, sys
def forbid(event, _):
    assert event not in ("socket.connect", "socket.bind", "subprocess.Popen"), event
from retoma.testing import Environment
from tests.features.testing import app
async def main():
    sys.addaudithook(forbid)
    async with Environment(app) as env:
        print(await env.client.execute(app.refund), "asyncpg" in sys.modules)
asyncio.run(main())
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("expired False\n", "")

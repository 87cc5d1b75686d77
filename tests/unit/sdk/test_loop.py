import asyncio
import contextvars
import gc
import inspect
import math
import os
import subprocess
import sys
import threading
import weakref
from contextlib import asynccontextmanager, suppress

import pytest
import uvloop

from retoma._replay.loop.event_loop import WorkflowFault
from tests.unit.sdk import loop_harness
from tests.unit.sdk.loop_harness import Run

pytestmark = [pytest.mark.filterwarnings("error"), pytest.mark.usefixtures("no_earlier_garbage")]


@pytest.mark.parametrize("hash_seed", ["1", "2"])
def test_random_programs_act_alike_in_every_process_and_python_version(hash_seed):
    # A change to this digest means that recorded histories may no longer replay.
    output = subprocess.check_output(
        [sys.executable, loop_harness.__file__], env={**os.environ, "PYTHONHASHSEED": hash_seed}
    )
    assert output.decode().split() == ["687259ecfe27af4f"] * 2  # one for each semantics


def test_only_positive_finite_delays_reach_the_host():
    async def main():
        await asyncio.sleep(0.1)
        async with asyncio.timeout(0.2), asyncio.timeout(math.inf):
            await asyncio.sleep(-1)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(asyncio.sleep(math.inf), 0)
        with pytest.raises(ValueError, match="NaN"):
            await asyncio.sleep(math.nan)
        return asyncio.get_running_loop().time()

    run = Run(main())
    assert run.finish() == 0.1
    assert run.effects == [("start", 0.1), ("start", 0.2), ("cancel", 0.2)]


def test_a_timer_cancelled_between_firing_and_running_does_nothing():
    run = Run()
    timer = run.loop.call_later(1, run.effects.append, "ran")
    run.timers.popitem()[1]()
    timer.cancel()
    run.loop.drain()
    assert run.effects == [("start", 1)]


def test_a_failed_task_group_does_not_break_an_outer_timeout():
    async def fails():
        raise ValueError

    async def main():
        async with asyncio.timeout(5):
            with suppress(ExceptionGroup):
                async with asyncio.TaskGroup() as group:
                    group.create_task(fails())
            await asyncio.sleep(10)

    with pytest.raises(TimeoutError):
        Run(main()).finish()


def test_as_completed_starts_coroutines_in_the_order_given():
    async def main():
        sleeps = [asyncio.sleep(delay, delay) for delay in range(20, 0, -1)]
        return [await result for result in asyncio.as_completed(sleeps)]

    run = Run(main())
    assert run.finish() == list(range(1, 21))
    assert run.effects == [("start", delay) for delay in range(20, 0, -1)]


@pytest.mark.parametrize(
    ("call", "remedy"),
    [
        (lambda: asyncio.wait([asyncio.Future()]), "create_future"),
        (lambda: asyncio.as_completed([asyncio.Future()]), "create_future"),
        (lambda: asyncio.as_completed({Wrapped(None), Wrapped(None)}), "Pass a list"),
    ],
)
def test_what_cannot_be_ordered_is_refused_with_its_substitute(call, remedy):
    async def main():
        await call()

    with pytest.raises(WorkflowFault, match=remedy):
        Run(main()).finish()


def test_asyncio_is_unchanged_outside_workflows():
    async def main():
        bare = asyncio.Future()
        bare.set_result(1)
        both = asyncio.gather(bare, asyncio.sleep(0, 2))
        assert hash(both) == object.__hash__(both)
        assert await asyncio.wait([bare, both]) == ({bare, both}, set())
        assert [await f for f in asyncio.as_completed({asyncio.sleep(0, 3)})] == [3]

        async def current():
            return asyncio.current_task()

        own_task = await asyncio.wait_for(current(), timeout=60) is not await current()
        assert own_task == (sys.version_info < (3, 12))

    Run()
    asyncio.run(main())
    assert list(inspect.signature(asyncio.wait).parameters) == ["fs", "timeout", "return_when"]
    assert inspect.iscoroutinefunction(asyncio.wait_for)


def test_tasks_are_held_named_and_located():
    async def forgotten():
        await asyncio.Event().wait()  # waits here

    async def main():
        asyncio.create_task(forgotten())  # noqa: RUF006
        await asyncio.create_task(asyncio.sleep(0))
        await asyncio.create_task(forgotten(), name="named")

    run = Run(main())
    run.loop.drain()
    gc.collect()
    tasks = run.loop.tasks()
    assert [(task.get_name(), hash(task)) for task in tasks] == [
        ("Task-1", 1),
        ("Task-2", 2),
        ("named", 4),
    ]
    assert asyncio.all_tasks(run.loop) == set(tasks)
    assert run.loop.stack().count("# waits here") == 2
    assert "locks.py" not in run.loop.stack()
    run.loop.seal_and_close()


def test_the_first_tasks_of_many_runs_do_not_collide_in_asyncios_registry(monkeypatch):
    runs = [Run(asyncio.sleep(0)) for _ in range(100)]
    comparisons = []
    monkeypatch.setattr(type(runs[0].task), "__eq__", lambda *pair: comparisons.append(pair))
    runs.append(Run(asyncio.sleep(0)))
    monkeypatch.undo()
    assert not comparisons
    for run in runs:
        run.finish()


def test_context_variables_belong_to_their_task():
    name = contextvars.ContextVar("name")

    async def child(value):
        inherited = name.get()
        name.set(value)
        await asyncio.sleep(1)
        return inherited, name.get()

    async def main():
        name.set("parent")
        return await asyncio.gather(child("a"), child("b")), name.get()

    assert Run(main()).finish() == ([("parent", "a"), ("parent", "b")], "parent")
    assert name.get(None) is None


@pytest.mark.parametrize("outer", [asyncio.new_event_loop, uvloop.new_event_loop])
def test_draining_inside_an_outer_task_leaves_the_outer_loop_as_it_was(outer):
    def surroundings():
        return asyncio.get_running_loop(), asyncio.current_task(), sys.get_asyncgen_hooks()

    async def inner():
        await asyncio.sleep(1)
        return asyncio.current_task()

    async def main():
        before = surroundings()
        run = Run(inner())
        assert run.finish() is run.task
        Run(inner()).loop.seal_and_close()
        await asyncio.sleep(0)
        assert surroundings() == before

    with asyncio.Runner(loop_factory=outer) as runner:
        runner.run(main())


def test_an_error_in_a_callback_escapes_drain():
    run = Run()
    run.loop.call_soon(lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        run.loop.drain()
    assert asyncio._get_running_loop() is None


def test_an_unretrieved_task_exception_is_only_logged(caplog):
    async def fails():
        raise ValueError("lost")

    async def main():
        asyncio.create_task(fails())  # noqa: RUF006
        await asyncio.sleep(1)
        gc.collect()
        return "done"

    assert Run(main()).finish() == "done"
    assert "ValueError: lost" in caplog.text


@pytest.mark.parametrize(
    "call",
    [
        lambda loop: asyncio.to_thread(print),
        lambda loop: asyncio.open_connection("127.0.0.1", 1),
        lambda loop: asyncio.create_subprocess_exec("true"),
        lambda loop: loop.getaddrinfo("localhost", 1),
        lambda loop: loop.add_reader(0, print),
        lambda loop: loop.add_signal_handler(15, print),
    ],
)
def test_io_blocks_the_run_even_if_the_fault_is_caught(call):
    async def main():
        run.loop.call_soon(run.effects.append, "next callback")
        with suppress(BaseException):
            await call(run.loop)  # the culprit
        await asyncio.sleep(1)

    run = Run(main())
    for _ in range(2):
        with pytest.raises(WorkflowFault, match=r"(?s)into an activity.*# the culprit"):
            run.loop.drain()
    assert run.effects == []
    run.loop.seal_and_close()


def test_a_call_from_another_thread_blocks_the_run():
    def call():
        with suppress(WorkflowFault):
            run.loop.call_soon_threadsafe(print)

    run = Run()
    thread = threading.Thread(target=call)
    thread.start()
    thread.join()
    with pytest.raises(WorkflowFault, match="threads"):
        run.loop.drain()


@pytest.mark.parametrize("error", [SystemExit(3), KeyboardInterrupt(), WorkflowFault("stop")])
def test_exits_and_faults_in_a_background_task_block_the_run(error):
    async def background():
        raise error

    async def main():
        await asyncio.gather(background(), return_exceptions=True)

    run = Run(main())
    with pytest.raises(WorkflowFault) as caught:
        run.finish()
    assert error in (caught.value, caught.value.__cause__)
    run.loop.seal_and_close()


class Wrapped:
    def __init__(self, coroutine):
        self.coroutine = coroutine

    def __await__(self):
        return self.coroutine.__await__()


def test_eviction_runs_every_finally_under_its_own_loop_and_issues_nothing(caplog):
    variable = contextvars.ContextVar("variable")
    cleaned = []

    @asynccontextmanager
    async def cleanup(name):
        token = variable.set(name)
        try:
            yield
        except Exception as error:
            cleaned.append(error)
        finally:
            variable.reset(token)
            try:
                async with asyncio.timeout(5):
                    await asyncio.gather(asyncio.sleep(1), asyncio.sleep(2))
            finally:
                cleaned.append((name, asyncio.get_running_loop() is run.loop))

    async def waits(name):
        async with cleanup(name):
            await asyncio.sleep(60)

    async def stream(name):
        try:
            yield
            await Wrapped(waits("under the generator"))
        finally:
            try:
                await asyncio.sleep(1)
            finally:
                cleaned.append((name, asyncio.get_running_loop() is run.loop))

    async def main():
        asyncio.Task(waits("bare task"))
        await anext(stream("abandoned generator"))
        unawaited = waits("never")  # noqa: F841
        async with cleanup("main"), asyncio.TaskGroup() as group:
            group.create_task(waits("child"))
            async for _ in stream("busy generator"):
                pass

    run = Run(main())
    run.loop.drain()
    gc.collect()
    run.loop.create_task(waits("unstarted"))
    effects = list(run.effects)
    assert cleaned == []
    run.loop.seal_and_close()
    names = "main", "child", "bare task", "under the generator"
    names += "busy generator", "abandoned generator"
    assert sorted(cleaned) == sorted((name, True) for name in names)

    for fire in run.timers.values():
        fire()
    run.loop.drain()
    assert (run.effects, run.loop.tasks()) == (effects, [])
    loop = weakref.ref(run.loop)
    run = fire = None
    gc.collect()
    assert (loop(), len(cleaned), caplog.text) == (None, len(names), "")


def test_code_that_swallows_eviction_is_never_resumed():
    laps = []

    async def stubborn():
        while True:
            with suppress(BaseException):
                laps.append(None)
                await asyncio.sleep(1)

    async def stubborn_stream():
        while True:
            with suppress(BaseException):
                laps.append(None)
                yield

    async def main():
        await anext(stubborn_stream())
        await stubborn()

    run = Run(main())
    run.loop.drain()
    run.loop.seal_and_close()
    laps.clear()
    assert run.effects == [("start", 1)]
    del run
    gc.collect()
    assert laps == []


def test_finished_generators_are_let_go():
    async def once():
        yield

    async def main():
        seen = weakref.WeakSet()
        for _ in range(1000):
            seen.add(stream := once())
            async for _ in stream:
                pass
        return len(seen)

    assert Run(main()).finish() < 100

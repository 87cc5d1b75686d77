import asyncio
import gc
import logging
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from retoma._replay.loop import watchdog
from retoma._replay.loop.event_loop import WorkflowFault
from tests.support.paths import ROOT
from tests.unit.sdk.loop_harness import Run

pytestmark = [pytest.mark.filterwarnings("error"), pytest.mark.usefixtures("no_earlier_garbage")]


@pytest.fixture(autouse=True)
def short_limits(monkeypatch):
    # Hypothesis times the collector with a callback, which would be interrupted like any code.
    callbacks, gc.callbacks[:] = gc.callbacks[:], []
    monkeypatch.setattr(watchdog, "cpu_limit", 0.05)
    monkeypatch.setattr(watchdog, "_SAMPLE_INTERVAL", 0.01)
    yield
    gc.callbacks[:] = callbacks


async def spins():
    while True:
        pass


async def yields_forever():
    while True:  # noqa: ASYNC110
        await asyncio.sleep(0)


async def swallows():
    while True:
        try:
            while True:
                pass
        except BaseException:
            pass


async def swallows_at_every_level():
    def inner():
        while True:
            try:
                sum(range(1000))
            except BaseException as error:
                kept.append(error)

    kept = []
    while True:
        try:
            while True:
                try:
                    inner()
                except BaseException:
                    continue
        except BaseException as error:
            kept.append(error)


async def swallows_a_refusal():
    while True:
        try:  # noqa: SIM105
            await asyncio.to_thread(print)
        except BaseException:
            pass


def assert_blocked_and_others_go_on(code, reason):
    tracer = sys.gettrace()
    run = Run(code())
    with pytest.raises(WorkflowFault, match=reason) as caught:
        run.loop.drain()
    assert f"in {code.__name__}\n" in caught.value.stack
    run.loop.seal_and_close()
    assert sys.gettrace() is tracer
    assert Run(asyncio.sleep(1, "fine")).finish() == "fine"


@pytest.mark.parametrize("on_main_thread", [True, False])
@pytest.mark.parametrize("code", [spins, yields_forever, swallows, swallows_at_every_level])
def test_code_that_never_waits_is_blocked_with_its_stack(code, on_main_thread):
    if on_main_thread:
        assert_blocked_and_others_go_on(code, "RETOMA_TURN_CPU_LIMIT")
    else:
        with ThreadPoolExecutor() as pool:
            pool.submit(assert_blocked_and_others_go_on, code, "RETOMA_TURN_CPU_LIMIT").result()


def test_a_fault_swallowed_in_a_loop_keeps_its_reason():
    assert_blocked_and_others_go_on(swallows_a_refusal, "cannot use threads")


def test_an_interrupted_run_releases_its_locks():
    lock = threading.Lock()

    async def holds():
        with lock:
            while True:
                sum(range(1000))

    assert_blocked_and_others_go_on(holds, "computed")
    assert not lock.locked()


def test_a_blocking_call_on_the_main_thread_is_interrupted(monkeypatch):
    monkeypatch.setattr(watchdog, "blocked_limit", 0.1)

    async def sleeps():
        while True:
            try:  # noqa: SIM105
                time.sleep(3600)  # noqa: ASYNC251
            except BaseException:
                pass

    assert_blocked_and_others_go_on(sleeps, "blocking call")


def test_a_blocking_call_on_another_thread_is_logged_and_faults_on_return(monkeypatch):
    monkeypatch.setattr(watchdog, "blocked_limit", 0.1)
    logged = threading.Event()
    monkeypatch.setattr(logging.getLogger("retoma.worker"), "handle", lambda _: logged.set())

    async def blocks():
        logged.wait(30)

    with ThreadPoolExecutor() as pool:
        pool.submit(assert_blocked_and_others_go_on, blocks, "blocking call").result()
    assert logged.is_set()


@pytest.mark.parametrize("code", [spins, swallows_at_every_level])
def test_eviction_ends_even_if_cleanup_never_does(code):
    async def main():
        try:
            await asyncio.gather(asyncio.sleep(1), asyncio.sleep(2))
        finally:
            await code()

    run = Run(main())
    run.loop.drain()
    run.loop.seal_and_close()
    assert (run.loop.tasks(), run.loop.fault) == ([], None)
    assert Run(asyncio.sleep(1, "fine")).finish() == "fine"


def burn(seconds):
    until = time.thread_time() + seconds
    while time.thread_time() < until:
        pass


def test_neither_other_threads_nor_earlier_drains_count(monkeypatch):
    monkeypatch.setattr(watchdog, "cpu_limit", 0.2)

    async def main():
        for _ in range(20):
            burn(0.02)
            await asyncio.sleep(1)
        neighbour = threading.Thread(target=burn, args=[0.4])
        neighbour.start()
        neighbour.join()
        return "fine"

    assert Run(main()).finish() == "fine"


def test_no_interruption_outlives_a_drain_that_ends_just_then(monkeypatch):
    monkeypatch.setattr(watchdog, "cpu_limit", 0.001)
    monkeypatch.setattr(watchdog, "_SAMPLE_INTERVAL", 0.0002)
    interval = sys.getswitchinterval()
    sys.setswitchinterval(0.0001)
    faults = 0
    try:
        for lap in range(400):
            run = Run()
            run.loop.call_soon(burn, lap % 40 * 0.0001)
            try:
                run.loop.drain()
            except WorkflowFault:
                faults += 1
            burn(0.0005)
            assert (asyncio._get_running_loop(), run.loop.is_running()) == (None, False)
    finally:
        sys.setswitchinterval(interval)
    assert faults < 400


STOPPED_MID_DRAIN = """
import os, signal, time
from tests.unit.sdk.loop_harness import Run

async def main():
    time.sleep(0.25)
    os.kill(os.getpid(), signal.SIGSTOP)
    time.sleep(0.25)
    return "fine"

print(Run(main()).finish())
"""


@contextmanager
def python(source, **variables):
    with subprocess.Popen(
        [sys.executable, "-c", source],
        env={**os.environ, **variables},
        cwd=ROOT,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as process:
        try:
            yield process
        finally:
            process.kill()  # or one that hangs would outlast the test's time limit


@pytest.mark.slow
def test_a_stopped_process_is_not_taken_for_a_hang():
    with python(STOPPED_MID_DRAIN, RETOMA_TURN_BLOCKED_LIMIT="1.5") as process:
        os.waitpid(process.pid, os.WUNTRACED)
        time.sleep(2)  # the pause itself is what is tested
        process.send_signal(signal.SIGCONT)
        assert process.communicate()[0] == "fine\n"


COLLECTED_MID_SAMPLE = """
import gc, sys, threading, time
from retoma._replay.loop import watchdog

def dive(depth):
    if depth:
        dive(depth - 1)

def work():
    before = len(hangs)
    while len(hangs) == before:
        dive(400)

# As a finalizer may, this lets the guarded thread run on in the middle of a collection.
gc.callbacks.append(lambda *_: threading.current_thread().daemon and time.sleep(0.0001))
gc.set_threshold(3)
sys.setswitchinterval(0.0001)
watchdog.cpu_limit, watchdog._SAMPLE_INTERVAL, hangs = 0.0001, 0.0002, []
for _ in range(100):
    watchdog.guard(work, lambda reason, stack: hangs.append(reason))
print(len(hangs), gc.isenabled())
"""


def test_a_collection_while_the_stack_is_read_does_not_crash_the_process():
    with python(COLLECTED_MID_SAMPLE) as process:
        # An interruption that lands in the collector's callback is printed before this line.
        assert process.communicate()[0].endswith("100 True\n")


# Python 3.14 can raise an interruption between taking a lock and entering its `with` block.
STRUCK_AT_A_LOCK = """
import sys, threading, time
from retoma._replay.loop import tripwires, watchdog

watchdog.cpu_limit, watchdog._SAMPLE_INTERVAL, watchdog._STRIKES_BEFORE_LOGGING = 0.001, 0.01, 0
strike = watchdog._raise_in_thread

def wait_until_in(thread, function):
    while sys._current_frames()[thread].f_code.co_name != function:
        time.sleep(0.001)

def guard_on_a_thread(work):
    thread = threading.Thread(target=watchdog.guard, args=(work, lambda *_: None), daemon=True)
    thread.start()
    thread.join(20)
    print("stuck" if thread.is_alive() else "returned")
"""

STRUCK_AS_IT_ENDS = """
is_striking = False

def work():
    while not is_striking:
        pass

def strike_late(thread, exception):
    global is_striking
    is_striking = True
    wait_until_in(thread, "stand_down")
    strike(thread, exception)

watchdog._raise_in_thread = strike_late
guard_on_a_thread(work)
"""

STRUCK_WHILE_LAYING_TRIPWIRES = """
def work():
    while True:
        try:
            while True:
                time.sleep(0)
        except BaseException:
            pass

def strike_twice(thread, exception):
    if exception is tripwires.Interrupted:
        return strike(thread, exception)
    watchdog._raise_in_thread = strike
    with tripwires._wiring:
        strike(thread, exception)
        wait_until_in(thread, "lay")
        strike(thread, exception)

if sys.version_info >= (3, 12):  # earlier tripwires have no lock
    watchdog._raise_in_thread = strike_twice
guard_on_a_thread(work)
threading.Thread(target=time.sleep, args=(60,), daemon=True).start()  # takes that thread's id
guard_on_a_thread(work)
"""


def test_code_that_ends_just_as_it_is_interrupted_does_not_hang_its_thread():
    with python(STRUCK_AT_A_LOCK + STRUCK_AS_IT_ENDS) as process:
        assert process.communicate()[0] == "returned\n"


def test_code_that_is_interrupted_twice_at_once_does_not_hang_another_thread():
    with python(STRUCK_AT_A_LOCK + STRUCK_WHILE_LAYING_TRIPWIRES) as process:
        assert process.communicate()[0] == "returned\nreturned\n"


def test_a_bad_limit_is_refused_by_name():
    with python("import retoma._replay.loop.event_loop", RETOMA_TURN_CPU_LIMIT="soon") as process:
        assert "RETOMA_TURN_CPU_LIMIT is 'soon'" in process.communicate()[0]

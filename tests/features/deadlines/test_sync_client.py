import asyncio
import inspect
import subprocess
import sys
import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from fastapi import FastAPI

import retoma
from retoma import Client, Run, RunFailed, SyncClient, SyncRun, activity, workflow
from retoma._client.blocking import Twin
from retoma._shared.time_left import limited_to
from retoma.propagation import DeadlineMiddleware
from tests.features.deadlines.stage import budgets, ended, go, hanging, note, seen
from tests.support.processes import run_cli

pytestmark = pytest.mark.slow


@workflow
async def echo(text: str) -> str:
    return await note(text)


@workflow
async def waits() -> int:
    await go.receive()
    return 7


async def script(source, *args):
    # Not the setting that this process's own clients have left behind.
    program = "env", "-u", "GRPC_ENABLE_FORK_SUPPORT", sys.executable, "-c", textwrap.dedent(source)
    done = await run_cli(*args, program=program)
    assert done.status == 0, done.err
    return done


async def test_calls_block_and_give_handles_iterators_and_errors(once):
    def use():
        with SyncClient(once.main.address) as client:
            run = client.start(waits, id="r")
            assert (type(run), run.id, repr(run)) == (SyncRun, "r", "<SyncRun r>")
            client.run("r").signal(go)
            assert run.result() == 7
            assert isinstance(run.fork(), SyncRun)
            assert [each.id for each in client.runs(status="completed")][-1] == "r"
            with pytest.raises(retoma.RunNotFound):
                client.run("nobody").describe()
            with pytest.raises(retoma.InvalidArgument):
                list(client.runs(status="bogus"))
            with limited_to(100):
                assert client.execute(echo, "bounded") == "bounded"
        with pytest.raises(retoma.RetomaError, match="closed"):
            client.run("r").describe()

    await asyncio.to_thread(use)
    assert 50 < budgets["bounded"] < 100


def test_every_method_has_a_twin_with_its_signature():
    for twin, original in ((SyncClient, Client), (SyncRun, Run)):
        for name in (name for name in dir(original) if not name.startswith("_")):
            method = getattr(twin, name)
            assert inspect.signature(method) == inspect.signature(getattr(original, name))
            assert not inspect.iscoroutinefunction(method)


def test_leaving_an_iterator_closes_what_is_behind_it():
    closed = threading.Event()

    class Endless:
        async def items(self):
            try:
                while True:
                    yield 1
            finally:
                closed.set()

    class SyncEndless(Twin, of=Endless):
        _inner = Endless()

    for _ in SyncEndless().items():
        break
    assert closed.wait(30)


@pytest.mark.usefixtures("no_earlier_garbage")
async def test_many_threads_share_one_client(once, caplog):
    def use():
        with SyncClient(once.main.address) as client, ThreadPoolExecutor(16) as threads:

            def call(number):
                return client.execute(echo, str(number), deadline=100 if number % 2 else None)

            return list(threads.map(call, range(100)))

    assert await asyncio.to_thread(use) == list(map(str, range(100)))
    assert not [record for record in caplog.records if record.name == "asyncio"]


@pytest.mark.parametrize("deadline", [None, 100])
async def test_closing_ends_the_calls_of_other_threads(once, deadline):
    client = SyncClient(once.main.address)
    call = asyncio.create_task(asyncio.to_thread(client.execute, hanging, "x", deadline=deadline))
    await seen("x started")
    await asyncio.to_thread(client.close)
    with pytest.raises(retoma.RetomaError, match="closed"):
        await call
    await seen("x stopped")


@pytest.mark.parametrize("endings", ["in time", "late"])
async def test_one_async_client_serves_one_event_loop_after_another(once, endings):
    source = """
        import asyncio, os, sys, retoma
        if sys.argv[2] == "late":
            async def wait_for_nothing(channel): pass
            retoma._client.transport._flush = wait_for_nothing
        client = retoma.Client(sys.argv[1])
        for number in range(30):
            call = client.execute("echo", "hi", deadline=100 if number % 2 else None)
            assert asyncio.run(call) == "hi"
            if number in (9, 29):
                print(len(os.listdir("/dev/fd")))
        asyncio.run(client.close())
    """
    done = await script(source, once.main.address, endings)
    early, late = map(int, done.out.split())
    assert late < early + 10
    assert not done.err


async def test_a_fork_works_before_the_first_call_and_is_refused_after_it(once):
    source = """
        import asyncio, os, sys, retoma
        client = retoma.SyncClient(sys.argv[1])

        def in_a_fork(call):
            if not os.fork():
                try:
                    print(call(), flush=True)
                except retoma.RetomaError as error:
                    print(error, flush=True)
                os._exit(0)
            os.wait()

        in_a_fork(lambda: client.execute("echo", "child"))
        print(client.execute("echo", "parent"), flush=True)
        for _ in range(20):  # gRPC's own fork handlers would abort some of these
            in_a_fork(lambda: client.execute("echo", "inherited"))
        in_a_fork(lambda: retoma.SyncClient(sys.argv[1]).execute("echo", "new"))
        in_a_fork(lambda: asyncio.run(retoma.Client(sys.argv[1]).execute("echo", "async")))
        print(client.execute("echo", "parent again"))
    """
    done = await script(source, once.main.address)
    child, parent, *refused, again = done.out.splitlines()
    assert (child, parent, again) == ("child", "parent", "parent again")
    assert ["make the first call after the fork" in line for line in refused] == [True] * 22
    assert not done.err


@activity
def runs_a_program() -> str:
    done = subprocess.run(["echo", "thread"], capture_output=True, text=True, check=True)
    return done.stdout + done.stderr


@activity
async def runs_a_program_async() -> str:
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    process = await asyncio.create_subprocess_exec("echo", "task", **pipes)
    return (await process.communicate())[0].decode()


@workflow
async def programs() -> list[str]:
    calls = [call() for call in (runs_a_program, runs_a_program_async) for _ in range(5)]
    return await asyncio.gather(*calls)


async def test_activities_run_subprocesses(once):
    assert await once.client.execute(programs) == ["thread\n"] * 5 + ["task\n"] * 5


@workflow
async def blocks(address: str) -> None:
    SyncClient(address).run("r").cancel()


async def test_a_workflow_may_not_use_it(once):
    with pytest.raises(RunFailed, match="move the call to an activity"):
        await once.client.execute(blocks, once.main.address)


async def test_a_disconnect_reaches_a_sync_client_in_a_threaded_handler(once):
    api, gone = FastAPI(), asyncio.Event()

    @api.get("/")
    def handler():
        with SyncClient(once.main.address) as client:
            client.execute(hanging, "r", id="r")

    async def receive():
        await gone.wait()
        return {"type": "http.disconnect"}

    scope = {"type": "http", "method": "GET", "path": "/", "headers": [], "query_string": b""}
    request = asyncio.create_task(DeadlineMiddleware(api, default=10)(scope, receive, None))
    await seen("r started")
    gone.set()
    assert (await ended(once.client.run("r"))).reason == "the caller of run 'r' hung up"
    await request

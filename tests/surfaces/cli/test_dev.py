"""`retoma dev`."""

import signal

import psutil
import pytest

from tests.support.waiting import until, until_explained

pytestmark = pytest.mark.slow

APP = "tests/surfaces/cli/app.py"


def family(process):
    return psutil.Process(process.pid).children(recursive=True)


async def until_gone(processes):
    def is_gone(process):
        try:
            return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    await until(lambda: all(map(is_gone, processes)))


async def test_runs_outlast_restarts_and_no_process_does(processes, tmp_path):
    dev = await processes.dev(APP, "--lease", "2")
    assert dev.http_url in dev.log
    assert f"export RETOMA_ADDRESS={dev.address}" in dev.log
    client = processes.client()
    await until_explained(run := await client.start("pinned"), "signal")
    assert await (await client.start("crashes")).result() == 2
    assert "the worker has ended, and is started again" in dev.log

    started = family(dev)
    dev.send(signal.SIGINT)
    assert await dev.wait() == 0
    await until_gone(started)
    assert "Traceback" not in dev.log

    await dev.start()
    await run.signal("answer", 7)
    assert await run.result() == 7

    blocking = await client.start("held", str(tmp_path), True)
    await until((tmp_path / "started").exists)
    assert (await blocking.describe()).pending[0].state == "running"
    started = family(dev)
    dev.kill()
    await until_gone(started)


async def test_without_an_app_there_is_only_the_server(processes):
    dev = await processes.dev()
    assert "retoma worker app.py" in dev.log
    await until_explained(await processes.client().start("anything"), "Nobody is polling")
    assert (processes.directory / "data" / ".gitignore").read_text() == "*\n"
    assert await dev.terminate() == 0

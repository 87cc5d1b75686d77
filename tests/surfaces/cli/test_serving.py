"""`retoma server` and `retoma worker` as processes."""

import signal

import pytest

from tests.support.waiting import until

pytestmark = pytest.mark.slow

APP = "tests.surfaces.cli.app"


async def test_a_worker_drains_on_sigterm_and_exits_at_once_on_a_second_one(processes, tmp_path):
    server = await processes.server()
    worker = await processes.worker(APP, "--build", "one", "--grace", "10 min")
    client = processes.client()
    run = await client.start("held", str(tmp_path))
    await until((tmp_path / "started").exists)
    await server.restart()
    worker.send(signal.SIGTERM)
    await worker.until_logged("stopping")
    (tmp_path / "go").touch()
    assert await worker.wait() == 0

    await worker.start()
    assert await run.result() == "released"
    assert "attempt_failed" not in [event.kind for event in await run.history()]

    (stuck := tmp_path / "stuck").mkdir()
    await client.start("held", str(stuck), True)
    await until((stuck / "started").exists)
    worker.send(signal.SIGINT)
    worker.send(signal.SIGTERM)
    assert await worker.wait() in (130, 143)
    assert await server.terminate() == 0

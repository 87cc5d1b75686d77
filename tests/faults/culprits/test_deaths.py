"""One turn or step that kills its worker harms no other run. The one worker is always restarted."""

import asyncio
from contextlib import asynccontextmanager

import pytest

import retoma
from tests.faults.culprits import app
from tests.support.waiting import until, until_status

APP = "tests.faults.culprits.app"


@asynccontextmanager
async def supervised(processes, **options):
    """Yields the list of the deaths so far."""
    worker, deaths = await processes.worker(APP, wait=False, **options), []

    async def restart():
        while True:
            await until(lambda: not worker.alive, timeout=600)
            deaths.append(worker.log)
            worker.spawn()

    supervisor = asyncio.create_task(restart())
    try:
        yield deaths
    finally:
        supervisor.cancel()
        await asyncio.wait([supervisor])
        if worker.alive:
            await worker.terminate()


@pytest.mark.timeout(240)
async def test_only_the_activity_that_kills_its_worker_fails(processes):
    server = await processes.server("--lease", "2")
    client = processes.client()
    others = [await client.start(app.working, number) for number in range(30)]
    culprit = await client.start(app.crashing, id="culprit")
    others += [await client.start(app.working, number) for number in range(30, 60)]
    async with supervised(processes) as deaths:
        assert [await run.result() for run in others] == list(range(60))
        with pytest.raises(retoma.RunFailed, match="WorkerLost: activity crash kills the workers"):
            await culprit.result()
    assert "activity crash of run 'culprit' kills the workers" in server.log
    assert "tried alone" in deaths[-1]


@pytest.mark.timeout(240)
@pytest.mark.parametrize("fatal", [app.fatal_at_once, app.fatal_later], ids=lambda it: it.name)
async def test_a_workflow_that_kills_its_worker_is_blocked_until_it_is_mended(processes, fatal):
    server = await processes.server("--lease", "2")
    client = processes.client()
    culprit = await client.start(fatal, id="culprit")
    others = [await client.start(app.working, number) for number in range(20)]
    async with supervised(processes) as deaths:
        blocked = await until_status(culprit, "blocked", timeout=120)
        assert [await run.result() for run in others] == list(range(20))
        assert await client.execute(app.working, 7) == 7
        assert len(deaths) <= 5
    assert f"workflow {fatal.name} kills the workers" in blocked.explanation
    assert f"workflow {fatal.name} of run 'culprit' kills the workers" in server.log

    await processes.worker(APP, "--build", "mended", env={"MENDED": "1"})
    assert await asyncio.wait_for(culprit.result(), 30) == "mended"

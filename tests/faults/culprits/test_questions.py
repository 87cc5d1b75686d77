"""Checking a signal or answering a query never runs code that is known to kill workers."""

import pytest

from retoma import QueryFailed
from tests.faults.culprits import app
from tests.faults.culprits.test_deaths import supervised
from tests.support.waiting import until_status


@pytest.mark.timeout(120)
async def test_a_signal_to_a_known_culprit_kills_no_worker(processes):
    await processes.server("--lease", "2")
    culprit = await processes.client().start(app.fatal_at_once)
    async with supervised(processes) as deaths:
        await until_status(culprit, "blocked", timeout=80)
        await processes.client().execute(app.working, 7)
        before = len(deaths)
        await culprit.signal("anything")
        with pytest.raises(QueryFailed, match="kills workers"):
            await culprit.query("anything")
        await processes.client().execute(app.working, 7)
        assert len(deaths) == before

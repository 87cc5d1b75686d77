"""kill -9 of real servers and workers."""

import asyncio
import itertools
from typing import NamedTuple

import pytest

import retoma
from tests.faults.crashes.ledger_app import (
    approve,
    branches,
    collect,
    interrupted,
    nap,
    number,
    refund,
)
from tests.features.workflows.histories import events, until_pending, until_recorded
from tests.support.waiting import until, until_described, until_explained


class Entry(NamedTuple):
    run: str
    name: str
    attempt: str
    key: str


class Site:
    """One server and one worker."""

    def __init__(self, processes):
        self._processes = processes
        self._ledger = processes.directory / "ledger"
        self._ledger.touch()

    async def start(self, lease):
        processes = self._processes
        self.server = await processes.server("--lease", lease, wait=False)
        self.worker = await processes.worker(
            "tests.faults.crashes.ledger_app", env={"LEDGER": self._ledger}
        )
        self.client = processes.client(patience=60)
        return self

    def entries(self, run, name=None):
        entries = [Entry(*line.split()) for line in self._ledger.read_text().splitlines()]
        return [entry for entry in entries if entry.run == run.id and name in (None, entry.name)]

    def open_gate(self, name):
        self._ledger.with_name(name).touch()

    async def kill_and_restart_both(self):
        self.server.kill()
        self.worker.kill()
        await asyncio.gather(self.server.start(), self.worker.start())


@pytest.fixture
def site(processes):
    return Site(processes)


async def test_a_wait_and_a_timer_outlive_server_and_worker(site):
    await site.start(lease=2)
    run = await site.client.start(refund)
    result = asyncio.ensure_future(run.result())
    await until_explained(run, "signal 'approve'")
    napping = await site.client.start(nap, 1)
    (timer,) = await until_recorded(napping, "timer")
    await site.kill_and_restart_both()
    await run.signal(approve)

    assert await result == "pay"
    assert [entry.name for entry in site.entries(run)] == ["propose", "pay", "clean"]
    assert await napping.result() == "woke"
    (fired,) = await events(napping, "timer_fired")
    assert (fired.at - timer.at).total_seconds() >= 0.999999


async def test_all_that_a_killed_server_acknowledged_is_there_once(site):
    await site.start(lease=6)
    client, sent, started, done = site.client, [], [], False
    run = await client.start(collect)

    async def keep_sending():
        for value in itertools.count():
            await run.signal(number, value)
            sent.append(value)
            if done:
                return

    async def keep_starting():
        while not done:
            started.append((await client.start("unserved")).id)

    callers = asyncio.gather(keep_sending(), keep_starting())
    for _ in range(2):
        enough = len(sent) + 20
        await until(lambda enough=enough: len(sent) > enough)
        await site.server.restart()
    done = True
    await callers
    await run.signal(number, -1)
    assert await run.result() == sent
    assert sorted([each.id async for each in client.runs(workflow="unserved")]) == sorted(started)


async def test_only_the_unfinished_activity_runs_again_and_under_the_same_key(site):
    await site.start(lease=2)
    run, once = [await site.client.start(interrupted, flag) for flag in (False, True)]
    for each in (run, once):
        await until_described(each, lambda it: it.pending and it.pending[0].progress)
    site.worker.kill()
    site.open_gate("during")
    await site.worker.start()

    assert await run.result() == ["during", "attempt 1 was here"]
    before, first, second = site.entries(run)
    assert (before.name, first.attempt, second.attempt) == ("before", "1", "2")
    assert first.key == second.key != before.key
    with pytest.raises(retoma.RunFailed, match="WorkerLost"):
        await once.result()
    assert [entry.name for entry in site.entries(once)] == ["before", "during"]


async def test_an_activity_that_ends_while_the_server_is_dead_does_not_run_again(site):
    await site.start(lease=6)
    run = await site.client.start(interrupted, True)
    await until(lambda: site.entries(run, "during"))
    site.server.kill()
    site.open_gate("during")
    await site.server.start()
    assert await run.result() == ["during", None]
    assert len(site.entries(run)) == 2


async def test_each_result_reaches_its_own_call_when_the_worker_dies_between_them(site):
    await site.start(lease=2)
    run = await site.client.start(branches)
    await until_pending(run, "running", 3)
    for count, name in enumerate(["c1", "a1", "c2", "b1", "b2", "a2"], 1):
        site.open_gate(name)
        await until_recorded(run, "result", count)
        if count in (1, 3):
            await site.worker.restart()
    assert await run.result() == ["a1", "a2", "b1", "b2", "c1", "c2"]
    assert len(site.entries(run, "c1")) == 1
    assert len({(entry.name, entry.key) for entry in site.entries(run)}) == 6

import asyncio
import signal
from collections import Counter
from time import monotonic

import pytest

import retoma
from retoma import Retry, activity, workflow
from retoma._worker import attempts, calls
from retoma._worker.runs import Runs
from retoma_server.engine.config import Config
from tests.faults.chaos import ledger
from tests.faults.production import app
from tests.faults.production.common import SHORT, Gate, add
from tests.support.proxy import LossyTransport
from tests.support.waiting import until, until_described, until_explained, until_status


@pytest.fixture
def entries(tmp_path, monkeypatch):
    """Reads what the activities of `app` did, in any process."""
    monkeypatch.setenv(ledger.VARIABLE, str(tmp_path / "ledger"))
    return lambda step: [entry for entry in ledger.read(tmp_path / "ledger") if entry.step == step]


async def test_a_frozen_worker_wakes_and_changes_nothing(cluster, processes, entries, tmp_path):
    await cluster.start(engine=SHORT)
    frozen = await processes.worker(app.__name__, address=cluster.main.address)
    run = await cluster.client.start(app.two_steps, str(tmp_path / "go"))
    await until(lambda: entries("wait"))
    frozen.freeze()
    # An activity that is sent to it now lies in its socket, and is done elsewhere when it wakes.
    other = await cluster.worker(app.noting)
    unread = await cluster.client.start(app.noting, 1)
    await cluster.stop(other)
    await cluster.worker(app)
    await until(lambda: len(entries("wait")) > 1)
    (tmp_path / "go").touch()
    assert frozen.pid not in [*await run.result(), await unread.result()]
    history = repr(await run.history())

    frozen.thaw()
    await frozen.until_logged("joining again")
    await until(lambda: len(cluster.main.engine.dispatcher.sessions) == 2)
    assert repr(await run.history()) == history
    assert frozen.pid not in [entry.pid for entry in entries("after") + entries("note")]


async def test_a_worker_begins_nothing_once_its_lease_may_have_ended(cluster):
    await cluster.start(engine=SHORT)
    gate, client = Gate(), await cluster.connect(cluster.main)
    lossy = LossyTransport.around(client)
    lossy.drop_reply("Renew", times=10**6)  # the lease holds, but the worker cannot know
    await cluster.worker(*gate.code, client=client)
    await until(lambda: lossy.dropped["Renew"] > 16)
    run = await cluster.client.start(gate.gated)
    await until_described(run, lambda it: [step.state for step in it.pending] == ["running"])
    renewals = lossy.dropped["Renew"]
    await until(lambda: lossy.dropped["Renew"] > renewals + 2)
    assert gate.attempts == []
    lossy.heal()
    gate.open.set()
    await run.result()


@pytest.mark.parametrize("is_inline", [False, True])
async def test_nor_does_it_begin_what_it_was_preparing_as_its_lease_ended(
    cluster, monkeypatch, is_inline
):
    begun = []

    @activity
    async def pay() -> None:
        begun.append(True)

    @workflow
    async def pays() -> None:
        await (retoma.step("pay", pay.fn) if is_inline else pay())

    await cluster.start(engine=SHORT)
    client = await cluster.connect(cluster.main)
    lossy = LossyTransport.around(client)
    await cluster.worker(pays, pay, client=client)
    owner, name = (Runs, "with_closure") if is_inline else (calls, "read_arguments")
    prepare = getattr(owner, name)

    def outlast_the_lease(*args):
        lossy.drop_reply("Renew", times=10**6)
        monkeypatch.setattr(attempts, "monotonic", lambda: monotonic() + SHORT.lease)
        return prepare(*args)

    monkeypatch.setattr(owner, name, outlast_the_lease)
    run = await cluster.client.start(pays)
    await until(lambda: lossy.dropped["Renew"] > 2)
    assert not begun
    monkeypatch.undo()
    lossy.heal()
    await run.result()
    assert begun == [True]


async def test_a_blocked_event_loop_keeps_its_lease_and_its_timeout(cluster, processes, tmp_path):
    await cluster.start(engine=SHORT)
    worker = await processes.worker(app.__name__, address=cluster.main.address)
    directory = cluster.main.engine.membership
    (name,) = directory.workers
    run = await cluster.client.start(app.hogging, str(tmp_path / "go"))
    await worker.until_logged("the event loop is blocked")
    assert "hog" in worker.log.partition("the event loop is blocked")[2]
    three_leases = directory.workers[name].member.expires_at + 3 * SHORT.lease
    await until(lambda: directory.workers[name].member.expires_at > three_leases)
    await until_described(run, lambda it: "activity" not in [step.kind for step in it.pending])
    (tmp_path / "go").touch()
    assert await run.result() == "TimeoutError"


async def test_code_that_never_yields_blocks_only_its_run(served, processes, entries):
    limit = {"RETOMA_TURN_CPU_LIMIT": 0.3}
    await processes.worker(app.__name__, address=served.main.address, env=limit)
    for code in (app.spinning, app.swallowing):
        run = await served.client.start(code)
        await until_status(run, "blocked")
        (blocked,) = [event for event in await run.history() if event.kind == "blocked"]
        assert f"in {code.name}" in blocked.error.traceback
        assert await served.client.execute(app.noting, 1)


async def test_sigterm_lets_a_running_activity_finish(served, processes, entries, tmp_path):
    worker = await processes.worker(app.__name__, "--grace", "1m", address=served.main.address)
    run = await served.client.start(app.two_steps, str(tmp_path / "go"))
    await until(lambda: entries("wait"))
    worker.send(signal.SIGTERM)
    sessions = served.main.engine.dispatcher.sessions
    await until(lambda: all(session.draining for session in sessions.values()))
    (tmp_path / "go").touch()
    assert await worker.wait() == 0
    assert not served.main.engine.membership.workers
    await served.worker(app)
    first, second = await run.result()
    assert first == worker.pid != second
    assert [entry.attempt for entry in entries("wait") + entries("after")] == [1, 1]


async def test_work_that_outlasts_the_grace_is_handed_back_free(served):
    gate = Gate(retry=Retry(attempts=2))
    worker = await served.worker(*gate.code)
    run = await served.client.start(gate.gated)
    for times in (1, 2, 3):
        await gate.reached(times)
        await served.stop(worker)
        worker = await served.worker(*gate.code)
    gate.open.set()
    assert await run.result() == 1


async def test_at_most_once_survives_a_shutdown_with_running_and_just_polled_work(served):
    gate, client = Gate(retry=Retry(attempts=1)), await served.connect(served.main)
    lossy = LossyTransport.around(client)
    await served.worker(gate.gated)
    worker = await served.worker(gate.code[1], client=client)
    running = await served.client.start(gate.gated)
    await gate.reached()
    for method in ("Poll", "Renew"):
        lossy.drop_reply(method, when=lambda delivery: delivery.tasks, times=10**6)
    polled = await served.client.start(gate.gated)
    await until(lambda: lossy.dropped)
    await served.stop(worker)
    gate.open.set()
    await served.worker(gate.code[1])
    with pytest.raises(retoma.RunFailed, match="shut down"):
        await running.result()
    assert await polled.result() == 1
    assert gate.attempts == [1, 1]


async def test_a_cold_worker_replays_many_long_histories(cluster):
    await cluster.start(engine=Config(turn_timeout=2))
    executions = Counter()

    @activity
    async def count(number: int) -> int:
        executions[number] += 1
        return 1

    @workflow
    async def long(number: int) -> int:
        total = 0
        for _ in range(10):
            total += sum(await asyncio.gather(*(count(number) for _ in range(5))))
        return total + await add.receive()

    worker = await cluster.worker(long, count)
    runs = await asyncio.gather(*(cluster.client.start(long, number) for number in range(200)))
    for run in runs:
        await until_explained(run, "signal 'add'")
    await cluster.stop(worker)
    await asyncio.gather(*(run.signal(add, 1) for run in runs))
    client = await cluster.connect(cluster.main)
    sent = LossyTransport.around(client).sent
    await cluster.worker(long, count, client=client)
    assert await asyncio.gather(*(run.result() for run in runs)) == [51] * 200
    assert set(executions.values()) == {50}
    assert (sent["Replay"], sent["Join"]) == (200, 1)  # no replay was given up and begun again

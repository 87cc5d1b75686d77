"""An accepted event has its effect once, whichever statement fails and however late a server is."""

import asyncio

import pytest

from retoma import RetomaError, RunCancelled, Unavailable
from retoma.v1.worker_service_pb2 import Lease
from retoma_server.store.postgres.database import Database
from tests.faults.chaos import triggers as chaos
from tests.features.triggers import app
from tests.features.triggers.app import Edit, Order, order, reactions, settled, states
from tests.support.dumps import sql
from tests.support.waiting import until

STATEMENTS = (
    "add_event_with_reactions",
    "pending_reactions",
    "event_by_id",
    "commit_linked",
    "skip_reaction",
)


@pytest.mark.parametrize("lands", [False, True], ids=["before", "after"])
@pytest.mark.parametrize("statement", STATEMENTS)
async def test_a_lost_connection_at_any_statement(cluster, monkeypatch, statement, lands):
    fetch, calls = Database.fetch, []

    async def failing(database, name, *args, **options):
        if name == statement and options.get("urgent"):
            calls.append(name)
            if len(calls) % 2 and len(calls) < 8:
                if lands:
                    await fetch(database, name, *args, **options)
                raise Unavailable("the connection was lost")
        return await fetch(database, name, *args, **options)

    monkeypatch.setattr(Database, "fetch", failing)
    client = (await cluster.start()).client
    await cluster.worker(app)
    await client.publish(app.placed, order("A", audit=1))
    await client.publish(app.placed, order("A"))
    await client.publish(app.withdrawn, {"order_id": "A"})
    assert sorted(states(await settled(client, "placed"))) == ["done", "done", "skipped"]
    assert states(await settled(client, "withdrawn")) == ["done"]
    with pytest.raises(RunCancelled):
        await client.run("order-A").result()
    assert len([run async for run in client.runs()]) == 2 and calls


def hold_commits(server, monkeypatch):
    """Stop a server just before each commit for a reaction, as a frozen process would."""
    runs, held, go_on = server.engine.store.runs, asyncio.Event(), asyncio.Event()
    commit = runs.commit

    async def late(batch, version):
        if any(run.changes and run.changes.reactions for run in batch):
            held.set()
            await go_on.wait()
        return await commit(batch, version)

    monkeypatch.setattr(runs, "commit", late)
    return held, go_on


async def test_a_late_server_does_not_start_again_a_run_that_was_deleted(served, monkeypatch):
    client, late = served.client, await served.server()
    await served.worker(app)
    held, go_on = hold_commits(late, monkeypatch)
    publish = asyncio.create_task((await served.connect(late)).publish(app.placed, {"audit": 1}))
    await held.wait()
    [(_, run_id, _)] = await settled(client, "placed")
    await client.run(run_id).result()
    await client.run(run_id).delete()
    go_on.set()
    await publish
    assert [run async for run in client.runs()] == []


async def test_a_late_cancel_spares_a_run_that_was_started_after_its_event(served, monkeypatch):
    async def nothing(*_):
        return []

    engine, client = served.main.engine, served.client
    await served.worker(app)
    with monkeypatch.context() as late:
        late.setattr(engine.triggers, "carry_out", nothing)
        late.setattr(engine.store.reactions, "soonest", nothing)
        await client.publish(app.withdrawn, {"order_id": "A"})
        [(at,)] = await sql(served.database_url, "SELECT at FROM retoma.reactions")
        await until(lambda: engine.clock.now() > at)
        run = await client.start(app.fulfil, Order(order_id="A"), id="order-A")
    [(state, _, reason)] = await settled(client, "withdrawn")
    assert (state, "after the event" in reason) == ("skipped", True)
    assert (await run.describe()).status == "running"


async def test_a_server_that_is_killed_before_it_starts_the_runs(processes):
    first, second = await asyncio.gather(processes.server(), processes.server())
    client = processes.client(second.address)
    await (
        await processes.worker("tests.features.triggers.app", address=second.address)
    ).terminate()
    await sql(
        processes.database_url,
        "ALTER TABLE retoma.reactions ADD CONSTRAINT stuck CHECK (state = 1)",
    )
    doomed = processes.client(first.address)
    await doomed.publish(app.placed, order("A", cents=4))
    await doomed.publish(app.placed, order("B"))
    await doomed.publish(app.withdrawn, {"order_id": "B"})
    await doomed.publish(app.paid, Order(order_id="A"))
    first.kill()
    assert states(await reactions(client, "placed")) == ["pending", "pending"]
    await sql(processes.database_url, "ALTER TABLE retoma.reactions DROP CONSTRAINT stuck")
    assert states(await settled(client, "withdrawn")) == ["done"]
    await settled(client, "placed")
    await processes.worker("tests.features.triggers.app", address=second.address)
    # It finds the payment, although that was published before the run came to be.
    assert await client.run("order-A").result() == 4
    with pytest.raises(RunCancelled):
        await client.run("order-B").result()


async def test_a_long_line_for_one_id_is_taken_in_order_after_an_outage(served, monkeypatch):
    async def nothing(*_):
        return []

    client, triggers = served.client, served.main.engine.triggers
    await served.worker(app)
    with monkeypatch.context() as late:
        late.setattr(triggers, "carry_out", nothing)
        for number in range(120):
            await client.publish(app.edited, Edit(doc="1", text=str(number)))
    await client.publish(app.edited, Edit(doc="1", text="last"))
    assert states(await reactions(client, "edited")) == ["skipped"] * 120 + ["pending"]


async def test_a_worker_with_triggers_refuses_a_server_that_would_ignore_them(served, monkeypatch):
    async def join(*_):
        return Lease(seconds=6)

    monkeypatch.setitem(served.main.api._handlers, "Join", join)
    with pytest.raises(RetomaError, match="too old for start_on"):
        await served.worker(app)


def test_the_chaos_trial_sees_a_lost_doubled_or_wrong_effect():
    right = [("receipt", "7:1"), ("case", "RunCancelled"), ("statement", "7:5")]
    assert chaos.audit([7], right) == []
    for wrong in (right[1:], right + right[:1], [*right[:2], ("statement", "7:3")]):
        assert chaos.audit([7], wrong)

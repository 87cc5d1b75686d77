"""Two teams on one server. Neither's clients or misconfigured workers reach the other's runs."""

import asyncio

import pytest

from retoma import HookClosed, PermissionDenied, RunNotFound
from retoma.v1 import run_service_pb2 as runs
from retoma.v1 import worker_service_pb2 as workers
from retoma.v1.history_pb2 import Empty, Payload
from retoma_server.api import tokens
from tests.features.security import app
from tests.support.waiting import until, until_described


async def report(client, worker, **body):
    duplex = client._connection.transport.duplex("Report")
    await duplex.write(workers.Reports(worker=worker, reports=[workers.Report(id=1, **body)]))
    try:
        return await duplex.read()
    finally:
        duplex.close()


def call(client, method, request):
    return client._connection.transport.call(method, request, 30)


async def test_a_token_works_only_in_its_own_namespace(guarded):
    secret = await tokens.create(guarded.tokens, "root", "admin", "red")
    named = await guarded.cluster.connect(guarded.server, token=secret, namespace="red")
    await named.start(app.sleeping)
    wrong = await guarded.cluster.connect(guarded.server, token=secret, namespace="blue")
    with pytest.raises(PermissionDenied, match="belongs to namespace 'red', not 'blue'"):
        await wrong.start(app.sleeping)


async def test_callers_find_nothing_of_another_namespace(guarded):
    await guarded.worker(app, namespace="red")
    red = await guarded.client("admin", namespace="red")
    blue = await guarded.client("admin", namespace="blue")
    mine = await red.start(app.hooked, "token", id="same")
    await until(lambda: anext(red.approvals(), None))

    run = blue.run("same")
    for attempt in (
        run.describe,
        run.history,
        run.result,
        run.cancel,
        run.terminate,
        run.fork,
        lambda: call(blue, "Delete", runs.DeleteRequest(id="same")),
        lambda: run.query("state"),
        lambda: run.signal("approve", "x"),
        lambda: anext(run.stream()),
        lambda: anext(blue.approvals(run_id="same")),
        lambda: call(blue, "List", runs.ListRequest(parent_id="same")),
    ):
        with pytest.raises(RunNotFound):
            await attempt()
    with pytest.raises(HookClosed, match="no hook has the token"):
        await blue.resume("token", "x")
    assert [run async for run in blue.runs()] == [it async for it in blue.approvals()] == []
    queues = await call(blue, "Queues", Empty())
    assert not queues.lanes and not queues.workers

    # The same id and token are free there, and red's worker takes none of blue's work.
    theirs = await blue.start(app.hooked, "token", id="same")
    await red.resume("token", "red")
    assert await mine.result() == "red by admin"
    assert len(await theirs.history()) == 1
    await guarded.worker(app, namespace="blue")
    await until(lambda: anext(blue.approvals(), None))
    await blue.resume("token", "blue")
    assert await theirs.result() == "blue by admin"


async def test_a_workers_id_and_claims_are_useless_in_another_namespace(guarded):
    red = await guarded.client("admin", namespace="red")
    blue = await guarded.client("admin", namespace="blue")
    engine = guarded.server.engine
    known = workers.Definition(name="sleeping", queue="default")
    info = workers.WorkerInfo(id="w", concurrency=1, workflows=[known])
    await call(red, "Join", info)
    run = await red.start(app.sleeping)

    assert not (await call(blue, "Join", info)).seconds
    assert (await call(blue, "Renew", workers.RenewRequest(worker="w"))).expired
    assert (await call(blue, "Poll", workers.PollRequest(worker="w"))).expired
    assert "w" not in engine.dispatcher.sessions
    await call(blue, "Leave", workers.LeaveRequest(worker="w"))
    assert not (await call(red, "Renew", workers.RenewRequest(worker="w"))).expired

    turn = (await call(red, "Poll", workers.PollRequest(worker="w"))).activations[0]
    session = engine.dispatcher.sessions["w"]
    assert (await call(blue, "Poll", workers.PollRequest(worker="w", draining=True))).expired
    with pytest.raises(RunNotFound):
        await call(blue, "Replay", workers.ReplayRequest(run=turn.run, end=1))
    blocked = workers.Turn(claim=turn.claim, blocked={"message": "by blue"})
    assert (await report(blue, "w", run=turn.run, turn=blocked)).refused == [1]
    assert session.turns and not session.draining
    assert (await run.describe()).status == "running"

    query = asyncio.create_task(run.query("state"))

    async def asked():
        await call(red, "Renew", workers.RenewRequest(worker="w"))
        return (await call(red, "Poll", workers.PollRequest(worker="w"))).questions

    question = (await until(asked))[0]
    for client, text in ((blue, '"blue"'), (red, '"red"')):
        await report(client, "w", answer=workers.Answer(id=question.id, result=Payload(json=text)))
    assert await query == "red"


async def test_without_authentication_namespaces_still_keep_runs_apart(served):
    staging = await served.connect(served.main, namespace="staging")
    run = await staging.start(app.sleeping, id="one")
    await until_described(run, lambda it: it.status == "running")
    with pytest.raises(RunNotFound):
        await served.client.run("one").describe()

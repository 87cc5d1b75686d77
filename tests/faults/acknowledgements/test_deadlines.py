"""The caller of `execute` and the run agree on how it ended."""

import asyncio
from contextlib import asynccontextmanager
from time import monotonic

import grpc
import httpx
import pytest

from retoma import (
    Client,
    DeadlineExceeded,
    RunNotFound,
    SyncClient,
    activity,
    remaining,
    run_info,
    workflow,
)
from retoma.propagation import DeadlineMiddleware
from retoma.v1.history_pb2 import STATUS_COMPLETED, Payload
from retoma.v1.run_service_pb2 import StartRequest
from retoma.v1.run_service_pb2_grpc import RunServiceStub
from retoma_server.api.waiting import outcome as outcome_of
from retoma_server.core.attachments import Detach
from retoma_server.core.reading import Inspect
from tests.features.deadlines import stage
from tests.features.deadlines.stage import ended, hanging, opened, outcome, seen
from tests.support.processes import free_port
from tests.support.proxy import LossyTransport, Proxy
from tests.support.waiting import until


@activity
async def finish(before_deadline: float) -> bool:
    await asyncio.sleep(remaining() - before_deadline)
    return True


@workflow
async def close_call(before_deadline: float) -> bool:
    return await finish(before_deadline)


async def assert_agreement(cluster, completes, count, *, last=0.04):
    """`completes(id, before_deadline)` says whether its caller was told that the run completed."""

    async def call(number):
        await asyncio.sleep(number * 0.005)
        return await completes(f"r{number}", last * (number * 37 % count + 1) / count)

    async def completed(number):
        run = cluster.client.run(f"r{number}")
        if isinstance(await outcome(run.describe()), RunNotFound):
            return False  # the call's time ran out before it reached the server
        return (await ended(run)).status == "completed"

    # Asked afterwards: hundreds of pollers on the server's event loop would make it unreachable.
    told = await asyncio.gather(*map(call, range(count)))
    assert [number for number in range(count) if told[number] != await completed(number)] == []


class SlowReplies(LossyTransport):
    """Each outcome takes longer to arrive than the run had to spare."""

    async def call(self, method, request, timeout):
        async with asyncio.timeout(timeout):
            reply = await super().call(method, request, timeout)
            await asyncio.sleep(0.05)
        return reply


async def test_400_runs_that_end_in_the_last_moment_agree_with_their_callers(served, monkeypatch):
    # On a busy machine the server may take longer than the usual grace to say how a run ended.
    monkeypatch.setattr("retoma._client.timed_call.OUTCOME_GRACE", 20.0)
    await served.worker(
        close_call, finish, concurrency=400, client=await served.connect(served.main)
    )
    SlowReplies.around(served.client)

    async def completes(id, before):
        return await outcome(served.client.execute(close_call, before, id=id, deadline=1)) is True

    # So many runs lag, and only a wide spread has some of them end just before their deadline.
    await assert_agreement(served, completes, 400, last=0.6)


async def test_the_blocking_client_agrees_with_its_runs(served):
    await served.worker(close_call, finish)
    client = SyncClient(served.main.address)
    SlowReplies.around(client._inner)

    async def completes(id, before):
        call = asyncio.to_thread(client.execute, close_call, before, id=id, deadline=1)
        return await outcome(call) is True

    await assert_agreement(served, completes, 5)
    await asyncio.to_thread(client.close)


@activity
async def time_left() -> float:
    return remaining()


@workflow
async def measures() -> float:
    return await time_left()


@asynccontextmanager
async def caller(served, kind, budget):
    """Executes `measures` for a caller who stops listening when its budget is over."""
    if kind in ("grpc", "released client"):
        async with grpc.aio.insecure_channel(served.main.address) as channel:
            request = StartRequest(workflow="measures", id="r")
            if kind == "released client":
                request.deadline = budget
            yield lambda: RunServiceStub(channel).Execute(request, timeout=budget)
        return

    async def handler(scope, receive, send):
        await served.client.execute(measures, id="r")
        await send({"type": "http.response.start", "status": 200, "headers": []})
        await send({"type": "http.response.body"})

    transport = httpx.ASGITransport(DeadlineMiddleware(handler)) if kind == "middleware" else None
    async with httpx.AsyncClient(transport=transport, trust_env=False, timeout=budget) as http:
        yield lambda: http.post(
            f"{served.main.http_url}/api/v1/execute",
            json={"workflow": "measures", "id": "r"},
            headers={"Retoma-Budget-Ms": str(budget * 1000)},
        )


@pytest.mark.parametrize("kind", ["grpc", "released client", "http", "middleware"])
async def test_a_run_leaves_time_for_its_reply_if_its_caller_cannot_wait(served, kind):
    await served.worker(measures, time_left)
    async with caller(served, kind, 100) as call:
        await call()
    run = await served.client.run("r").describe()
    assert run.status == "completed"
    assert (96 if kind == "grpc" else 98) < (run.deadline - run.created_at).total_seconds() < 99.91


async def test_a_plain_grpc_caller_agrees_with_its_runs(served):
    await served.worker(close_call, finish)
    async with grpc.aio.insecure_channel(served.main.address) as channel:

        async def completes(id, before):
            request = StartRequest(workflow="close_call", id=id, args=[Payload(json=str(before))])
            try:
                answer = await RunServiceStub(channel).Execute(request, timeout=2)
            except grpc.RpcError:
                return False
            return answer.status == STATUS_COMPLETED

        await assert_agreement(served, completes, 10)


@pytest.mark.parametrize("given_in", ["body", "header"])
async def test_an_http_caller_agrees_with_its_runs(served, http, given_in):
    await served.worker(close_call, finish)

    async def completes(id, before):
        body, headers = {"workflow": "close_call", "id": id, "args": [before]}, {}
        if given_in == "body":
            body["deadline"] = 1
        else:
            headers["Retoma-Budget-Ms"] = "1000"
        response = await http.post("/api/v1/execute", json=body, headers=headers)
        assert response.status_code == 200, response.text
        return response.json()["status"] == "completed"

    await assert_agreement(served, completes, 30)


async def test_the_command_line_agrees_with_its_runs(served, retoma):
    await served.worker(close_call, finish)

    async def completes(id, before):
        done = await retoma("start", "close_call", before, "--id", id, "--deadline", 1, "--wait")
        return done.status == 0

    await assert_agreement(served, completes, 10)


async def test_an_execute_in_an_activity_leaves_time_for_its_reply(served):
    @activity(timeout=100)
    async def calls() -> float:
        return await served.client.execute(measures, id="inner")

    @workflow
    async def outer() -> float:
        return await calls()

    await served.worker(outer, calls, measures, time_left)
    await served.client.execute(outer)
    run = await served.client.run("inner").describe()
    assert 90 < (run.deadline - run.created_at).total_seconds() < 99.9


@workflow
async def parent(before_deadline: float) -> bool:
    try:
        return await close_call.options(id=run_info().id[1:], deadline=1)(before_deadline)
    except DeadlineExceeded:
        return False


async def test_a_parent_agrees_with_a_child_that_has_a_deadline(served):
    await served.worker(parent, close_call, finish)
    await assert_agreement(
        served, lambda id, before: served.client.execute(parent, before, id=f"p{id}"), 20
    )


async def test_a_reply_that_is_lost_at_the_deadline_is_asked_for_again(served):
    await served.worker(measures, time_left)
    client = await served.connect(served.main)
    await client.execute(measures, id="r")
    end = monotonic() + 0.3
    LossyTransport.around(client).drop_reply("Execute", when=lambda _: monotonic() < end, times=99)
    assert await client.execute(measures, id="r", deadline=0.3) > 0


@pytest.mark.parametrize("abandon_after", [None, 60])
async def test_a_call_that_joins_a_longer_run_says_that_it_goes_on(served, abandon_after):
    await served.worker(stage)
    run = await served.client.start(hanging, "work", id="r", abandon_after=abandon_after)
    with pytest.raises(DeadlineExceeded, match=r"started by an earlier call.*goes on"):
        await served.client.execute(hanging, "work", id="r", deadline=0.1)
    opened.add("work")
    assert await run.result() == "work"


@pytest.mark.parametrize("ends_at_once", [False, True])
async def test_the_last_caller_of_a_longer_run_says_that_it_is_cancelled(
    served, monkeypatch, ends_at_once
):
    engine, apply = served.main.engine, served.main.engine.apply

    async def let_the_run_end(key, operation, **options):
        result = await apply(key, operation, **options)
        if isinstance(operation, Detach) and (await apply(key, Inspect()))[0].cancel_stage:
            await outcome_of(engine, key)
        return result

    if ends_at_once:
        monkeypatch.setattr(engine, "apply", let_the_run_end)
    await served.worker(stage)
    first = asyncio.create_task(served.client.execute(hanging, "work", id="r"))
    await seen("work started")
    second = asyncio.create_task(served.client.execute(hanging, "work", id="r", deadline=1))
    key = engine.cache.find("default", "r").key
    await until(lambda: engine.cache.get(key).state.attachments == 2)
    first.cancel()
    with pytest.raises(DeadlineExceeded, match="is being cancelled"):
        await second
    assert (await ended(served.client.run("r"))).status == "cancelled"


async def test_with_no_time_a_run_is_not_started_but_an_outcome_is_still_told(served):
    await served.worker(measures, time_left)
    with pytest.raises(DeadlineExceeded, match="was not started"):
        await served.client.execute(measures, id="r", deadline=0)
    with pytest.raises(RunNotFound):
        await served.client.run("r").describe()
    result = await served.client.execute(measures, id="r")
    assert await served.client.execute(measures, id="r", deadline=0) == result


async def test_without_a_server_the_caller_is_told_that_the_outcome_is_unknown(served):
    with Proxy(served.main.address) as silent:
        silent.pause()
        for address in (silent.address, f"127.0.0.1:{free_port()}"):
            async with Client(address) as client:
                with pytest.raises(DeadlineExceeded, match=r"run 'r'.*no server said"):
                    await client.execute(measures, id="r", deadline=0.1)

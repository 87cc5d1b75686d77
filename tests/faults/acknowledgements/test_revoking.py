"""A call that is waiting ends when its token is revoked."""

import asyncio

import grpc
import httpx
import pytest

from retoma import Unauthenticated
from retoma.v1.run_service_pb2 import QueryRequest, RunRequest, StartRequest, StreamRequest
from retoma.v1.run_service_pb2_grpc import RunServiceStub
from retoma.v1.worker_service_pb2 import PollRequest, WorkerInfo
from retoma.v1.worker_service_pb2_grpc import WorkerServiceStub
from retoma_server.api import tokens
from tests.features.deadlines.stage import ended
from tests.features.security import app
from tests.support.waiting import until, until_explained


async def test_a_revoked_token_stops_waiting_on_every_surface(guarded):
    server, admin = guarded.server, await guarded.client("admin")
    worker = await guarded.worker(app)
    await until_explained(await admin.start(app.asking, id="r"), "approve")
    await guarded.cluster.stop(worker)  # so that a query waits too
    secret = await tokens.create(guarded.tokens, "leaver", "worker")
    client = await guarded.cluster.connect(server, token=secret)
    stays = asyncio.create_task(admin.run("r").result())
    bearer = {"authorization": f"Bearer {secret}"}

    async def by_sdk(call):
        with pytest.raises(Unauthenticated, match="'leaver' is revoked"):
            await call

    async def by_grpc(method, request):
        with pytest.raises(grpc.RpcError) as refused:
            call = method(request, metadata=tuple(bearer.items()))
            [_ async for _ in call] if isinstance(request, StreamRequest) else await call
        assert refused.value.code() == grpc.StatusCode.UNAUTHENTICATED

    async def by_http(verb, path, status, **options):
        response = await http.request(verb, f"{server.http_url}/api/v1{path}", **options)
        assert response.status_code == status and '"Unauthenticated"' in response.text

    async with (
        grpc.aio.insecure_channel(server.address) as channel,
        httpx.AsyncClient(headers=bearer, trust_env=False, timeout=30) as http,
    ):
        runs, workers = RunServiceStub(channel), WorkerServiceStub(channel)
        await workers.Join(WorkerInfo(id="w", concurrency=1), metadata=tuple(bearer.items()))
        calls = asyncio.gather(
            by_sdk(client.run("r").result()),
            by_sdk(anext(client.run("r").stream())),
            by_sdk(client.execute(app.sleeping, id="sdk", deadline=100)),
            by_grpc(runs.Result, RunRequest(id="r")),
            by_grpc(runs.Execute, StartRequest(workflow="sleeping", id="grpc")),
            by_grpc(runs.Stream, StreamRequest(id="r")),
            by_grpc(workers.Poll, PollRequest(worker="w")),
            by_http("GET", "/runs/r/result", 401),
            by_http("GET", "/runs/r/streams/default", 200),
            by_http("POST", "/execute", 401, json={"workflow": "sleeping", "id": "http"}),
        )
        outcomes = server.engine.outcomes
        await until(lambda: sum(map(len, outcomes._waiters.values())) == 10)
        query = asyncio.create_task(by_grpc(runs.Query, QueryRequest(id="r", name="state")))
        await admin.run("r").describe()
        await guarded.tokens.revoke("default", "leaver")
        await asyncio.wait_for(asyncio.gather(calls, query), 10)

    for id in ("sdk", "grpc", "http"):
        assert (await ended(admin.run(id))).status == "cancelled"
    assert not stays.done()
    stays.cancel()

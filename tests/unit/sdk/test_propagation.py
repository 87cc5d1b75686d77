import asyncio
import contextlib
import hashlib
import socket
from types import SimpleNamespace

import grpc
import httpx
import pytest
import uvicorn
from fastapi import BackgroundTasks, FastAPI, Request
from fastapi.responses import StreamingResponse

from retoma._shared.errors import DeadlineExceeded, InvalidArgument
from retoma._shared.time_left import limited_to, time_left
from retoma.propagation import (
    DeadlineMiddleware,
    grpc_interceptors,
    httpx_hooks,
    sync_grpc_interceptors,
)

CALL_TYPES = ["unary_unary", "unary_stream", "stream_unary", "stream_stream"]


def test_a_budget_only_shrinks():
    with limited_to(None):
        assert time_left() is None
    with limited_to(100):
        with limited_to(500), limited_to(None):
            assert 50 < time_left() <= 100
        with limited_to(-1):
            assert time_left() == 0
        assert time_left() > 50
    assert time_left() is None


@pytest.fixture
async def service():
    seen = []

    async def unary(request, context):
        seen.append((context.time_remaining(), dict(context.invocation_metadata())))
        if request == b"hang":
            await asyncio.Event().wait()
        return b"ok"

    async def stream(request, context):
        yield await unary(request, context)

    handlers = {
        kind: getattr(grpc, f"{kind}_rpc_method_handler")(
            stream if kind.endswith("stream") else unary
        )
        for kind in CALL_TYPES
    }
    server = grpc.aio.server(handlers=[grpc.method_handlers_generic_handler("Probe", handlers)])
    address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    await server.start()
    yield SimpleNamespace(address=address, seen=seen)
    await server.stop(None)


@pytest.fixture(params=["aio", "sync"])
async def call(request, service):
    def begin(kind, payload=b"", **options):
        sent = iter([payload]) if kind.startswith("stream") else payload
        return getattr(channel, kind)(f"/Probe/{kind}")(sent, **options)

    async def call_aio(kind, **options):
        reply = begin(kind, **options)
        return [item async for item in reply] if kind.endswith("stream") else [await reply]

    def call_sync(kind, **options):
        reply = begin(kind, **options)
        return list(reply) if kind.endswith("stream") else [reply]

    if request.param == "aio":
        interceptors = grpc_interceptors()
        async with grpc.aio.insecure_channel(service.address, interceptors=interceptors) as channel:
            yield call_aio
    else:
        plain = grpc.insecure_channel(service.address)
        with grpc.intercept_channel(plain, *sync_grpc_interceptors()) as channel:
            yield lambda kind, **options: asyncio.to_thread(call_sync, kind, **options)


@pytest.mark.parametrize("kind", CALL_TYPES)
async def test_a_grpc_call_carries_the_shorter_of_budget_and_timeout(call, service, kind):
    with limited_to(100):
        metadata = [("tenant", "a"), ("retoma-budget-ms", "999999")]
        assert await call(kind, timeout=500, metadata=metadata) == [b"ok"]
        await call(kind, timeout=20)
    await call(kind)
    budgeted, own, unbounded = service.seen
    assert 50 < budgeted[0] < 104
    assert 50_000 < int(budgeted[1]["retoma-budget-ms"]) <= 100_000
    assert budgeted[1]["tenant"] == "a"
    assert own[0] < 21
    assert own[1]["retoma-budget-ms"] == "20000"
    assert unbounded[0] is None
    assert "retoma-budget-ms" not in unbounded[1]


@pytest.mark.parametrize("kind", CALL_TYPES)
@pytest.mark.usefixtures("no_earlier_garbage")
async def test_no_grpc_call_is_sent_with_no_time_left(call, service, kind, caplog):
    with limited_to(0), pytest.raises(DeadlineExceeded, match=f"call /Probe/{kind}") as caught:
        await call(kind)
    assert caught.value.code() is grpc.StatusCode.DEADLINE_EXCEEDED
    await call(kind)
    assert len(service.seen) == 1
    assert not caplog.records


async def test_a_hung_grpc_call_ends_at_the_deadline(call):
    with limited_to(0.05), pytest.raises(grpc.RpcError) as caught:
        await call("unary_unary", payload=b"hang")
    assert caught.value.code() is grpc.StatusCode.DEADLINE_EXCEEDED


def build_site(site, **options):
    app = FastAPI()
    app.add_middleware(DeadlineMiddleware, **options)

    @app.get("/left")
    def left():
        site.entered.set()
        return time_left()

    @app.post("/hang")
    async def hang():
        site.entered.set()
        try:
            await asyncio.Event().wait()
        except asyncio.CancelledError:
            site.cancelled.set()
            await site.release.wait()
            raise

    @app.get("/raise")
    async def fail(late: bool):
        raise DeadlineExceeded("late") if late else KeyError("bug")

    @app.post("/digest")
    async def digest(request: Request):
        return hashlib.sha256(await request.body()).hexdigest()

    @app.get("/stream")
    async def stream(hangs: bool):
        async def lines():
            yield "first\n"
            await (hang() if hangs else site.release.wait())
            yield "last\n"

        return StreamingResponse(lines())

    @app.get("/background")
    async def background(tasks: BackgroundTasks):
        async def afterwards():
            await site.release.wait()
            site.background.set_result(time_left())

        tasks.add_task(afterwards)

    return app


@contextlib.asynccontextmanager
async def serving(**options):
    site = SimpleNamespace(
        entered=asyncio.Event(),
        cancelled=asyncio.Event(),
        release=asyncio.Event(),
        background=asyncio.Future(),
    )
    with socket.create_server(("127.0.0.1", 0)) as listener:
        site.address = listener.getsockname()
        site.url = f"http://127.0.0.1:{site.address[1]}"
        server = uvicorn.Server(uvicorn.Config(build_site(site, **options), log_config=None))
        running = asyncio.create_task(server.serve([listener]))
        try:
            async with httpx.AsyncClient(**client_options(site)) as site.client:
                yield site
        finally:
            site.release.set()
            server.should_exit = True
            await running


def client_options(site):
    hooks = httpx_hooks()
    return dict(base_url=site.url, event_hooks=hooks, timeout=None, trust_env=False, verify=False)


@pytest.fixture
async def site():
    async with serving() as site:
        yield site


def budget(milliseconds):
    return {"Retoma-Budget-Ms": str(milliseconds)}


async def test_the_budget_crosses_http_from_async_and_sync_clients(site):
    assert (await site.client.get("/left")).json() is None
    with limited_to(100), httpx.Client(**client_options(site)) as sync_client:
        options = {"timeout": httpx.Timeout(500, connect=7, pool=None)}
        for response in (
            await site.client.get("/left", **options),
            await asyncio.to_thread(sync_client.get, "/left", **options),
        ):
            assert 50 < response.json() <= 100
            timeouts = response.request.extensions["timeout"]
            assert timeouts.pop("connect") == 7
            assert all(50 < timeout <= 100 for timeout in timeouts.values())


async def test_nothing_runs_with_no_time_left(site):
    with limited_to(0), pytest.raises(DeadlineExceeded, match="nothing was sent"):
        await site.client.get("/left")
    assert (await site.client.get("/left", headers=budget(0))).status_code == 504
    assert not site.entered.is_set()


async def test_default_and_limit():
    async with serving(default="20s", limit="1m") as site:
        for headers, expected in [({}, 20), (budget(40_000), 40), (budget("9" * 500), 60)]:
            left = (await site.client.get("/left", headers=headers)).json()
            assert expected - 10 < left <= expected
    with pytest.raises(InvalidArgument, match="limit"):
        DeadlineMiddleware(None, limit="1:30")


async def test_a_malformed_header_is_refused(site):
    for value in ["", "soon", "-5", "nan", "inf", "1,500", "5s"]:
        response = await site.client.get("/left", headers=budget(value))
        assert response.status_code == 400
        assert "milliseconds" in response.json()["detail"]
    assert not site.entered.is_set()


async def test_expiry_answers_504_without_waiting_for_cleanup(site):
    assert (await site.client.post("/hang", headers=budget(200))).status_code == 504
    await site.cancelled.wait()


async def test_only_a_deadline_error_becomes_504(site):
    assert (await site.client.get("/raise?late=1")).status_code == 504
    assert (await site.client.get("/raise?late=0", headers=budget(60_000))).status_code == 500


@pytest.mark.parametrize(
    "request_text",
    [
        b"POST /hang HTTP/1.1\r\nHost: a\r\nContent-Length: 2\r\n\r\n{}",
        b"POST /hang HTTP/1.1\r\nHost: a\r\nContent-Length: 99\r\n\r\nhalf",
        b"GET /stream?hangs=1 HTTP/1.1\r\nHost: a\r\n\r\n",
    ],
)
async def test_a_hang_up_cancels_the_handler(site, request_text):
    _, writer = await asyncio.open_connection(*site.address)
    writer.write(request_text)
    await site.entered.wait()
    assert not site.cancelled.is_set()
    writer.close()
    await site.cancelled.wait()


@pytest.mark.parametrize("headers", [{}, {"Expect": "100-continue"}])
async def test_a_large_body_reaches_the_handler_whole(site, headers):
    body = b"".join(b"%08d" % number for number in range(500_000))
    response = await site.client.post("/digest", content=body, headers=headers)
    assert response.json() == hashlib.sha256(body).hexdigest()


async def test_a_stream_flows_as_it_is_made(site):
    async with site.client.stream("GET", "/stream?hangs=0", headers=budget(60_000)) as response:
        lines = response.aiter_lines()
        assert await anext(lines) == "first"
        site.release.set()
        assert [line async for line in lines] == ["last"]


async def test_an_expired_stream_is_broken_off_and_never_looks_complete(site):
    site.release.set()
    with pytest.raises(httpx.RemoteProtocolError):
        await site.client.get("/stream?hangs=1", headers=budget(500))
    assert site.cancelled.is_set()


async def test_a_background_task_outlives_its_response(site):
    assert (await site.client.get("/background", headers=budget(60_000))).status_code == 200
    await site.client.aclose()
    site.release.set()
    assert await site.background is None

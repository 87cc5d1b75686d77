"""Memory is bounded by bytes: large work waits its turn, and holds up nothing small."""

import asyncio
import gc
import json
from functools import partial

import aiohttp
import pytest

from retoma import InvalidArgument, InvalidPayload, Signal, Worker, activity, step, workflow
from retoma.v1.history_pb2 import Payload
from retoma.v1.run_service_pb2 import StartRequest
from retoma_server import parsing
from retoma_server.api import intake
from retoma_server.core.run import Run
from tests.support.waiting import until, until_explained

MB = 1_000_000
wake = Signal("wake", int)


@workflow
async def hoarder(text: str) -> int:
    return len(text) + await wake.receive()


@activity
async def make(size: int) -> str:
    return "x" * size


@workflow
async def forgetful(rounds: int) -> int:
    for _ in range(rounds):
        await make(MB)
    return await wake.receive()


@workflow
async def small() -> int:
    return len(await make(3))


async def test_waiting_runs_are_evicted_by_size_and_go_on(served):
    worker = await served.worker(hoarder, cache_bytes="7MB")
    runs = [await served.client.start(hoarder, "x" * MB) for _ in range(8)]
    for run in runs:
        await until_explained(run, "signal")
    await until(lambda: worker._session.idle)
    assert 1 <= len(worker._session.runs) <= 3
    for run in runs:
        await run.signal(wake, 1)
    assert [await run.result() for run in runs] == [MB + 1] * 8


@pytest.mark.parametrize("call", ["execute", "result"])
async def test_a_caller_who_waits_keeps_no_input_in_the_server(served, call):
    def held():
        runs = (it for it in gc.get_objects() if type(it) is Run and it.start is not None)
        return sum(run.state.workflow == "unserved" for run in runs)

    client, engine = served.client, served.main.engine
    if call == "execute":
        waiting = asyncio.create_task(client.execute("unserved", "x" * MB, id="one"))
    else:
        waiting = asyncio.create_task((await client.start("unserved", "x" * MB, id="one")).result())
    await until(lambda: len(engine.outcomes))
    engine.cache.drop((await engine.find("default", "one")).key)
    gc.collect()
    try:
        assert held() == 0
    finally:
        waiting.cancel()


async def test_a_run_counts_for_what_it_holds_and_not_for_what_it_has_seen(served):
    worker = await served.worker(forgetful, make, cache_bytes="7MB")
    await until_explained(await served.client.start(forgetful, 12), "signal")
    await until(lambda: worker._session.idle)
    assert len(worker._session.runs) == 1


@pytest.mark.parametrize("inline", [False, True])
async def test_large_inputs_wait_for_room_and_small_ones_pass(served, monkeypatch, inline):
    monkeypatch.setattr("retoma._worker.worker.WORK_BYTES", 3 * MB)
    running, most, let_go = 0, 0, asyncio.Event()

    @activity
    async def hold(text: str) -> int:
        nonlocal running, most
        running += 1
        most = max(most, running)
        await let_go.wait()
        running -= 1
        return len(text)

    @workflow
    async def bulky(text: str) -> int:
        return await (step("hold", lambda: hold.fn(text), result=int) if inline else hold(text))

    await served.worker(bulky, hold, small, make, cache_bytes=4 * MB)
    runs = [await served.client.start(bulky, "x" * MB) for _ in range(8)]
    await until_explained(runs[-1], "a free worker for hold")
    assert await served.client.execute(small) == 3
    let_go.set()
    assert [await run.result() for run in runs] == [MB] * 8
    assert most <= 3


async def test_large_calls_are_slowed_while_a_commit_is_slow_and_no_others(served, monkeypatch):
    monkeypatch.setattr(intake, "_MOST_BYTES", 2 * MB)
    engine, let_go = served.main.engine, asyncio.Event()
    commit = engine.store.runs.commit

    async def slow_if_large(runs, version):
        if any(run.state.workflow == "hoarder" for run in runs):
            await let_go.wait()
        return await commit(runs, version)

    monkeypatch.setattr(engine.store.runs, "commit", slow_if_large)
    other = await served.connect(served.main, namespace="other")
    await served.worker(small, make, client=other)
    request = StartRequest(workflow="hoarder", args=[Payload(json=json.dumps("x" * MB))])
    unary = served.client._connection.transport.call
    calls = [asyncio.create_task(unary("Start", request, 60)) for _ in range(20)]
    await until(lambda: engine.committer.backlog >= 2)
    for _ in range(3):
        assert await other.execute(small) == 3
    async with aiohttp.ClientSession(served.main.http_url) as http:
        reply = await http.post("/api/v1/runs", json={"workflow": "small"})
        assert reply.status == 201
    assert engine.committer.backlog <= 7
    let_go.set()
    assert all(reply.created for reply in await asyncio.gather(*calls))


@workflow
async def counts(rows: list[list[int]]) -> int:
    return len(rows)


@pytest.mark.slow
async def test_a_body_of_very_many_values_is_checked_in_another_process(served, monkeypatch):
    monkeypatch.setattr(parsing, "_DENSE", 1000)
    apart, real = [], parsing._in_another_process
    monkeypatch.setattr(parsing, "_in_another_process", lambda it: apart.append(it) or real(it))
    await served.worker(counts)
    rows = [[]] * 1000
    url = f"http://127.0.0.1:{served.main.http_port}/api/v1/execute"
    async with aiohttp.ClientSession() as session:
        reply = await session.post(url, json={"workflow": "counts", "args": [rows]})
        assert (await reply.json())["result"] == 1000
    assert len(apart) == 2
    with pytest.raises(InvalidPayload, match=r"at '1000\.0'"):
        await served.client.start("counts", [*rows, ["x"]])
    for text, why in [("[" * 101 + "]" * 101, "nested deeper"), ("[1,]", "is not JSON")]:
        body = Payload(json=f'[{"[]," * 1000}"]\\"]",{text}]')
        with pytest.raises(InvalidPayload, match=why):
            await served.client._connection.call("Start", StartRequest(workflow="new", args=[body]))


@pytest.mark.parametrize("size", [-1, "lots", None])
async def test_a_cache_size_that_is_no_size_is_refused(served, size):
    with pytest.raises(InvalidArgument, match="cache_bytes"):
        Worker(served.client, small, cache_bytes=size)


async def test_small_work_takes_the_slot_of_a_worker_that_has_no_bytes_left(served, monkeypatch):
    monkeypatch.setattr("retoma._worker.worker.WORK_BYTES", MB)
    let_go, seen = asyncio.Event(), []

    @activity
    async def work(text: str) -> None:
        seen.append(len(text))
        if text:
            await let_go.wait()

    @workflow
    async def job(size: int) -> None:
        await work("x" * size)

    for concurrency, size in (1, 1), (2, MB):
        await served.worker(job, work, concurrency=concurrency, cache_bytes=2 * MB)
        await served.client.start(job, size)
        await until(partial(seen.__contains__, size))
    await until_explained(await served.client.start(job, MB), "a free worker")
    for _ in range(4):
        await served.client.execute(job, 0, deadline=10)
    let_go.set()


@pytest.mark.parametrize(
    ("value", "dense"),
    [
        ("1,2,3,4,5\n" * 100_000, False),
        (json.dumps([["a", "\\"]] * 200_000), False),
        (["\\", *[1] * 400_000], True),
        (["a"] * 400_000, True),
    ],
    ids=["a table in a string", "JSON in a string", "numbers", "strings"],
)
def test_marks_in_strings_are_not_counted_as_values(value, dense):
    assert parsing.is_dense(json.dumps(value)) is dense
    assert parsing.is_dense(json.dumps(value).encode()) is dense

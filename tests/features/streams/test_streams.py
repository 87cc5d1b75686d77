"""What readers get, from each kind of emitter and for each way in which a run can end."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context

import asyncpg
import grpc
import pytest
from pydantic import BaseModel

from retoma import (
    ActivityError,
    DeadlineExceeded,
    FatalError,
    InvalidArgument,
    InvalidPayload,
    RetomaError,
    Retry,
    RunCancelled,
    RunFailed,
    RunNotFound,
    Signal,
    SyncClient,
    activity,
    activity_info,
    continue_as_new,
    emit,
    emit_sync,
    step,
    workflow,
)
from retoma.v1.run_service_pb2 import StreamRequest
from retoma.v1.run_service_pb2_grpc import RunServiceStub
from retoma_server.core.quotas import Limits
from retoma_server.engine.config import Config
from tests.features.streams.reading import RESET, read, values
from tests.support.proxy import LossyTransport
from tests.support.waiting import until, until_status

go = Signal("go")


class Token(BaseModel):
    text: str


@activity
async def say(words: list[str]) -> None:
    for word in words:
        await emit(word)


@activity
def say_on_a_thread(word: str) -> None:
    emit_sync(word)


@activity
async def say_and_hang(word: str) -> None:
    await emit(word)
    await asyncio.Event().wait()


@workflow
async def hanging() -> None:
    await say_and_hang("half")


async def test_every_kind_of_emitter_is_heard_once_and_in_order(app):
    @workflow
    async def speak() -> str:
        await emit("first")
        await say(["a", "b"])
        await emit("between")
        await say_on_a_thread("thread")
        await step("inline", lambda: emit("step"))
        await emit("last")
        return "done"

    await app.worker(speak, say, say_on_a_thread)
    run = await app.client.start(speak)

    live = await read(run.stream())

    assert values(live) == ["first", "a", "b", "between", "thread", "step", "last"]
    assert [chunk.offset for chunk in live] == [1, 2, 3, 4, 5, 6, 7]
    sources = [chunk.source.partition("#")[0] for chunk in live]
    assert sources[:3] == ["workflow", "say", "say"] and sources[5] == "inline"
    assert await read(run.stream()) == live
    for after in range(9):
        assert await read(run.stream(after=after)) == live[after:]


async def test_named_streams_are_apart_typed_and_out_of_history(served):
    @activity
    async def answer() -> None:
        await emit(Token(text="nul \0 ünï 😀"), "tokens")
        await emit(2**63 + 1)
        await emit(None)

    @workflow
    async def ask() -> None:
        await answer()
        await emit(Token(text="unrecorded"), stream="tokens")

    await served.worker(ask, answer)
    run = await served.client.start(ask)

    tokens = values(await read(run.stream("tokens", type=Token)))
    assert tokens == [Token(text="nul \0 ünï 😀"), Token(text="unrecorded")]
    assert values(await read(run.stream())) == [2**63 + 1, None]
    assert await read(run.stream("unused")) == []
    history = repr(await run.history())
    assert "unrecorded" not in history and "ünï" not in history
    with pytest.raises(InvalidPayload, match="chunk 1 of run"):
        await read(run.stream("tokens", type=int))


@pytest.mark.parametrize("how", ["raises", "times out"])
async def test_half_an_answer_is_withdrawn_before_the_retry(served, how):
    heard = asyncio.Event()

    @activity(retry=Retry(first_delay=0), heartbeat_timeout=1 if how == "times out" else None)
    async def answer() -> None:
        await emit("thinking", "notes")
        await emit("Hel")
        if activity_info().attempt == 1:
            await heard.wait()
            if how == "times out":
                await asyncio.Event().wait()
            raise ConnectionError
        await emit("lo")

    @workflow
    async def ask() -> None:
        await answer()

    await served.worker(ask, answer)
    run = await served.client.start(ask)
    chunks = []
    async for chunk in run.stream():
        chunks.append(chunk)
        heard.set()

    assert values(chunks) == ["Hel", RESET, "Hel", "lo"]
    assert chunks[0].source == chunks[1].source != chunks[2].source
    assert values(await read(run.stream("notes"))) == ["thinking", RESET, "thinking"]


async def test_a_last_failure_withdraws_only_its_own_chunks_and_is_raised(served):
    @activity
    async def fail() -> None:
        await emit("wrong")
        raise FatalError("no")

    @workflow
    async def ask() -> None:
        await say(["kept"])
        await fail()

    await served.worker(ask, say, fail)
    chunks = []
    with pytest.raises(RunFailed, match="no"):
        await read((await served.client.start(ask)).stream(), into=chunks)

    assert values(chunks) == ["kept", "wrong", RESET]
    assert chunks[0].source != chunks[1].source == chunks[2].source


async def test_a_cancel_withdraws_nothing_and_cleanup_is_heard(served):
    @workflow
    async def ask() -> None:
        try:
            await say_and_hang("half")
        finally:
            await emit("stopped")

    await served.worker(ask, say_and_hang)
    run = await served.client.start(ask)
    stream = run.stream()
    chunks = [await anext(stream)]
    await run.cancel()

    with pytest.raises(RunCancelled):
        await read(stream, into=chunks)
    assert values(chunks) == ["half", "stopped"]


async def test_a_deadline_ends_the_stream_with_no_worker(served):
    run = await served.client.start(hanging, deadline=0.1)
    with pytest.raises(DeadlineExceeded):
        await read(run.stream())


async def test_a_stream_goes_on_when_its_run_continues_as_new(app):
    @workflow
    async def count(n: int) -> None:
        await say([str(n)])
        await emit(n)
        if n < 2:
            continue_as_new(n + 1)

    await app.worker(count, say)
    chunks = await read((await app.client.start(count, 0)).stream())

    assert values(chunks) == ["0", 0, "1", 1, "2", 2]
    assert len({chunk.source for chunk in chunks[::2]}) == 3


@pytest.mark.slow
async def test_floods_are_held_back_and_a_slow_reader_misses_nothing(served):
    filler, count = "x" * 2000, 1500

    @activity
    async def flood() -> None:
        for n in range(count):
            await emit([0, n, filler])

    @activity
    def flood_from_threads() -> None:
        def work(thread):
            for n in range(count):
                emit_sync([thread, n, filler])

        with ThreadPoolExecutor() as pool:
            for done in [pool.submit(copy_context().run, work, thread) for thread in (1, 2)]:
                done.result()

    @workflow
    async def both() -> None:
        await emit([3, 0, ""])
        await go.receive()
        await asyncio.gather(flood(), flood_from_threads())

    await served.worker(both, flood, flood_from_threads)
    run = await served.client.start(both)
    stream = run.stream()
    await anext(stream)
    await run.signal(go)
    await run.result()

    got = values(await read(stream))
    for emitter in range(3):
        assert [n for who, n, _ in got if who == emitter] == list(range(count))
    database = await asyncpg.connect(served.database_url)
    rows, largest = await database.fetchrow(
        "SELECT count(*), max(octet_length(body)) FROM retoma.chunks"
    )
    await database.close()
    assert rows < count / 5 and largest < 600_000


async def test_a_task_that_outlives_its_attempt_emits_nothing_and_blocks_nothing(served):
    ended, stop, leftovers = asyncio.Event(), asyncio.Event(), []

    async def babble():
        await ended.wait()
        while not stop.is_set():
            await emit("late")

    @activity
    async def careless() -> None:
        await emit("in time")
        leftovers.append(asyncio.create_task(babble()))

    @workflow
    async def ask() -> None:
        await careless()
        await emit("returned")
        await go.receive()

    await served.worker(ask, careless)
    run = await served.client.start(ask)
    stream = run.stream()
    assert values([await anext(stream), await anext(stream)]) == ["in time", "returned"]
    ended.set()
    await run.signal(go)

    assert await read(stream) == []
    stop.set()
    await leftovers[0]


async def test_a_reader_keeps_a_run_alive_and_its_leaving_cancels_it(served):
    await served.worker(hanging, say_and_hang)
    run = await served.client.start(hanging, abandon_after=0)
    stream = run.stream()
    await anext(stream)
    # Its time for a first caller ends later than that of the run which has one.
    await until_status(await served.client.start(hanging, abandon_after=0), "cancelled")
    assert (await run.describe()).status == "running"

    await stream.aclose()

    await until_status(run, "cancelled")
    await until(lambda: not served.main.engine.streams and not served.main.engine.callers.attached)


async def test_the_limit_on_a_runs_streams_is_final_and_names_itself(cluster):
    @activity
    async def endless() -> None:
        while True:
            await emit("x" * 1000)

    @activity
    async def scatter() -> None:
        for n in range(101):
            await emit(n, f"s{n}")

    @workflow
    async def ask() -> None:
        for too_much, text in ((scatter, "101 streams"), (endless, "limit is 20,000")):
            with pytest.raises(ActivityError, match=text) as caught:
                await too_much()
            await emit(caught.value.type)
        await say([])
        await emit("x" * 20_000)

    await cluster.start(engine=Config(limits=Limits(stream_bytes=20_000)))
    await cluster.worker(ask, endless, scatter, say)
    chunks = []
    with pytest.raises(RunFailed, match=r"streams of run .* limit is 20,000"):
        await read((await cluster.client.start(ask)).stream(), into=chunks)

    assert values(chunks) == ["LimitExceeded", "LimitExceeded"]


async def test_bad_input_is_refused_by_name(served):
    @workflow
    async def misuse() -> None:
        for value, stream in ((float("nan"), "default"), (object(), "default"), (1, ""), (1, 2)):
            with pytest.raises(InvalidArgument):
                await emit(value, stream)

    await served.worker(misuse)
    run = await served.client.start(misuse)

    assert await read(run.stream()) == []
    for after in (-1, "3", 2**63):
        with pytest.raises(InvalidArgument, match="offset"):
            await read(run.stream(after=after))
    with pytest.raises(RunNotFound):
        await read(served.client.run("nobody").stream())
    elsewhere = await served.connect(served.main, namespace="other")
    with pytest.raises(RunNotFound):
        await read(elsewhere.run(run.id).stream())
    with pytest.raises(RetomaError, match="only inside"):
        await emit("lost")
    assert await say(["an activity that is called directly has no run"]) is None


async def test_a_sync_client_reads_a_stream(served):
    @workflow
    async def ask() -> None:
        await say(["a", "b"])

    def read_it():
        with SyncClient(served.main.address) as client:
            return values(client.start(ask).stream())

    await served.worker(ask, say)
    assert await asyncio.to_thread(read_it) == ["a", "b"]


async def test_a_plain_grpc_client_reads_a_stream(served):
    @workflow
    async def greets() -> None:
        await emit("hello")

    await served.worker(greets)
    run = await served.client.start(greets)
    async with grpc.aio.insecure_channel(served.main.address) as channel:
        pages = [page async for page in RunServiceStub(channel).Stream(StreamRequest(id=run.id))]
    assert [chunk.value.json for page in pages for chunk in page.chunks] == ['"hello"']
    assert pages[-1].outcome.id == run.id


async def test_a_reader_that_stops_reading_is_sent_no_more_and_holds_up_no_call(served):
    @workflow
    async def counts() -> None:
        for number in range(5):
            await emit(number)
            await go.receive()

    client = await served.connect(served.main)
    lossy, pages = LossyTransport.around(client), []
    lossy.drop_reply("Stream", when=pages.append)
    await served.worker(counts)
    run = await client.start(counts)
    stream = run.stream()
    assert (await anext(stream)).value == 0
    for _ in range(5):
        await run.signal(go)
    await run.result()
    assert sum(bool(page.chunks) for page in pages) == 1
    assert [chunk.value async for chunk in stream] == [1, 2, 3, 4]

"""What handlers of signals and queries see, and what becomes of those that never finish."""

import asyncio

import pytest
from structlog.testing import capture_logs

import retoma
from retoma import Query, QueryFailed, RunCancelled, Signal, activity, condition, workflow
from retoma._replay.loop import watchdog
from retoma.v1.run_service_pb2 import HistoryRequest
from retoma_server.views.timeline import Timeline
from tests.features.approvals.app import go, tell, told, until_asked
from tests.support.waiting import until

tick = Signal("tick", int)
total, stuck = Query("total", int), Query("stuck", int)


@workflow(signals=[tick])
async def counter(count: int, per_history: int) -> None:
    total.on(lambda: count)
    for _ in range(per_history):
        count += await tick.receive()
    retoma.continue_as_new(count, per_history)


@pytest.mark.parametrize(("signals", "per_history"), [(5000, 10_000), (450, 100)])
@pytest.mark.slow
async def test_a_query_sees_every_acknowledged_signal(served, signals, per_history):
    run = await served.client.start(counter, 0, per_history)
    for _ in range(signals // 50):
        await asyncio.gather(*(run.signal(tick, 1) for _ in range(50)))
    asked = asyncio.create_task(run.query(total))
    await served.worker(counter)
    assert await asked == signals


@workflow(signals=[go])
async def has_a_bad_query() -> str:
    @stuck.on
    def spin():
        while True:
            pass

    total.on(lambda: 7)
    try:
        await go.receive()
        return "done"
    finally:
        await tell("finally")


@pytest.mark.parametrize("then", ["cancel", "signal"])
async def test_a_query_that_never_returns_leaves_the_run_unharmed(served, monkeypatch, then):
    await served.worker(has_a_bad_query, tell)
    run = await served.client.start(has_a_bad_query)
    await until_asked(served.client, run)
    assert await run.query(total) == 7
    with monkeypatch.context() as patch:
        patch.setattr(watchdog, "cpu_limit", 0.3)
        with pytest.raises(QueryFailed, match=r"(?s)without waiting.*in spin"):
            await run.query(stuck)
    if then == "cancel":
        await run.cancel()
        with pytest.raises(RunCancelled):
            await run.result()
    else:
        await run.signal(go)
        assert await asyncio.wait_for(run.result(), 20) == "done"
    assert told == ["finally"]


@activity
async def book() -> None:
    told.append("booking")
    await asyncio.Event().wait()


@workflow(signals=[tick, go])
async def leaves(how: str) -> None:
    @tick.on
    async def handle(amount):
        if amount:
            await book()

    @go.on
    async def leave(_):
        if how == "from a handler":
            retoma.continue_as_new("again")
        asked.append(True)

    asked = []
    await condition(lambda: asked or how == "again")
    if how == "continue":
        retoma.continue_as_new("again")


@pytest.mark.parametrize("how", ["continue", "from a handler", "return"])
async def test_a_handler_that_is_cut_off_leaves_a_warning(app, how):
    await app.worker(leaves, book)
    run = await app.client.start(leaves, how)
    with capture_logs() as logs:
        await run.signal(tick, 0)
        await run.signal(tick, 1)
        await until(lambda: told)
        await run.signal(go)
        await run.result()
    page = await app.client._connection.call("History", HistoryRequest(id=run.id, start=0))
    [row] = [row for row in Timeline(page.records).rows if row.kind == "warning"]
    ending = "ended" if how == "return" else "continued as new"
    assert f"{ending} during a call of the handler of signal 'tick'" in row.outcome
    assert "await book()" in row.failure.traceback
    assert [it["run"] for it in logs if "handler of signal" in it["event"]] == [run.id]

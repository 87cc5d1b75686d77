"""Starting runs, and reading about them."""

import asyncio
from datetime import timedelta

import aiohttp
import pytest
from pydantic import BaseModel

import retoma
from retoma import RunStatus, Signal, activity, workflow
from retoma.v1.run_service_pb2 import HistoryRequest
from tests.features.workflows.histories import events, fetch
from tests.support.waiting import until_explained


class Ticket(BaseModel):
    order: str
    cents: int


go = Signal("go")


@activity
async def look_up(order: str) -> int:
    return len(order)


@workflow
async def refund_agent(ticket: Ticket) -> Ticket:
    if ticket.cents < 0:
        raise ValueError("negative amount")
    return Ticket(order=ticket.order, cents=ticket.cents + await look_up(ticket.order))


TICKET = Ticket(order="A-1", cents=100)


async def test_the_same_id_and_input_is_the_same_run(app):
    await app.worker(refund_agent, look_up)
    runs = await asyncio.gather(*(app.client.start(refund_agent, TICKET, id="a") for _ in range(8)))
    assert [await run.result() for run in runs] == [Ticket(order="A-1", cents=103)] * 8
    again = await app.client.start("refund_agent", {"cents": 100, "order": "A-1"}, id="a")
    assert await again.result() == {"order": "A-1", "cents": 103}
    assert len(await events(again, "activity")) == 1
    with pytest.raises(retoma.RunExists, match="another input"):
        await app.client.start(refund_agent, Ticket(order="B", cents=1), id="a")
    with pytest.raises(retoma.RunExists, match="workflow refund_agent"):
        await app.client.start("other", id="a")
    assert [run.id async for run in app.client.runs()] == ["a"]


async def test_a_delayed_run_takes_signals_and_does_not_start_early(app):
    @workflow
    async def delayed() -> float:
        assert await go.receive(timeout=0)
        return (retoma.now() - retoma.run_info().started_at).total_seconds()

    await app.worker(delayed)
    far = await app.client.start(delayed, delay="2 days")
    await far.signal(go)
    near = await app.client.start(delayed, delay=0.2, signal=go)
    # The worker follows the database's clock from a little behind.
    assert await near.result() > 0.1
    assert await events(far, "started") == []
    assert "its delayed start" in (await far.describe()).explanation
    created = (await near.describe()).created_at
    assert (await near.describe()).closed_at - created >= timedelta(seconds=0.2)


async def test_a_bad_start_stores_nothing(served):
    await served.worker(refund_agent, look_up)
    for args, options, problem in [
        (("refund_agent",), {}, "cannot take 0 arguments"),
        (("refund_agent", {"order": 1, "cents": 1}), {}, "at 'order'"),
        ((refund_agent, "text"), {}, "ticket"),
        ((refund_agent, TICKET), {"id": "a\0b"}, "id"),
        ((refund_agent, TICKET), {"id": ""}, "id"),
        ((refund_agent, TICKET), {"delay": -1}, "delay"),
        ((refund_agent, TICKET), {"delay": 1e300}, "delay"),
        ((refund_agent.fn, TICKET), {}, "mark it with @workflow"),
    ]:
        with pytest.raises(retoma.InvalidArgument, match=problem):
            await served.client.start(*args, **options)
    assert await fetch(served.database_url, "SELECT FROM retoma.runs") == []


async def test_describe_and_history_tell_what_happened(app):
    await app.worker(refund_agent, look_up)
    run = await app.client.start(refund_agent, TICKET, labels={"team": "billing"})
    await run.result()
    it = await run.describe()
    assert (it.status, it.workflow, it.labels) == ("completed", "refund_agent", {"team": "billing"})
    assert (it.args, it.result["cents"], it.error) == ([TICKET.model_dump()], 103, None)
    history = await run.history()
    kinds = ["created", "started", "activity", "result", "complete", "closed"]
    assert [event.kind for event in history] == kinds
    assert (history[2].name, history[2].preview, history[3].payload) == ("look_up", '"A-1"', 3)
    assert (await app.client.run(run.id, refund_agent).result()).cents == 103

    failing = await app.client.start(refund_agent, Ticket(order="A", cents=-1))
    with pytest.raises(retoma.RunFailed, match="ValueError: negative amount") as caught:
        await failing.result()
    assert "in refund_agent" in caught.value.traceback
    assert "run_step" not in caught.value.traceback  # only the user's frames
    assert "with ValueError: negative amount" in (await failing.describe()).explanation


async def test_history_is_read_in_pages(served):
    @workflow
    async def long() -> None:
        for _ in range(6):
            await look_up("")

    await served.worker(long, look_up)
    run = await served.client.start(long)
    await run.result()
    request, turns = HistoryRequest(id=run.id, page_size=3), []
    for more in (True, True, False):
        page = await served.client._connection.call("History", request)
        turns += [record.turn for record in page.records]
        request.start = page.next
        assert page.more == more
    assert turns == list(range(8))


async def test_a_run_that_has_ended_never_changes(app):
    await app.worker(refund_agent, look_up)
    run = await app.client.start(refund_agent, TICKET, id="a")
    result = await run.result()
    rows = "SELECT r.body, h.* FROM retoma.runs r JOIN retoma.history h USING (run) ORDER BY number"
    before = await fetch(app.database_url, rows)
    await run.cancel()
    await run.terminate()
    with pytest.raises(retoma.RunClosed):
        await run.signal(go)
    with pytest.raises(retoma.RunClosed):
        await app.client.start(refund_agent, TICKET, id="a", signal=go)
    assert await app.client.execute(refund_agent, TICKET, id="a", deadline=60) == result
    assert await fetch(app.database_url, rows) == before
    left = "SELECT run FROM retoma.items UNION ALL SELECT run FROM retoma.inbox"
    assert await fetch(app.database_url, left) == []


@pytest.mark.slow
async def test_listing_pages_and_filters_while_runs_are_added(served):
    client = served.client

    async def ids(**filters):
        return [run.id async for run in client.runs(**filters)]

    for n in range(230):
        await client.start(
            "even" if n % 2 == 0 else "odd", id=str(n), labels={"tens": str(n // 10)}
        )
    await client.run("7").terminate()
    seen = []
    async for run in client.runs():
        seen.append(run.id)
        if len(seen) == 50:
            await client.start("late")
    assert seen == [str(n) for n in reversed(range(230))]
    assert await ids(workflow="odd") == seen[::2]
    assert await ids(status=RunStatus.TERMINATED) == ["7"]
    assert await ids(workflow="odd", status="running", labels={"tens": "0"}) == list("9531")
    with pytest.raises(retoma.InvalidArgument, match="choose from running"):
        await ids(status="done")


async def test_unknown_names_wait_visibly_and_hold_up_nothing(served):
    misspelt = activity(name="lookup")(look_up.fn)

    @workflow
    async def calls_it() -> int:
        return await misspelt("abc")

    await served.worker(refund_agent, calls_it, look_up)
    lost = await served.client.start("refund_agnet", TICKET)
    stuck = await served.client.start(calls_it)
    elsewhere = await served.client.start(refund_agent, TICKET, queue="eu")
    for run, problem, remedy in [
        (lost, "workflow 'refund_agnet'", "Did you mean 'refund_agent'?"),
        (stuck, "activity 'lookup'", "Did you mean 'look_up'?"),
        (elsewhere, "workflow 'refund_agent' on queue 'eu'", "on queue 'default'"),
    ]:
        it = await until_explained(run, f"Nobody is polling for {problem}")
        assert it.status == "running" and remedy in it.explanation
    assert (await served.client.execute(refund_agent, TICKET)).cents == 103

    await served.worker(misspelt, workflow(name="refund_agnet")(refund_agent.fn))
    assert (await stuck.result(), (await lost.result())["cents"]) == (3, 103)


async def test_the_server_reports_its_health_and_its_work(served):
    await served.client.start("anything")
    async with aiohttp.ClientSession(served.main.http_url, raise_for_status=True) as http:
        for path, text in [
            ("/healthz", "ok"),
            ("/readyz", "ready"),
            ("/metrics", "retoma_runs_started_total 1.0"),
        ]:
            assert text in await (await http.get(path)).text()

"""What events do through triggers, on a clock that skips."""

import asyncio

import pytest
from pydantic import BaseModel, Field

from retoma import (
    InvalidArgument,
    InvalidPayload,
    RetomaError,
    RunCancelled,
    RunNotFound,
    Signal,
    Trigger,
    Worker,
    sleep,
    wait_for_event,
    workflow,
)
from retoma.testing import Environment
from retoma.v1.triggers_pb2 import ListEventsRequest
from tests.features.triggers import app
from tests.features.triggers.app import Edit, Order, listed, order, reactions, states


@pytest.fixture
async def env():
    async with Environment(app) as env:
        yield env


async def ids(client):
    return sorted([run.id async for run in client.runs()])


async def test_an_event_that_matches_starts_a_run_with_itself_as_the_argument(env):
    client = env.client
    await client.publish(app.placed, order("A", cents=5), labels={"customer": "ada"})
    await client.publish(app.placed, {"order_id": "B", "shop": {"open": 1}})
    await client.publish(app.paid, Order(order_id="A"))
    assert await client.run("order-A").result() == 5
    assert [run.id async for run in client.runs(labels={"customer": "ada"})] == ["order-A"]
    assert await ids(client) == ["order-A"]


async def test_without_an_id_each_event_has_a_run_and_a_repeated_key_has_none(env):
    for key in ("a", "a", "b"):
        await env.client.publish(app.placed, {"audit": 1.0}, key=key)
    assert [await env.client.run(id).result() for id in await ids(env.client)] == [["audit"]] * 2


async def test_a_cancel_names_its_event_and_says_why_it_did_nothing(env):
    client = env.client
    await client.publish(app.withdrawn, {"order_id": "A"})
    await client.publish(app.placed, order("A"))
    await client.start(app.reindex, Edit(doc="", text="slow"), id="order-B")
    await env.settle()
    await client.publish(app.withdrawn, {"order_id": "A"})
    cause = (await listed(client, "withdrawn"))[1].id
    with pytest.raises(RunCancelled, match=rf"cancelled by event 'withdrawn' \({cause}\)"):
        await client.run("order-A").result()
    for order_id in "AB":
        await client.publish(app.withdrawn, {"order_id": order_id})
    assert await reactions(client, "withdrawn") == [
        ("skipped", "order-A", "no run has this id"),
        ("done", "order-A", ""),
        ("skipped", "order-A", "the run with this id has ended"),
        ("skipped", "order-B", "the id belongs to a run of workflow reindex"),
    ]
    assert (await client.run("order-B").describe()).status == "running"


async def test_an_id_that_is_taken_or_has_ended_starts_nothing(env):
    client = env.client
    await client.start(app.audit, {}, id="order-B")
    for event in (order("A", cents=1), order("A", cents=2), order("B")):
        await client.publish(app.placed, event)
    await client.publish(app.paid, Order(order_id="A"))
    assert await client.run("order-A").result() == 1
    await client.publish(app.placed, order("A", cents=3))
    _, still_open, other, ended = found = await reactions(client, "placed")
    assert states(found) == ["done", "skipped", "skipped", "skipped"]
    assert "still open" in still_open[2] and "workflow audit" in other[2] and "ended" in ended[2]
    assert await client.run("order-A").result() == 1


async def test_an_event_that_makes_no_id_or_no_argument_harms_no_other(env):
    odd = [
        (order(None), "has null"),
        (order(""), 'has ""'),
        (order(True), "has true"),
        (order(1.5), "has 1.5"),
        (order({"id": "A"}), "a list or an object"),
        (order(["A"]), "a list or an object"),
        ({"shop": {"open": True}}, "'order_id', where the event has nothing"),
        (order("x" * 600), "606 bytes long"),
        (order("a\0b"), "unprintable"),
        (order("A", cents="many"), "argument 'order' of fulfil does not fit its type at 'cents'"),
    ]
    for event, _ in odd:
        await env.client.publish(app.placed, event | {"audit": 1})
    await env.client.publish(app.placed, order("A"))
    *found, last = await reactions(env.client, "placed")
    refused = [reason for state, _, reason in found if state == "refused"]
    assert all(said in reason for (_, said), reason in zip(odd, refused, strict=True)), refused
    assert states(found).count("done") == len(odd)
    assert last == ("done", "order-A", "")


async def test_a_debounce_starts_one_run_for_each_pause_with_the_last_event(env):
    client = env.client
    for text in "abc":
        await client.publish(app.edited, Edit(doc="1", text=text))
        await env.advance("9m")
    await client.publish(app.edited, Edit(doc="2", text="other"))
    assert await ids(client) == []
    assert "to pause" in (await reactions(client, "edited"))[-1][2]
    await env.advance("61s")
    assert await ids(client) == ["index-1"]
    assert await client.run("index-1").result() == "c"
    await client.publish(app.edited, Edit(doc="1", text="later"))
    await env.advance("11m")
    assert await client.run("index-1").result() == "later"
    assert await client.run("index-2").result() == "other"
    found = await reactions(client, "edited")
    assert states(found) == ["skipped", "skipped", "done", "done", "done"]
    assert "replaced by event 'edited'" in found[0][2]


async def test_a_cancel_during_a_debounce_calls_the_start_off(env):
    await env.client.publish(app.edited, Edit(doc="1"))
    await env.advance("5m")
    await env.client.publish(app.deleted, Edit(doc="1"))
    await env.advance("1h")
    with pytest.raises(RunNotFound):
        await env.client.run("index-1").describe()
    [(_, _, reason)] = await reactions(env.client, "edited")
    assert "called off by event 'deleted'" in reason


async def test_a_debounced_start_waits_for_the_open_run_and_loses_no_last_event(env):
    for text in ("slow", "second", "third"):
        await env.client.publish(app.edited, Edit(doc="1", text=text))
        await env.advance("11m")
    assert states(await reactions(env.client, "edited")) == ["done", "skipped", "pending"]
    await env.client.run("index-1").signal(app.go)
    await env.advance("1m")
    assert await env.client.run("index-1").result() == "third"


async def test_one_event_may_replace_the_run_that_has_its_id():
    pushed = Signal("pushed", dict[str, int])

    @workflow(
        start_on=[Trigger(pushed, id="build-{branch}", if_ended="restart")],
        cancel_on=[Trigger(pushed, id="build-{branch}")],
    )
    async def build(push: dict[str, int]) -> int:
        try:
            await sleep("1h")
        finally:
            await sleep(5)
        return push["commit"]

    async with Environment(build) as env:
        for commit in (1, 2):
            await env.client.publish(pushed, {"branch": 7, "commit": commit})
            await env.advance("1m")
        assert await env.client.run("build-7").result() == 2
        assert states(await reactions(env.client, "pushed")) == ["skipped", *["done"] * 3]


async def test_a_restart_follows_the_end_of_the_run_and_costs_a_test_no_skips():
    async with Environment(app, patience=0.05) as env:
        for text in ("slow", "second"):
            await env.client.publish(app.edited, Edit(doc="1", text=text))
            await env.advance("1h")
        with pytest.raises(RetomaError, match="would wait for ever"):
            await env.client.run("index-1").result()
        await env.client.run("index-1").signal(app.go)
        await env.settle()
        assert states(await reactions(env.client, "edited")) == ["done", "done"]


@workflow(
    start_on=[Trigger(app.edited, id="review-{doc}", if_ended="restart")],
    cancel_on=[Trigger(app.edited, id="review-{doc}"), Trigger(app.deleted, id="review-{doc}")],
)
async def review(edit: Edit) -> str:
    try:
        return edit.text if await wait_for_event(app.go, timeout="1h") else "unanswered"
    except asyncio.CancelledError:
        await sleep(30)
        raise


async def test_a_restart_sees_the_events_that_came_while_the_cancelled_run_cleaned_up():
    async with Environment(review) as env:
        for text in ("first", "second"):
            await env.client.publish(app.edited, Edit(doc="1", text=text))
            await env.settle()
        await env.client.publish(app.go)
        await env.advance("1m")
        assert await env.client.run("review-1").result() == "second"


async def test_a_cancel_calls_off_a_restart_that_waits_for_a_cleanup():
    async with Environment(review) as env:
        for event in (app.edited, app.edited, app.deleted):
            await env.client.publish(event, Edit(doc="1"))
            await env.settle()
        await env.advance("2m")
        assert "called off by event 'deleted'" in (await reactions(env.client, "edited"))[-1][2]


@pytest.mark.parametrize("first", ["slow", "quick"])
async def test_an_event_that_starts_nothing_does_not_replace_a_debounced_one(first):
    created = Signal("created", Edit)
    triggers = [Trigger(created, id="{doc}"), Trigger(app.edited, id="{doc}", debounce="10m")]
    async with Environment(workflow(start_on=triggers)(app.reindex.fn)) as env:
        for event, text in [(app.edited, "old"), (created, first), (app.edited, "new")]:
            await env.client.publish(event, Edit(doc="1", text=text))
            await env.settle()
        await env.client.publish(created, Edit(doc="1", text="again"))
        if first == "slow":
            await env.client.run("1").signal(app.go)
        await env.advance("11m")
        assert await env.client.run("1").result() == "new"
        assert states(await reactions(env.client, "created")) == ["done", "skipped"]


async def test_triggers_may_give_the_events_of_one_name_several_types():
    orders, edits = Signal("shop", Order), Signal("shop", Edit)

    @workflow(start_on=[Trigger(orders, match={"cents": 1}, id="order")])
    async def on_order(order: Order) -> str:
        return order.order_id

    @workflow(start_on=[Trigger(edits, match={"text": "a"}, id="edit")])
    async def on_edit(edit: Edit) -> str:
        await wait_for_event(edits, timeout=1)  # which must reject an order, and not be blocked
        return edit.doc

    async with Environment(on_edit, on_order) as env:
        await env.client.publish(edits, Edit(doc="1", text="a"))
        await env.client.publish(orders, Order(order_id="A", cents=1))
        assert [await env.client.run(id).result() for id in ("order", "edit")] == ["A", "1"]
        with pytest.raises(InvalidPayload):
            await env.client.publish("shop", {"other": 1})


class Basket(BaseModel):
    basket_id: str = Field(alias="basketId")
    owner: str = Field(validation_alias="user")
    orders: list[Order] | None


filled = Signal("filled", Basket)


async def test_a_path_may_name_a_field_as_it_is_read_or_as_it_is_written(env):
    triggers = [Trigger(filled, id=it) for it in ("{basketId}", "{owner}", "{user}")]
    Worker(env.client, workflow(start_on=triggers)(app.audit.fn))


async def test_a_workflow_need_take_no_argument():
    @workflow(start_on=[Trigger(app.go, id="once")])
    async def plain() -> str:
        return "ran"

    async with Environment(plain) as env:
        await env.client.publish(app.go)
        assert await env.client.run("once").result() == "ran"


async def test_events_are_listed_in_pages(env):
    for number in range(5):
        await env.client.publish("noise", number)
    request, pages = ListEventsRequest(name="noise", page_size=2), []
    while not pages or request.page_token:
        page = await env.client._connection.call("ListEvents", request)
        pages.append("".join(event.preview for event in page.events))
        request.page_token = page.next_page_token
    assert pages == ["43", "21", "0"]


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        (lambda: {"start_on": [app.paid]}, "must list Trigger objects"),
        (lambda: {"start_on": [Trigger("paid")]}, "needs a Signal"),
        (lambda: {"start_on": [Trigger(app.paid, debounce=1)]}, "give it an id"),
        (lambda: {"start_on": [Trigger(app.paid, id="{}")]}, "only dotted field paths"),
        (lambda: {"start_on": [Trigger(app.paid, id="{cents:>9}")]}, "only dotted field paths"),
        (lambda: {"start_on": [Trigger(app.paid, id="{order}")]}, "names the field 'order'"),
        (lambda: {"start_on": [Trigger(app.paid, match={"cent": 1})]}, "names the field 'cent'"),
        (lambda: {"start_on": [Trigger(filled, id="{basket_id}")]}, "by its alias"),
        (lambda: {"start_on": [Trigger(filled, match={"basket_id": "a"})]}, "by its alias"),
        (lambda: {"start_on": [Trigger(filled, match={"orders.0.cents": 1})]}, "outside lists"),
        (lambda: {"cancel_on": [Trigger(app.paid)]}, "which run to cancel"),
        (lambda: {"cancel_on": [Trigger(app.paid, id="a", debounce=1)]}, "only a start has"),
    ],
)
async def test_a_trigger_that_cannot_work_is_refused_before_any_event(env, settings, said):
    async def some(order: Order) -> None: ...

    with pytest.raises(InvalidArgument, match=said):
        Worker(env.client, workflow(**settings())(some))


async def test_a_workflow_that_needs_two_arguments_cannot_be_triggered(env):
    @workflow(start_on=[Trigger(app.paid)])
    async def two(order: Order, more: int) -> None: ...

    with pytest.raises(InvalidArgument, match="its only argument is the event"):
        Worker(env.client, two)

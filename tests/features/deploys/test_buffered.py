"""A message that waits to be read survives a deploy, and the passing of time."""

import uuid
from datetime import UTC, datetime, timedelta

import pytest
from pydantic import BaseModel, Field, FutureDatetime, field_validator

import retoma
from retoma import Retry, Signal, activity, wait_for_event, workflow
from tests.features.deploys.deploying import why_blocked
from tests.support.waiting import until, until_described, until_explained

go = Signal("go")


class Refund(BaseModel):
    order: str


class WithCurrency(Refund):
    currency: str


class Strict(Refund):
    @field_validator("order")
    @classmethod
    def known(cls, order):
        assert order.startswith("ord_")
        return order


async def passed(moment):
    await until(lambda: datetime.now(UTC) > moment)


def soon():
    return datetime.now(UTC) + timedelta(seconds=0.7)


async def fate(run):
    it = await until_described(run, lambda it: it.status != "running", timeout=10)
    return it.status, it.result if it.status == "completed" else it.reason


def desk(kind, declared):
    refund = Signal("refund", kind)

    @workflow(name="desk", signals=[refund, go] if declared else [])
    async def flow() -> str:
        await go.receive()
        return "lost" if await refund.receive(timeout=0.3) is None else "read"

    return flow, refund


@pytest.mark.parametrize(
    ("declared", "new"), [(False, WithCurrency), (True, Strict)], ids=["undeclared", "validator"]
)
async def test_a_buffered_signal_survives_a_deploy(fleet, declared, new):
    old = desk(Refund, declared)
    await fleet.deploy(*old)
    run = await fleet.waiting("desk")
    await run.signal(old[1], Refund(order="a"))
    await fleet.deploy(*desk(new, declared))
    await run.signal(go)
    assert (await fate(run))[0] == "blocked"
    await fleet.deploy(*old)
    assert await run.result() == "read"


class Offer(BaseModel):
    until: datetime

    @field_validator("until")
    @classmethod
    def ahead(cls, until):
        assert until > retoma.now(), "expired"
        return until


class NativeOffer(BaseModel):
    until: FutureDatetime


@pytest.mark.parametrize("kind", [Offer, NativeOffer])
async def test_a_signal_that_expires_in_the_buffer_does_not_block(fleet, kind):
    await fleet.deploy(*desk(kind, True))
    run = await fleet.waiting("desk")
    await run.signal("refund", {"until": (moment := soon()).isoformat()})
    await passed(moment)
    await run.signal(go)
    assert await fate(run) == ("completed", "read")


@pytest.mark.slow
async def test_an_event_of_another_workflows_type_blocks_no_run(served):
    mine, theirs = Signal("refund", WithCurrency), Signal("refund", Refund)

    @workflow(signals=[mine])
    async def waiter() -> bool:
        return await wait_for_event(mine, timeout=1.5) is None

    @workflow(signals=[theirs])
    async def other() -> None:
        pass

    await served.worker(waiter)
    await served.worker(other)
    run = await served.client.start(waiter)
    await until_described(run, lambda it: it.pending)
    await served.client.publish(theirs, Refund(order="a"))
    assert await fate(run) == ("completed", True)


async def test_a_late_answer_to_a_hook_is_listed_as_unread(fleet):
    @workflow
    async def ask() -> str:
        return "timed out" if await go.hook("t").receive(timeout=0.8) is None else "approved"

    await fleet.deploy(ask)
    run = await fleet.client.start(ask)
    await until_described(run, lambda it: it.pending)
    await fleet.stop()
    await until_described(run, lambda it: all(step.kind != "timer" for step in it.pending))
    await fleet.client.resume("t", True)
    await fleet.deploy(ask)
    assert await run.result() == "timed out"
    assert "unread" in [event.kind for event in await run.history()]


async def test_an_unmatched_signal_does_not_close_a_wait(fleet):
    refund = Signal("refund", Refund)

    @workflow(signals=[refund])
    async def ask() -> str:
        return (await refund.receive(match={"order": "b"})).order

    await fleet.deploy(ask)
    run = await fleet.waiting(ask, signal="refund")
    (asked,) = [it async for it in fleet.client.approvals()]
    await fleet.stop()
    await run.signal(refund, Refund(order="a"))
    await run.signal(refund, Refund(order="b"), since=asked.since)
    await fleet.deploy(ask)
    assert await run.result() == "b"


async def test_a_rollback_holds_while_no_worker_is_up(served):
    """The newest worker's schema refuses what the run's only serving worker would take."""
    old, refund = desk(Refund, True)
    new, _ = desk(WithCurrency, True)
    first = await served.worker(old)
    run = await served.client.start("desk")
    await until_explained(run, "signal 'go'")
    await served.stop(await served.worker(new))
    await served.main.engine.heartbeat.refresh()
    await served.stop(first)
    await served.main.engine.heartbeat.refresh()
    await served.main.engine.catalog.refresh()
    await run.signal(refund, Refund(order="a"))
    await run.signal(go)
    await served.worker(old)
    assert await run.result() == "read"


async def test_an_input_that_was_read_is_read_again_later(fleet):
    @workflow
    async def hold(offer: NativeOffer) -> None:
        await go.receive()

    await fleet.deploy(hold)
    run = await fleet.waiting(hold, NativeOffer(until=(moment := soon())))
    await passed(moment)
    await fleet.deploy(hold)
    await run.signal(go)
    assert (found := await fate(run))[0] == "completed", found


async def test_a_default_that_a_retrying_activity_gains_blocks_its_run(fleet):
    class Order(BaseModel):
        item: str

    class WithReference(Order):
        reference: uuid.UUID = Field(default_factory=uuid.uuid4)

    seen = []

    def code(kind):
        @activity(name="place", retry=Retry(attempts=None, first_delay=0.05, backoff=1))
        async def place(order: kind) -> None:
            seen.append(getattr(order, "reference", None))
            raise ConnectionError

        @workflow(name="buy")
        async def buy() -> None:
            await place(kind(item="a"))

        return place, buy

    await fleet.deploy(*code(Order))
    run = await fleet.client.start("buy")
    await until(lambda: seen)
    await fleet.deploy(*code(WithReference))
    assert "another on each attempt" in await why_blocked(run)
    assert not any(seen)

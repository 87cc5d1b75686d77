"""What a run has read, it reads the same way again. Code that cannot do so blocks the run."""

import uuid

import pytest
from pydantic import BaseModel, Field, field_validator

import retoma
from retoma import Query, RunFailed, Signal, activity, condition, workflow
from tests.features.deploys.deploying import why_blocked
from tests.features.workflows.histories import until_recorded
from tests.support.waiting import until, until_explained

go = Signal("go")
heard = Query("heard", list[str])


class Refund(BaseModel):
    order: str


class RefundWithCurrency(Refund):
    currency: str


def desk(kind):
    """A run that gathers refunds until it is told to go on."""
    refund = Signal("refund", kind)

    @workflow(name="desk", signals=[refund, go])
    async def gather() -> list[str]:
        found, over = [], []
        refund.on(lambda it: found.append(it.model_dump_json()))
        go.on(over.append)
        heard.on(lambda: found)
        await condition(lambda: over)
        return found

    return gather


A, B = '{"order":"a"}', '{"order":"b"}'


@pytest.mark.parametrize("handled", [True, False], ids=["handled", "accepted"])
async def test_a_signal_that_new_code_cannot_read_blocks_until_a_rollback(fleet, handled):
    await fleet.deploy(desk(Refund))
    run = await fleet.client.start("desk")
    await until_recorded(run, "started")
    if not handled:
        await fleet.stop()
    await run.signal("refund", {"order": "a"})
    if handled:
        await until_recorded(run, "signal")
    await fleet.deploy(desk(RefundWithCurrency))
    await run.signal(go)
    reason = await why_blocked(run)
    assert "'refund'" in reason and "currency" in reason
    await fleet.deploy(desk(Refund))
    assert await run.result() == [A]


async def test_a_signal_that_was_rejected_stays_rejected_under_laxer_code(fleet):
    class Strict(Refund):
        @field_validator("order")
        @classmethod
        def is_known(cls, order):
            assert order != "a", "no such order"
            return order

    await fleet.deploy(desk(Strict))
    run = await fleet.client.start("desk")
    await fleet.stop()
    for order in "ab":
        await run.signal("refund", {"order": order})
    await fleet.deploy(desk(Strict))
    await until_recorded(run, "rejected")
    await fleet.deploy(desk(Refund))
    await run.signal(go)
    assert await run.result() == [B]


def taking(kind):
    @workflow(name="take", signals=[go])
    async def take(refund: kind) -> str:
        heard.on(lambda: [refund.model_dump_json()])
        await go.receive()
        return refund.model_dump_json()

    return take


@pytest.mark.parametrize("begun", [True, False], ids=["begun", "queued"])
@pytest.mark.parametrize("typed", [True, False], ids=["typed", "by name"])
async def test_an_input_that_new_code_cannot_read_blocks_until_a_rollback(fleet, begun, typed):
    await fleet.deploy(take := taking(Refund))
    if not begun:
        await fleet.stop()
    run = await fleet.client.start(take if typed else "take", Refund(order="a"))
    if begun:
        await until_explained(run, "signal 'go'")
    await fleet.deploy(taking(RefundWithCurrency))
    await run.signal(go)
    assert "currency" in await why_blocked(run)
    await fleet.deploy(take)
    assert await run.result() == A


async def test_input_that_never_fitted_fails_its_run(fleet):
    run = await fleet.client.start("take", {"ordre": "a"})
    await fleet.deploy(taking(Refund))
    with pytest.raises(RunFailed, match="order"):
        await run.result()


class Referenced(Refund):
    reference: uuid.UUID = Field(default_factory=uuid.uuid4)


class Nested(BaseModel):
    refunds: list[Referenced]


class Drawn(Refund):
    reference: uuid.UUID = Field(default_factory=retoma.uuid4)


@pytest.mark.parametrize(
    ("kind", "sent"),
    [
        (Referenced, {"order": "a"}),
        (Drawn, {"order": "a"}),
        (Nested, {"refunds": [{"order": "a"}]}),
    ],
)
async def test_a_default_that_is_made_at_run_time_is_made_once(fleet, kind, sent):
    await fleet.deploy(taking(kind), desk(kind))
    for run in (
        await fleet.waiting("take", sent),
        await fleet.client.start("desk", signal=("refund", sent)),
    ):
        await until_recorded(run, "started")
        (first,) = await until(lambda run=run: run.query(heard))
        await fleet.deploy(taking(kind), desk(kind))
        assert "reference" in first and await run.query(heard) == [first]
        await run.signal(go)
        assert await run.result() in (first, [first])


async def test_a_fork_has_the_defaults_of_its_source(fleet):
    await fleet.deploy(taking(Referenced))
    run = await fleet.client.start("take", {"order": "a"}, signal=go)
    first = await run.result()
    fork = await run.fork(step=1)
    assert await until(lambda: fork.query(heard)) == [first]


def in_currency(default):
    class Priced(Refund):
        currency: str = default

    return Priced


async def test_a_fields_changed_default_does_not_change_what_was_read(fleet):
    await fleet.deploy(taking(in_currency("EUR")))
    run = await fleet.waiting("take", {"order": "a"})
    await fleet.deploy(taking(in_currency("USD")))
    await run.signal(go)
    assert await run.result() == '{"order":"a","currency":"EUR"}'


async def test_a_parameters_changed_default_does_not_change_what_was_read(fleet):
    def charging(default):
        @workflow(name="charge")
        async def charge(cents: int, currency: str = default) -> str:
            await go.receive()
            return f"{cents} {currency}"

        return charge

    await fleet.deploy(charging("EUR"))
    run = await fleet.waiting("charge", 5)
    await fleet.deploy(charging("USD"))
    await run.signal(go)
    assert await run.result() == "5 EUR"


async def test_a_default_that_a_recorded_result_gains_is_made_once(fleet):
    def looking(kind):
        @activity(name="look")
        async def look() -> kind:
            return kind(order="a")

        @workflow(name="looking")
        async def flow() -> str:
            refund = await look()
            heard.on(lambda: [refund.model_dump_json()])
            await go.receive()
            await go.receive()
            return refund.model_dump_json()

        return flow, look

    await fleet.deploy(*looking(Refund))
    run = await fleet.waiting("looking")
    await fleet.deploy(*looking(Referenced))
    await run.signal(go)
    await until_recorded(run, "signal")
    (first,) = await run.query(heard)
    await fleet.deploy(*looking(Referenced))
    await run.signal(go)
    assert "reference" in first and await run.result() == first

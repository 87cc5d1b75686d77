"""Context variables, methods and queues work as their users expect."""

from contextvars import ContextVar

import pytest

from retoma import (
    Client,
    Concurrency,
    InvalidArgument,
    RetomaError,
    Worker,
    activity,
    step,
    workflow,
)
from retoma.testing import Environment
from tests.features.deploys.deploying import why_blocked

tenant = ContextVar("tenant", default="nobody")


async def test_a_step_sees_the_workflows_context_variables_and_cannot_change_them(app):
    async def meddle() -> str:
        seen = tenant.get()
        tenant.set("other")
        return seen

    @workflow
    async def flow() -> list[str]:
        tenant.set("acme")
        return [await step("async", meddle), await step("thread", tenant.get), tenant.get()]

    await app.worker(flow)
    assert await app.client.execute(flow) == ["acme"] * 3


def bank_and_flow():
    class Bank:
        def __init__(self, name):
            self.name = name

        @activity
        async def pay(self, cents: int) -> str:
            return f"{self.name} paid {cents}"

        @activity(limits=[Concurrency("books", 1, key=lambda account: account)])
        def balance(self, account: str = "main") -> str:
            return f"{self.name} has {account}"

    @workflow
    async def flow() -> list[str]:
        return [await Bank.pay(5), await Bank.balance()]

    return Bank, flow


async def test_a_method_runs_on_the_object_that_the_worker_was_given(app):
    kind, flow = bank_and_flow()
    bank = kind("north")

    @workflow
    async def on_the_object() -> str:
        return await bank.pay.options(timeout=5)(cents=6)

    await app.worker(flow, on_the_object, bank)
    assert await app.client.execute(flow) == ["north paid 5", "north has main"]
    assert await app.client.execute(on_the_object) == "north paid 6"
    assert await kind("south").pay(1) == "south paid 1"


async def test_a_call_on_another_object_blocks_the_run(served):
    kind, _ = bank_and_flow()

    @workflow
    async def flow() -> str:
        return await kind("south").pay(1)

    await served.worker(flow, kind("north"))
    reason = await why_blocked(await served.client.start(flow))
    assert "Bank.pay(...)" in reason and "test_definitions.py" in reason


async def test_a_worker_refuses_a_method_without_its_object(served):
    kind, flow = bank_and_flow()
    with pytest.raises(InvalidArgument, match=r"give an object, as in Bank\(\)"):
        Worker(served.client, flow, kind)
    with pytest.raises(InvalidArgument, match="pay"):
        await served.worker(flow, kind.pay)


async def test_a_method_can_be_replaced_in_a_test():
    kind, flow = bank_and_flow()
    async with Environment(flow, kind("north"), replace={kind.pay: lambda cents: "fake"}) as env:
        assert await env.client.execute(flow) == ["fake", "north has main"]


@activity
async def render() -> str:
    return "rendered"


@workflow
async def frame() -> str:
    return await render()


@workflow
async def film() -> list[str]:
    return [await render(), await frame(), await step("cut", lambda: "cut")]


async def test_a_worker_on_its_own_queue_runs_its_workflows_activities_and_children(app):
    await app.worker(film, frame, render, queue="gpu")
    result = await app.client.execute(film, queue="gpu", deadline=20)
    assert result == ["rendered", "rendered", "cut"]


async def test_what_such_a_worker_does_not_serve_stays_on_its_own_queue(served):
    await served.worker(frame, queue="gpu")
    await served.worker(render)
    assert await served.client.execute(frame, queue="gpu", deadline=20) == "rendered"


@pytest.mark.parametrize("address", [",", " , "])
def test_an_address_that_names_no_server_is_refused(address):
    with pytest.raises(InvalidArgument, match="address"):
        Client(address)


async def test_advance_raises_for_an_unserved_activity_that_has_limits():
    @activity(limits=[Concurrency("one", 1)])
    async def limited() -> None: ...

    @workflow
    async def flow() -> None:
        await limited()

    async with Environment(flow) as env:
        await env.client.start(flow)
        with pytest.raises(RetomaError, match="limited"):
            await env.advance("1h")

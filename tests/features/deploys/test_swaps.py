"""A call never gets the result of another call of the same function."""

import pytest

from retoma import Signal, activity, workflow
from tests.faults.production.common import Gate
from tests.features.deploys.deploying import why_blocked

go = Signal("go")


@activity
async def look_up(name: str) -> str:
    return f"account of {name}"


def asking(*names, look_up=look_up):
    @workflow(name="accounts")
    async def accounts() -> dict[str, str]:
        found = {name: await look_up(name) for name in names}
        await go.receive()
        return found

    return accounts, look_up


RIGHT = {"buyer": "account of buyer", "seller": "account of seller"}


@pytest.mark.parametrize("names", [("seller", "buyer"), ("bank", "buyer"), ("seller", "bank")])
async def test_calls_in_a_row_that_change_places_block_until_a_rollback(fleet, names):
    await fleet.deploy(*asking("buyer", "seller"))
    run = await fleet.waiting("accounts")
    await fleet.deploy(*asking(*names))
    await run.signal(go)
    assert "swapped" in await why_blocked(run)
    await fleet.deploy(*asking("buyer", "seller"))
    assert await run.result() == RIGHT


async def test_a_call_that_has_moved_later_is_not_made_twice(fleet):
    gate, made = Gate(), []

    @activity(name="look_up")
    async def slow(name: str) -> str:
        await gate.gated.fn()
        made.append(name)
        return f"account of {name}"

    await fleet.deploy(*asking("buyer", "seller", look_up=slow), *gate.code)
    run = await fleet.client.start("accounts", signal=go)
    await gate.reached()
    await fleet.stop()
    gate.open.set()
    await fleet.deploy(*asking("seller", "buyer", look_up=slow), *gate.code)
    assert "swapped" in await why_blocked(run)
    await fleet.deploy(*asking("buyer", "seller", look_up=slow), *gate.code)
    assert await run.result() == RIGHT and made == ["buyer", "seller"]


async def test_inputs_that_only_change_go_on(fleet):
    await fleet.deploy(*asking("buyer", "seller", "bank"))
    run = await fleet.waiting("accounts")
    await fleet.deploy(*asking("Buyer", "seller", "Bank"))
    await run.signal(go)
    assert (await run.result())["Buyer"] == "account of buyer"
    fork = await run.fork(step=3)
    await fork.signal(go)
    assert list((await fork.result()).values()) == [*RIGHT.values(), "account of Bank"]


@pytest.mark.parametrize("step", [2, 3])
async def test_a_fork_does_not_reuse_a_result_for_another_call(fleet, step):
    await fleet.deploy(*asking("buyer", "seller"))
    run = await fleet.client.start("accounts", signal=go)
    await run.result()
    await fleet.deploy(*asking("seller", "buyer"))
    fork = await run.fork(step=step)
    assert "Fork from step 1" in await why_blocked(fork)

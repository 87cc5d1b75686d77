"""An argument reaches the parameter that it was given for, whatever is deployed meanwhile."""

import pytest

from retoma import Retry, Signal, activity, activity_info, continue_as_new, run_info, workflow
from tests.features.deploys.deploying import until_retrying, why_blocked

go = Signal("go")
FOR_EVER = Retry(attempts=None, first_delay=0.05, backoff=1)


def calling(transfer, **more):
    @workflow(name="pay")
    async def pay() -> str:
        return await transfer(source="buyer", target="seller", **more)

    return pay, transfer


@activity(name="transfer", retry=FOR_EVER)
async def down(*, source: str, target: str, currency: str = "EUR") -> str:
    raise ConnectionError(activity_info().idempotency_key)


@activity(name="transfer", retry=FOR_EVER)
async def mended(*, source: str, target: str, currency: str = "EUR") -> str:
    return f"{source} pays {target} in {currency}"


@activity(name="transfer", retry=FOR_EVER)
async def reordered(*, target: str, source: str, currency: str = "EUR") -> str:
    return f"{source} pays {target} under {activity_info().idempotency_key}"


async def retrying(fleet):
    await fleet.deploy(*calling(down))
    run = await fleet.client.start("pay")
    return run, (await until_retrying(run)).message


async def test_reordered_parameters_get_their_own_arguments_and_the_same_key(fleet):
    run, key = await retrying(fleet)
    await fleet.deploy(*calling(reordered))
    assert await run.result() == f"buyer pays seller under {key}"
    assert await (await run.fork(step=1)).result() == f"buyer pays seller under {key}"


async def test_a_changed_default_does_not_reach_a_call_that_was_made(fleet):
    @activity(name="transfer")
    async def in_dollars(*, source: str, target: str, currency: str = "USD") -> str:
        return f"{source} pays {target} in {currency}"

    run, _ = await retrying(fleet)
    await fleet.deploy(*calling(in_dollars))
    assert await run.result() == "buyer pays seller in EUR"
    assert await fleet.client.execute("pay") == "buyer pays seller in USD"


async def test_a_new_parameter_with_a_default_may_come_first(fleet):
    @activity(name="transfer")
    async def with_memo(memo: str = "none", source: str = "", target: str = "") -> str:
        return f"{source} pays {target}: {memo}"

    run, _ = await retrying(fleet)
    await fleet.deploy(*calling(with_memo))
    assert await run.result() == "buyer pays seller: none"


@activity(name="transfer", retry=FOR_EVER)
async def renamed(*, payee: str = "", payer: str = "") -> str:
    return "ran"


@activity(name="transfer", retry=FOR_EVER)
async def retyped(*, source: int, target: int) -> str:
    return "ran"


@activity(name="transfer", retry=FOR_EVER)
async def demanding(*, source: str, target: str, memo: str) -> str:
    return "ran"


@pytest.mark.parametrize(
    ("changed", "named"), [(renamed, "'source'"), (retyped, "'source'"), (demanding, "memo")]
)
async def test_an_activity_that_cannot_read_its_input_blocks_until_a_rollback(
    fleet, changed, named
):
    run, _ = await retrying(fleet)
    await fleet.deploy(calling(down)[0], changed)
    reason = await why_blocked(run)
    assert "step 1" in reason and named in reason and "bring the old code back" in reason
    await fleet.deploy(*calling(mended))
    assert await run.result() == "buyer pays seller in EUR"


@workflow(name="move", signals=[go])
async def move(source: str, target: str) -> str:
    await go.receive()
    return f"{source} pays {target}"


@workflow(name="move", signals=[go])
async def move_reordered(target: str, source: str) -> str:
    await go.receive()
    return f"{source} pays {target}"


@pytest.mark.parametrize("called", [move, "move"], ids=["typed", "by name"])
async def test_a_runs_own_arguments_keep_their_names(fleet, called):
    await fleet.deploy(move)
    begun = await fleet.waiting(called, "buyer", "seller")
    await fleet.stop()
    queued = await fleet.client.start(called, "buyer", "seller")
    await fleet.deploy(move_reordered)
    for run in (begun, queued):
        await run.signal(go)
        assert await run.result() == "buyer pays seller"
    assert await (await begun.fork(step=1)).result() == "buyer pays seller"


async def test_a_schedules_arguments_keep_their_names(fleet):
    await fleet.deploy(move)
    schedule = await fleet.client.schedule("s", move, "buyer", "seller", cron="@yearly")
    await fleet.deploy(move_reordered)
    run = await schedule.trigger()
    await run.signal(go)
    assert await run.result() == "buyer pays seller"


async def test_arguments_keep_their_names_through_continue_as_new(fleet):
    @workflow(name="move", signals=[go])
    async def again(source: str, target: str) -> str:
        if not run_info().generation:
            continue_as_new(source, target)
        return await move.fn(source, target)

    await fleet.deploy(again)
    run = await fleet.waiting(again, "buyer", "seller")
    await fleet.deploy(move_reordered)
    await run.signal(go)
    assert await run.result() == "buyer pays seller"

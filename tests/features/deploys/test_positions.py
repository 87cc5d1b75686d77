"""What is stored by position or by number keeps its meaning, or blocks the run."""

from enum import Enum
from typing import NamedTuple

import pytest

from retoma import Retry, Signal, activity, workflow
from tests.features.deploys.deploying import until_retrying, why_blocked

go = Signal("go")
FOR_EVER = Retry(attempts=None, first_delay=0.05, backoff=1)


def parties(*names):
    kind = NamedTuple("Parties", [(name, str) for name in names])
    return kind, kind(source="buyer", target="seller")


def kinds(*names):
    kind = Enum("Kind", names)
    return kind, kind.REFUND


def keeping(kind, value, *, is_up=True):
    @activity(name="fetch")
    async def fetch() -> kind:
        return value

    @activity(name="use", retry=FOR_EVER)
    async def use(given: list[kind]) -> str:
        assert is_up
        return repr(given[0])

    @workflow(name="result")
    async def result() -> str:
        found = await fetch()
        await go.receive()
        return repr(found)

    @workflow(name="argument")
    async def argument() -> str:
        return await use([value])

    return fetch, use, result, argument


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [
        (parties("source", "target"), parties("target", "source"), "'source'"),
        (kinds("REFUND", "CHARGE"), kinds("HOLD", "REFUND", "CHARGE"), "member of Kind"),
    ],
    ids=["named tuple", "enum"],
)
async def test_a_name_that_has_moved_blocks_until_a_rollback(fleet, old, new, named):
    await fleet.deploy(*keeping(*old, is_up=False))
    runs = [await fleet.waiting("result"), await fleet.client.start("argument")]
    await until_retrying(runs[1])
    await fleet.deploy(*keeping(*new))
    await runs[0].signal(go)
    for run in runs:
        assert named in await why_blocked(run)
    await fleet.deploy(*keeping(*old))
    for run in runs:
        assert await run.result() == repr(old[1])


async def test_a_member_may_be_added_at_the_end_or_renamed_with_an_alias(fleet):
    await fleet.deploy(*keeping(*kinds("REFUND", "CHARGE")))
    run = await fleet.waiting("result")
    renamed = Enum("Kind", {"REPAY": 1, "CHARGE": 2, "HOLD": 3, "REFUND": 1})
    await fleet.deploy(*keeping(renamed, renamed.REPAY))
    await run.signal(go)
    assert await run.result() == "<Kind.REPAY: 1>"


@activity(name="transfer")
async def reordered(target: str, source: str, /) -> str:
    return f"{source} pays {target}"


@activity(name="transfer")
async def renamed(payer: str, payee: str, /) -> str:
    return f"{payer} pays {payee}"


@pytest.mark.parametrize("changed", [reordered, renamed])
async def test_positional_only_parameters_may_be_reordered_or_renamed(fleet, changed):
    @activity(retry=FOR_EVER)
    async def transfer(source: str, target: str, /) -> str:
        raise ConnectionError

    @workflow
    async def pay() -> str:
        return await transfer("buyer", "seller")

    await fleet.deploy(pay, transfer)
    run = await fleet.client.start(pay)
    await until_retrying(run)
    await fleet.deploy(pay, changed)
    assert await run.result() == "buyer pays seller"

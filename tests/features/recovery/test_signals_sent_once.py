"""A retry knows the signals that its run has sent, wherever they fall among its steps."""

import asyncio

import pytest

from retoma import InvalidArgument, RunNotFound, activity, continue_as_new, other_run, workflow
from retoma_server.engine.world import ServerWorld
from tests.features.recovery.app import approve, do, failed, world
from tests.support.waiting import until_explained, until_status

# The name whose `quote` ends first.
first = ["a"]


@workflow
async def ledger() -> list[str]:
    heard = []
    while (it := await approve.receive()) != "end":
        heard.append(it)
    return heard


async def heard_by(run):
    await run.signal(approve, "end")
    return await run.result()


@activity
async def is_first(name: str) -> bool:
    return name == first[0]


@workflow
async def pays_both() -> str:
    has_paid = asyncio.Event()

    async def pay(name):
        if not await is_first(name):
            await has_paid.wait()
        await other_run("w").signal(approve, name)
        has_paid.set()

    await asyncio.gather(pay("a"), pay("b"))
    return await do("book")


@workflow
async def may_review_then_pays() -> str:
    if await is_first("a"):
        await do("review")
    await other_run("w").signal(approve, "pay")
    return await do("book")


@workflow
async def pays_alike() -> str:
    if await is_first("a"):
        await other_run("other").signal(approve, "pay")
    await other_run("w").signal(approve, "pay")
    await do("book")
    await other_run("w").signal(approve, "pay")
    return await do("close")


@workflow
async def pays_in_each_history(left: int) -> None:
    await other_run("w").signal(approve, "pay")
    await do(f"book {left}")
    if left:
        await continue_as_new(left - 1)


@workflow
async def pays_through_a_child() -> str:
    await pays_in_each_history(0)
    return await do("book")


@workflow
async def pays_once_there_is_a_ledger() -> str:
    while True:
        try:
            await other_run("w").signal(approve, "pay")
        except RunNotFound:
            await approve.receive()
        else:
            return await do("book")


@pytest.mark.parametrize(
    ("flow", "expected"),
    [(pays_both, ["a", "b"]), (may_review_then_pays, ["pay"]), (pays_alike, ["pay", "pay"])],
    ids=["another order", "a step fewer", "equal signals"],
)
async def test_a_signal_that_falls_on_another_step_is_sent_once(client, flow, expected):
    target = await client.start(ledger, id="w")
    await client.start(ledger, id="other")
    first[0] = "a"
    sender = await failed(client, flow, at=["book"])
    first[0] = "b"

    await sender.retry(step=1)
    await sender.result()

    assert await heard_by(target) == expected


async def test_a_signal_that_took_two_tries_is_sent_once(client):
    world.down.add("book")
    sender = await client.start(pays_once_there_is_a_ledger)
    await until_explained(sender, "signal 'approve'")
    target = await client.start(ledger, id="w")
    await sender.signal(approve, "try again")
    await until_status(sender, "failed")
    await sender.retry()  # it reuses both tries
    await until_status(sender, "failed")
    world.down.clear()

    await sender.retry(step=1)
    await sender.result()

    assert await heard_by(target) == ["pay"]


async def test_a_run_with_the_first_release_s_keys_does_not_go_back_over_a_signal(
    client, monkeypatch
):
    monkeypatch.setattr(ServerWorld, "has_first_release", lambda *_: True)
    target = await client.start(ledger, id="w")
    first[0] = "a"
    sender = await failed(client, may_review_then_pays, at=["book"])
    first[0] = "b"

    with pytest.raises(InvalidArgument, match=r"run 'w' at step 3.*0\.1\.0.*step=4"):
        await sender.retry(step=1)
    await sender.retry(step=4)
    await sender.result()

    assert await heard_by(target) == ["pay"]


async def test_each_history_sends_its_own_signal_once(client):
    target = await client.start(ledger, id="w")
    sender = await failed(client, pays_in_each_history, 2, at=["book 2"])
    world.down.add("book 1")
    await sender.retry(step=1)
    await until_status(sender, "failed")
    world.down.clear()

    await sender.retry(step=1)
    await sender.result()

    assert await heard_by(target) == ["pay"] * 3


async def test_a_child_that_starts_afresh_sends_its_signals_again(client):
    """It has none of the replies that the first one had, and would wait for them for ever."""
    target = await client.start(ledger, id="w")
    parent = await failed(client, pays_through_a_child, at=["book"])

    await parent.retry(step=1)
    await parent.result()

    assert await heard_by(target) == ["pay"] * 2

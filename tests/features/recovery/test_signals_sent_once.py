"""A retry knows the signals that its run has sent, wherever they fall among its steps."""

import asyncio

import pytest

from retoma import (
    InvalidArgument,
    LimitExceeded,
    RunNotFound,
    activity,
    continue_as_new,
    other_run,
    sleep,
    workflow,
)
from retoma_server.engine.runtime import Runtime
from retoma_server.engine.world import ServerWorld
from tests.features.recovery.app import approve, do, failed, retry_in_vain, world
from tests.features.recovery.signalling import (
    counts_totals,
    heard_by,
    hold_deliveries,
    ledger,
    refuse_the_first_message,
    totals,
)
from tests.support.waiting import until, until_explained, until_status

# The name whose `quote` ends first.
first = ["a"]


@pytest.fixture(autouse=True)
def a_is_first():
    first[0] = "a"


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
async def pays_once_there_is_a_ledger(in_a_task: bool) -> str:
    while True:
        paying = other_run("w").signal(approve, "pay")
        try:
            await (asyncio.create_task(paying) if in_a_task else paying)
        except (RunNotFound, LimitExceeded):
            await approve.receive()
        else:
            return await do("book")


@workflow
async def pays_now_and_when_told() -> None:
    async def pay(when_told):
        if when_told:
            await approve.receive()
        await other_run("w").signal(approve, "pay")

    for error in await asyncio.gather(pay(False), pay(True), return_exceptions=True):
        if error:
            raise error


@workflow
async def pays_a_dict() -> str:
    names = "ab" if await is_first("a") else "ba"
    await other_run("w").signal(totals, dict.fromkeys(names, 1))
    return await do("book")


@workflow
async def pays_as_deployed_and_again() -> str:
    await other_run("w").signal(approve, first[0])
    await do("review")
    await other_run("w").signal(approve, "b")
    return await do("book")


@workflow
async def may_give_up_then_pays() -> str:
    if await is_first("a"):
        paying = asyncio.create_task(other_run("w").signal(approve, "pay"))
        await approve.receive()
        paying.cancel()
    await other_run("w").signal(approve, "pay")
    return await do("book")


@workflow
async def races_then_pays() -> str:
    paying = asyncio.create_task(other_run("w").signal(approve, "pay"))
    await asyncio.wait([paying, asyncio.create_task(sleep(2))], return_when="FIRST_COMPLETED")
    if paying.cancel():
        await other_run("w").signal(approve, "pay")
    return await do("book")


@workflow
async def ticks() -> str:
    await asyncio.gather(other_run("w").signal(approve, "tick"), do("review"))
    await other_run("w").signal(approve, "tick")
    return await do("book")


@workflow
async def tells_while_booking() -> None:
    try:
        async with asyncio.TaskGroup() as group:
            group.create_task(other_run("w").signal(approve, "started"))
            group.create_task(do("book"))
    except Exception:
        await other_run("w").signal(approve, "it failed")
        raise


@pytest.mark.parametrize(
    ("flow", "expected"),
    [(pays_both, ["a", "b"]), (may_review_then_pays, ["pay"]), (pays_alike, ["pay", "pay"])],
    ids=["another order", "a step fewer", "equal signals"],
)
async def test_a_signal_that_falls_on_another_step_is_sent_once(client, flow, expected):
    target = await client.start(ledger, id="w")
    await client.start(ledger, id="other")
    sender = await failed(client, flow, at=["book"])
    first[0] = "b"

    await sender.retry(step=1)
    await sender.result()

    assert await heard_by(target) == expected


@pytest.mark.parametrize(("in_a_task", "is_full"), [(False, False), (True, False), (False, True)])
async def test_a_signal_that_took_two_tries_is_sent_once(client, monkeypatch, in_a_task, is_full):
    if is_full:
        refuse_the_first_message(monkeypatch)
    world.down.add("book")
    sender = await client.start(pays_once_there_is_a_ledger, in_a_task)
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


async def test_a_refused_signal_that_runs_again_does_not_pass_for_an_equal_one(client):
    sender = await client.start(pays_now_and_when_told)
    await until(lambda: has_been_refused(sender))
    target = await client.start(ledger, id="w")
    await sender.signal(approve, "now")
    await until_status(sender, "failed")

    await sender.retry()
    await sender.result()

    assert await heard_by(target) == ["pay", "pay"]


async def has_given_up(run):
    return any(event.kind == "withdraw" for event in await run.history())


async def has_been_refused(run):
    return any(event.error for event in await run.history())


@pytest.mark.parametrize("between", ["nothing", "a plain retry", "a retry that never got there"])
async def test_a_retry_does_not_go_back_over_a_signal_that_was_given_up_and_sent_anew(
    cluster, monkeypatch, between
):
    refuse_the_first_message(monkeypatch, when=lambda: has_given_up(sender))
    things = may_give_up_then_pays, is_first, do, ledger
    client = (await cluster.start()).client
    target = await client.start(ledger, id="w")
    world.down.add("book")
    sender = await client.start(may_give_up_then_pays)
    worker = await cluster.worker(*things)
    await until_explained(sender, "signal 'approve'")
    await sender.signal(approve, "give up")
    await until_status(sender, "failed")
    if between == "a plain retry":
        await sender.retry()
        await until_status(sender, "failed")
    elif between != "nothing":
        await cluster.stop(worker)
        await sender.retry(step=3)
        await sender.terminate()
        await cluster.worker(*things)
    world.down.clear()

    with pytest.raises(InvalidArgument, match=r"'w' at step 2, .* and sent an equal one.* after 2"):
        await sender.retry(step=1)
    await sender.retry(step=3)
    await sender.result()

    assert await heard_by(target) == ["pay"]


async def test_nor_does_it_go_back_over_the_step_that_made_the_code_give_up(cluster, monkeypatch):
    refuse_the_first_message(monkeypatch, when=lambda: has_given_up(sender))
    client = (await cluster.start()).client
    target = await client.start(ledger, id="w")
    world.down.add("book")
    sender = await client.start(races_then_pays)
    await cluster.worker(races_then_pays, do, ledger)
    await until_status(sender, "failed")
    world.down.clear()

    for step in (1, 2):
        with pytest.raises(InvalidArgument, match=r"'w' at step 1, .* with one after 2$"):
            await sender.retry(step=step)
    await sender.retry(step=3)
    await sender.result()

    assert await heard_by(target) == ["pay"]


async def test_a_signal_that_an_earlier_execution_saw_arrive_leaves_no_doubt(client, monkeypatch):
    target = await client.start(ledger, id="w")
    sender = await failed(client, ticks, at=["book"])
    release = hold_deliveries(monkeypatch)
    await retry_in_vain(sender, "review", step=1)
    release()

    await sender.retry(step=1)
    await sender.result()

    assert await heard_by(target) == ["tick", "tick"]


async def test_the_step_whose_failure_cut_a_signal_short_can_run_again(client, monkeypatch):
    target = await client.start(ledger, id="w")
    release = hold_deliveries(monkeypatch)
    world.down.add("book")
    sender = await client.start(tells_while_booking)
    await until(lambda: has_given_up(sender))
    release()
    await until_status(sender, "failed")
    world.down.clear()

    await sender.retry(step=2)
    await sender.result()

    assert await heard_by(target) == ["started", "it failed"]


@pytest.mark.parametrize("plain_retry", ["never", "before", "after"])
async def test_an_id_that_was_deleted_and_started_anew_is_sent_the_signal(client, plain_retry):
    deleted = await client.start(ledger, id="w")
    sender = await failed(client, may_review_then_pays, at=["book"])
    if plain_retry == "before":
        await retry_in_vain(sender, "book")
    await deleted.terminate()
    await deleted.delete()
    target = await client.start(ledger, id="w")
    if plain_retry == "after":
        await retry_in_vain(sender, "book")

    await sender.retry(step=1)
    await sender.result()

    assert await heard_by(target) == ["pay"]


async def test_a_run_with_the_first_release_s_keys_does_not_go_back_over_a_signal(
    client, monkeypatch
):
    monkeypatch.setattr(ServerWorld, "has_first_release", lambda *_: True)
    target = await client.start(ledger, id="w")
    sender = await failed(client, may_review_then_pays, at=["book"])
    first[0] = "b"

    with pytest.raises(InvalidArgument, match=r"run 'w' at step 3.*0\.1\.0.*with no step"):
        await sender.retry(step=1)
    await sender.retry()
    await sender.result()

    assert await heard_by(target) == ["pay"]


async def test_nor_does_it_after_a_retry_that_never_came_to_the_signal(cluster, monkeypatch):
    monkeypatch.setattr(ServerWorld, "has_first_release", lambda *_: True)
    worker = await (await cluster.start()).worker(may_review_then_pays, is_first, do)
    await cluster.client.start(ledger, id="w", queue="nobody")
    sender = await failed(cluster.client, may_review_then_pays, at=["book"])
    await cluster.stop(worker)
    await sender.retry()
    await sender.terminate()

    with pytest.raises(InvalidArgument, match=r"run 'w' at step.*0\.1\.0"):
        await sender.retry(step=1)


async def test_the_order_of_a_dict_s_keys_makes_no_other_signal(client):
    target = await client.start(counts_totals, id="w")
    sender = await failed(client, pays_a_dict, at=["book"])
    first[0] = "b"

    await sender.retry(step=1)
    await sender.result()

    assert await heard_by(target) == 1


async def test_a_reused_signal_counts_with_the_value_that_it_was_sent_with(client):
    target = await client.start(ledger, id="w")
    sender = await failed(client, pays_as_deployed_and_again, at=["book"])
    first[0] = "b"

    await sender.retry(step=2)
    await sender.result()

    assert await heard_by(target) == ["a", "b"]


async def test_a_fork_does_not_go_back_over_a_signal_that_its_source_sent(client):
    target = await client.start(ledger, id="w")
    source = await failed(client, may_review_then_pays, at=["book"])
    world.down.add("book")
    await until_status(fork := await source.fork(), "failed")
    await fork.retry()
    await until_status(fork, "failed")
    world.down.clear()

    with pytest.raises(InvalidArgument, match=f"at step 3, as a fork of '{source.id}'"):
        await fork.retry(step=1)
    await fork.retry(step=4)
    await fork.result()

    assert await heard_by(target) == ["pay"]


async def test_a_retry_does_not_go_back_over_a_signal_whose_key_may_have_expired(
    cluster, monkeypatch
):
    await (await cluster.start()).worker(may_review_then_pays, is_first, do, ledger)
    await cluster.client.start(ledger, id="w")
    sender = await failed(cluster.client, may_review_then_pays, at=["book"])
    monkeypatch.setattr(Runtime, "keys_last", 0)

    with pytest.raises(InvalidArgument, match="at step 3, perhaps longer ago than keys are kept"):
        await sender.retry(step=1)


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

"""A run's signal or cancel has one effect, though it is sent again after a restart of its id."""

import asyncio
from contextlib import nullcontext, suppress

import pytest

from retoma import (
    ActivityError,
    RunCancelled,
    RunClosed,
    RunFailed,
    SyncClient,
    activity,
    other_run,
    workflow,
)
from retoma_server.core import children, retry_spans
from retoma_server.engine.services.outbox import OutboxRelay
from tests.features.recovery.app import approve, do, failed, retry_in_vain, waiter, world
from tests.features.recovery.test_repeats import restart, was_left_alone
from tests.support.waiting import until, until_explained, until_status

clients, gates, chosen = [], [], []


@workflow
async def approves_then_books(run_id: str) -> str:
    await other_run(run_id).signal(approve, "yes")
    return await do("book")


@workflow
async def cancels_and_books(run_id: str) -> None:
    await asyncio.gather(other_run(run_id).cancel(), do("book"))


@activity
async def open_order() -> None:
    await clients[-1].start(waiter, id="w", if_ended="restart")


@workflow
async def opens_approves_and_books() -> str:
    await open_order()
    await other_run("w").signal(approve, "yes")
    return await do("book")


@activity
def open_order_on_a_thread(address: str) -> None:
    with SyncClient(address) as client:
        client.start(waiter, id="w", if_ended="restart")


@workflow
async def opens_on_a_thread_approves_and_books(address: str) -> str:
    await open_order_on_a_thread(address)
    await other_run("w").signal(approve, "yes")
    return await do("book")


@workflow
async def approves_opens_the_next_and_books() -> str:
    await other_run("w").signal(approve, "yes")
    await do("check")
    await open_order()
    return await do("book")


@workflow
async def opens_checks_approves_and_books() -> str:
    await open_order()
    await do("check")
    await other_run("w").signal(approve, "yes")
    return await do("book")


@workflow
async def opens_checks_or_undoes_and_approves() -> str:
    await open_order()
    try:
        await do("check")
    except ActivityError:
        await other_run("other").cancel()
        raise
    await other_run("w").signal(approve, "yes")
    return await do("book")


@activity
async def choose_approved() -> str:
    return chosen.pop() if chosen else "w"


@workflow
async def opens_and_approves_the_chosen() -> str:
    await open_order()
    await other_run(await choose_approved()).signal(approve, "yes")
    return await do("book")


@workflow
async def books_or_cancels() -> str:
    try:
        return await do("book")
    except ActivityError:
        await other_run("w").cancel()
        raise


@workflow
async def checks_cancels_and_books() -> str:
    await do("check")
    await other_run("w").cancel()
    return await do("book")


@activity
async def pass_gate() -> None:
    if gates:
        await gates.pop().wait()


@workflow
async def gated_approval() -> str:
    await pass_gate()
    await other_run("w").signal(approve, "yes")
    return await do("book")


@workflow
async def gated_approval_of_two() -> str:
    await pass_gate()
    await asyncio.gather(*(other_run(it).signal(approve, "yes") for it in "vw"))
    return await do("book")


@workflow
async def gated_approval_in_an_undo() -> str:
    await pass_gate()
    try:
        return await do("book")
    finally:
        await other_run("w").signal(approve, "yes")


@workflow
async def opens_and_approves_behind_a_gate(may_be_closed: bool = False) -> str:
    await open_order()
    await pass_gate()
    with suppress(RunClosed) if may_be_closed else nullcontext():
        await other_run("w").signal(approve, "yes")
    return await do("book")


async def assert_the_restart_is_approved(client):
    assert (await client.run("w").describe()).executions == 2
    async with asyncio.timeout(20):
        assert await client.run("w").result() == "yes"


async def restart_once_cancelled(client):
    await until_status(client.run("w"), "cancelled")
    return await client.start(waiter, id="w", if_ended="restart")


async def restart_behind_a_gate(client, sender, run_ids):
    """Retry the sender, and restart the ids before it comes to its signals."""
    gates.append(gate := asyncio.Event())
    await sender.retry(step=1)
    await until(lambda: not gates)
    for run_id in run_ids:
        await client.run(run_id).result()
        await client.start(waiter, id=run_id, if_ended="restart")
    gate.set()


@workflow
async def canceller(run_id: str) -> None:
    await other_run(run_id).cancel()


@pytest.mark.parametrize("had_ended", [False, True])
async def test_a_workflows_cancel_that_is_delivered_again_spares_the_next_execution(
    client, monkeypatch, had_ended
):
    deliveries, deliver = [], OutboxRelay._apply

    async def noting(*delivery):
        deliveries.append(delivery)
        await deliver(*delivery)

    monkeypatch.setattr(OutboxRelay, "_apply", noting)
    if not had_ended:  # as if the server had died before it told the sender
        monkeypatch.setattr(children.IsDoneWith, "apply", lambda *_: False)
    first = await client.start(waiter, id="w")
    if had_ended:
        assert await was_left_alone(first)
    await client.execute(canceller, "w")
    await until_status(first, "completed" if had_ended else "cancelled")
    following = await client.start(waiter, id="w", if_ended="restart")

    relay, sender, *numbered = deliveries[0]
    await until(lambda: not relay._known)
    relay.carry(sender, [numbered])
    await until(lambda: not relay.busy)

    assert await was_left_alone(following)


async def test_a_retry_does_not_send_its_signal_again_to_the_next_execution(client):
    await client.start(waiter, "10 EUR: ", id="w")
    sender = await failed(client, approves_then_books, "w", at=["book"])
    following = await restart(client, waiter)

    await sender.retry(step=1)
    await sender.result()

    assert await was_left_alone(following)


@pytest.mark.parametrize("was_retried", [False, True])
async def test_a_retry_does_not_cancel_the_next_execution(client, monkeypatch, was_retried):
    deliver, has_failed = OutboxRelay._apply, asyncio.Event()

    async def late(*delivery):
        await has_failed.wait()
        await deliver(*delivery)

    monkeypatch.setattr(OutboxRelay, "_apply", late)
    first = await client.start(waiter, id="w")
    sender = await failed(client, cancels_and_books, "w", at=["book"])
    has_failed.set()
    await until_status(first, "cancelled")
    following = await client.start(waiter, id="w", if_ended="restart")
    if was_retried:
        has_failed.clear()
        await retry_in_vain(sender, "book", step=1)
        has_failed.set()
        await until_status(following, "cancelled")
        following = await client.start(waiter, id="w", if_ended="restart")

    await sender.retry()
    await sender.result()

    assert await was_left_alone(following)


async def test_a_run_that_the_senders_retry_has_restarted_gets_its_signal(client):
    clients.append(client)
    sender = await failed(client, opens_approves_and_books, at=["book"])
    assert await client.run("w").result() == "yes"

    await sender.retry(step=1)
    assert await sender.result() == "BOOK"

    await assert_the_restart_is_approved(client)


@pytest.mark.parametrize("client", ["postgres"], indirect=True)
async def test_it_gets_its_signal_if_a_blocking_client_restarted_it(client, cluster):
    sender = await failed(
        client, opens_on_a_thread_approves_and_books, cluster.main.address, at=["book"]
    )
    await until_status(client.run("w"), "completed")

    await sender.retry(step=1)
    await sender.result()

    await assert_the_restart_is_approved(client)


@pytest.mark.parametrize("again", [{}, {"step": 1}, {"step": 2}])
async def test_it_gets_its_signal_though_more_retries_are_needed(client, again):
    clients.append(client)
    sender = await failed(client, opens_checks_approves_and_books, at=["book"])
    await until_status(client.run("w"), "completed")
    await retry_in_vain(sender, "check", step=1)
    await retry_in_vain(sender, "check")

    await sender.retry(**again)
    assert await sender.result() == "BOOK"

    await assert_the_restart_is_approved(client)


async def test_a_run_that_began_between_two_retries_gets_no_signal(client):
    clients.append(client)
    sender = await failed(client, opens_checks_approves_and_books, at=["book"])
    await retry_in_vain(sender, "check", step=2)
    following = await restart(client, waiter)

    await sender.retry()
    await sender.result()

    assert await was_left_alone(following)


@pytest.mark.parametrize("again", [{"step": 1}, {}])
async def test_a_run_that_began_after_a_retry_had_sent_or_reused_its_signal_gets_none(
    client, again
):
    clients.append(client)
    sender = await failed(client, opens_approves_and_books, at=["book"])
    await until_status(client.run("w"), "completed")
    world.hanging.add("book")
    await sender.retry(**again)
    await until(lambda: len(world.requests) == 2)
    following = await restart(client, waiter)
    await sender.terminate()
    world.hanging.clear()

    await sender.retry(step=2)
    await sender.result()

    assert await was_left_alone(following)


async def test_a_run_that_the_sender_restarted_after_a_reused_signal_gets_none(client):
    clients.append(client)
    first = await client.start(waiter, id="w")
    sender = await failed(client, approves_opens_the_next_and_books, at=["check"])
    assert await first.result() == "yes"
    await retry_in_vain(sender, "book")
    assert (await client.run("w").describe()).executions == 2

    await retry_in_vain(sender, "check", step=1)

    assert await was_left_alone(client.run("w"))


async def test_a_dropped_repeat_that_is_delivered_again_reaches_no_run(client, monkeypatch):
    deliveries, deliver = [], OutboxRelay._apply

    async def noting(*delivery):
        deliveries.append(delivery)
        await deliver(*delivery)

    monkeypatch.setattr(OutboxRelay, "_apply", noting)
    clients.append(client)
    first = await client.start(waiter, id="w")
    sender = await failed(client, approves_opens_the_next_and_books, at=["check"])
    await first.result()
    await sender.retry(step=1)
    await sender.result()

    relay, key, *numbered = deliveries[-1]
    await until(lambda: not relay._known)
    relay.carry(key, [numbered])
    await until(lambda: not relay.busy)

    assert await was_left_alone(client.run("w"))


async def test_an_undo_in_between_does_not_pass_for_the_signal(client):
    clients.append(client)
    await client.start(waiter, id="other")
    sender = await failed(client, opens_checks_or_undoes_and_approves, at=["book"])
    await until_status(client.run("w"), "completed")
    await retry_in_vain(sender, "check", step=1)

    await sender.retry(step=2)
    await sender.result()

    await assert_the_restart_is_approved(client)


async def test_a_signal_to_another_run_in_between_does_not_pass_for_it(client):
    clients.append(client)
    other = await client.start(waiter, id="other")
    sender = await failed(client, opens_and_approves_the_chosen, at=["book"])
    await until_status(client.run("w"), "completed")
    chosen.append("other")
    await retry_in_vain(sender, "book", step=1)
    assert await other.result() == "yes"

    await sender.retry(step=2)
    await sender.result()

    await assert_the_restart_is_approved(client)


async def test_a_signal_that_the_restarted_run_refused_is_sent_by_the_next_retry(client):
    clients.append(client)
    sender = await failed(client, opens_and_approves_behind_a_gate, at=["book"])
    await until_status(client.run("w"), "completed")
    gates.append(gate := asyncio.Event())
    await sender.retry(step=1)
    await until(lambda: not gates)
    await client.run("w").terminate()
    gate.set()
    with pytest.raises(RunFailed, match="RunClosed"):
        await sender.result()
    await client.run("w").retry(step=1)

    await sender.retry()
    await sender.result()

    async with asyncio.timeout(20):
        assert await client.run("w").result() == "yes"


async def test_a_refused_signal_is_still_owed_after_a_retry_that_reused_the_refusal(client):
    clients.append(client)
    sender = await failed(client, opens_and_approves_behind_a_gate, True, at=["book"])
    await until_status(client.run("w"), "completed")
    gates.append(gate := asyncio.Event())
    world.down.add("book")
    await sender.retry(step=1)
    await until(lambda: not gates)
    await client.run("w").terminate()
    gate.set()
    await until_status(sender, "failed")
    await retry_in_vain(sender, "book")
    await client.run("w").retry(step=1)

    await sender.retry(step=3)
    await sender.result()

    async with asyncio.timeout(20):
        assert await client.run("w").result() == "yes"


async def test_a_signal_is_refused_if_its_run_began_in_a_retry_that_is_forgotten(
    client, monkeypatch
):
    monkeypatch.setattr(retry_spans, "_KEPT", 3)
    clients.append(client)
    sender = await failed(client, opens_checks_approves_and_books, at=["book"])
    await until_status(client.run("w"), "completed")
    await retry_in_vain(sender, "check", step=1)
    for _ in range(4):
        await retry_in_vain(sender, "check")

    await sender.retry()
    with pytest.raises(RunFailed, match="'w' was started again during a retry"):
        await sender.result()
    await sender.retry()

    assert await sender.result() == "BOOK"
    assert await was_left_alone(client.run("w"))


async def test_each_of_two_gathered_signals_is_refused_aloud(client):
    for run_id in "vw":
        await client.start(waiter, id=run_id)
    sender = await failed(client, gated_approval_of_two, at=["book"])

    await restart_behind_a_gate(client, sender, "vw")
    refusals = ""
    for _ in "vw":
        with pytest.raises(RunFailed) as refusal:
            await sender.result()
        refusals += str(refusal.value)
        await sender.retry()

    assert "'v' was started again" in refusals and "'w' was started again" in refusals
    assert await sender.result() == "BOOK"
    assert await was_left_alone(client.run("v")) and await was_left_alone(client.run("w"))


async def test_a_retry_goes_on_without_a_refused_signal_of_an_undo(client):
    await client.start(waiter, id="w")
    sender = await failed(client, gated_approval_in_an_undo, at=["book"])
    world.down.add("book")
    await restart_behind_a_gate(client, sender, "w")
    with pytest.raises(RunFailed, match="'w' was started again"):
        await sender.result()
    world.down.clear()

    await sender.retry(step=1)

    assert await sender.result() == "BOOK"
    assert await was_left_alone(client.run("w"))


@pytest.mark.parametrize("is_cut_short", [False, True])
async def test_a_signal_is_refused_if_anybody_may_have_restarted_its_run(client, is_cut_short):
    await client.start(waiter, "10 EUR: ", id="w")
    sender = await failed(client, gated_approval, at=["book"])
    gates.append(gate := asyncio.Event())
    await sender.retry(step=1)
    await until(lambda: not gates)
    following = await restart(client, waiter, "9000 EUR: ")
    if is_cut_short:
        await sender.terminate()
        await sender.retry(step=1)
    gate.set()

    with pytest.raises(RunFailed, match="'w' was started again during a retry"):
        await sender.result()
    await sender.retry()

    assert await sender.result() == "BOOK"
    assert await was_left_alone(following)


@pytest.mark.parametrize("back_by", ["restart", "retry"])
async def test_a_cancel_that_runs_afresh_stops_a_run_that_has_come_back(client, back_by):
    target = await client.start(waiter, id="w")
    await until_explained(target, "approve")
    sender = await failed(client, books_or_cancels, at=["book"])
    for _ in range(2):
        await until_status(client.run("w"), "cancelled")
        if back_by == "restart":
            target = await client.start(waiter, id="w", if_ended="restart")
        else:
            await target.retry(step=1)

        await retry_in_vain(sender, "book", step=1)

        with pytest.raises(RunCancelled):
            async with asyncio.timeout(20):
                await target.result()


async def test_a_forgotten_retry_sends_no_cancel_anew(client, monkeypatch):
    monkeypatch.setattr(retry_spans, "_KEPT", 3)
    deliver, has_failed, relays = OutboxRelay._apply, asyncio.Event(), []

    async def late(*delivery):
        relays.append(delivery[0])
        await has_failed.wait()
        await deliver(*delivery)

    async def arrives_late(failing):
        has_failed.clear()
        sent = len(relays)
        run = await failing
        await until(lambda: len(relays) > sent)
        has_failed.set()
        await until(lambda: not relays[0].busy)
        return run

    monkeypatch.setattr(OutboxRelay, "_apply", late)
    await client.start(waiter, id="w")
    sender = await arrives_late(failed(client, cancels_and_books, "w", at=["book"]))
    await restart_once_cancelled(client)
    await arrives_late(retry_in_vain(sender, "book", step=1))
    following = await restart_once_cancelled(client)

    for _ in range(4):
        await arrives_late(retry_in_vain(sender, "book"))

    assert await was_left_alone(following)


async def test_a_cancel_still_runs_afresh_when_the_retry_that_said_so_is_forgotten(
    client, monkeypatch
):
    monkeypatch.setattr(retry_spans, "_KEPT", 3)
    first = await client.start(waiter, id="w")
    sender = await failed(client, checks_cancels_and_books, at=["book"])
    await until_status(first, "cancelled")
    await retry_in_vain(sender, "check", step=1)
    for _ in range(4):
        await retry_in_vain(sender, "check")
    following = await client.start(waiter, id="w", if_ended="restart")

    await sender.retry()
    await sender.result()

    with pytest.raises(RunCancelled):
        async with asyncio.timeout(20):
            await following.result()

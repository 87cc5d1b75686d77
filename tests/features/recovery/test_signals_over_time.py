"""A run's signals are still sent once when days pass between its retries."""

import asyncio

import pytest

from retoma import FatalError, InvalidArgument, activity, other_run, sleep, workflow
from retoma._replay.sends import Sends
from retoma_server.engine.config import Config
from retoma_server.engine.runtime import Runtime
from retoma_server.engine.world import ServerWorld
from tests.features.recovery.app import approve, do, failed, outcome, retry_in_vain, world
from tests.features.recovery.signalling import (
    counts_totals,
    heard_by,
    hold_deliveries,
    ledger,
    totals,
)
from tests.support.waiting import until

DAY = 24 * 3600


@pytest.fixture(autouse=True)
def keys_last_a_month(monkeypatch):
    monkeypatch.setattr(Runtime, "keys_last", 30 * DAY)


@workflow
async def reviews_then_pays() -> str:
    await do("review")
    await other_run("w").signal(approve, "pay")
    return await do("book")


@workflow
async def reviews_then_pays_while_booking() -> None:
    await do("review")
    await asyncio.gather(other_run("w").signal(approve, "pay"), do("book"))


@activity
async def is_down(name: str) -> bool:
    return name in world.down


@workflow
async def subscription() -> str:
    if await is_down("bank"):
        await other_run("w").signal(approve, "bad card")
        raise FatalError("bad card")
    await sleep(31 * DAY)
    return await do("charge")


@workflow
async def pays_a_dict_then_charges() -> str:
    await asyncio.gather(other_run("w").signal(totals, {"a": 1}), do("book"))
    await sleep(31 * DAY)
    return await do("charge")


async def expire_keys(engine):
    async def outbox_is_empty():
        return not await engine.store.runs.undelivered(engine.clock.now())

    # A message that is still there may be tried again. No real key expires so soon.
    await until(outbox_is_empty)
    assert await engine.store.retention.expire_dedupe_keys(engine.clock.now(), 1000)


@pytest.mark.parametrize("step", [None, 1])
async def test_a_delivered_signal_is_known_though_its_key_expired_between_retries(cluster, step):
    await (await cluster.start(engine=Config(cache_size=0))).worker(reviews_then_pays, ledger, do)
    target = await cluster.client.start(ledger, id="w")
    sender = await failed(cluster.client, reviews_then_pays, at=["book"])
    await retry_in_vain(sender, "review", step=1)
    await retry_in_vain(sender, "review")
    await expire_keys(cluster.main.engine)

    await sender.retry(step=step)
    await sender.result()

    assert await heard_by(target) == ["pay"]


async def test_and_so_is_one_whose_key_expires_during_the_retry(cluster):
    await cluster.start(engine=Config(cache_size=0))
    worker = await cluster.worker(reviews_then_pays, ledger, do)
    target = await cluster.client.start(ledger, id="w")
    sender = await failed(cluster.client, reviews_then_pays, at=["book"])
    await cluster.stop(worker)
    await sender.retry(step=1)

    await expire_keys(cluster.main.engine)
    await cluster.worker(reviews_then_pays, ledger, do)
    await sender.result()

    assert await heard_by(target) == ["pay"]


async def test_a_retry_is_refused_for_an_old_signal_that_was_not_seen_to_arrive(env, monkeypatch):
    await env.client.start(ledger, id="w")
    release = hold_deliveries(monkeypatch)
    sender = await failed(env.client, reviews_then_pays_while_booking, at=["book"])
    release()
    await retry_in_vain(sender, "review", step=1)
    await env.advance(31 * DAY)

    with pytest.raises(InvalidArgument, match=r"'w' at step \d of an earlier execution.*fork the"):
        await sender.retry()


async def test_a_signal_that_the_code_no_longer_sends_hinders_no_later_retry(env):
    target = await env.client.start(ledger, id="w")
    run = await failed(env.client, subscription, at=["bank"])
    world.down.add("charge")
    await run.retry(step=1)
    assert await outcome(env, run, 32 * DAY) == "failed"
    world.down.clear()

    await run.retry()

    assert await outcome(env, run) == "CHARGE"
    assert await heard_by(target) == ["bad card"]


async def test_a_signal_of_the_first_release_s_worker_is_known_to_a_new_one(env, monkeypatch):
    monkeypatch.setattr(ServerWorld, "has_first_release", lambda *_: True)
    target = await env.client.start(counts_totals, id="w")
    release = hold_deliveries(monkeypatch)
    with monkeypatch.context() as first_release:
        first_release.setattr(Sends, "take", lambda *_: None)  # no occurrence, and no sorted keys
        run = await failed(env.client, pays_a_dict_then_charges, at=["book"])
    release()
    world.down.add("charge")
    await run.retry()
    assert await outcome(env, run, 32 * DAY) == "failed"
    world.down.clear()

    await run.retry()

    assert await outcome(env, run) == "CHARGE"
    assert await heard_by(target) == 1

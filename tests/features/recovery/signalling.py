"""Runs that count the signals which they hear, and faults on the way to them."""

import asyncio

from retoma import LimitExceeded, Signal, workflow
from retoma_server.engine.services.outbox import OutboxRelay
from tests.features.recovery.app import approve
from tests.support.waiting import until

totals = Signal("totals", dict[str, int])


@workflow
async def ledger() -> list[str]:
    heard = []
    while (it := await approve.receive()) != "end":
        heard.append(it)
    return heard


async def heard_by(run):
    await run.signal(approve, "end")
    return await run.result()


@workflow
async def counts_totals() -> int:
    heard = []
    totals.on(heard.append)
    await approve.receive()
    return len(heard)


def refuse_the_first_message(monkeypatch, when=None):
    """Refuse it each time that the relay tries it, and only once `when` holds."""
    deliver, messages = OutboxRelay._apply, []

    async def full(relay, sender, number, message):
        messages.append((sender, number))
        if messages[-1] != messages[0]:
            return await deliver(relay, sender, number, message)
        if when:
            await until(when)
        raise LimitExceeded("its inbox is full")

    monkeypatch.setattr(OutboxRelay, "_apply", full)


def hold_deliveries(monkeypatch):
    """Deliver nothing until the function that this returns is called."""
    deliver, released = OutboxRelay._apply, asyncio.Event()

    async def deliver_late(*args):
        await released.wait()
        await deliver(*args)

    monkeypatch.setattr(OutboxRelay, "_apply", deliver_late)
    return released.set

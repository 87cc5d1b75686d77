"""What both stores do with gates and permits."""

import asyncio

from retoma.v1.storage_pb2 import Item
from retoma_server.core import lanes
from retoma_server.core.lanes import LaneKind
from retoma_server.core.permits import Grants, Permit, Usage, Waiter
from tests.support.rows import commit, new_run


def gate(name):
    return lanes.prefix(LaneKind.PERMIT) + name


async def test_each_gate_gives_its_oldest_waiters(store):
    run = new_run()
    for step, lane in enumerate([gate("b"), gate("a"), gate("a"), gate("a"), gate("c"), "t"], 1):
        run.put(Item(step=step, lane=lane, since=100 - step))
    await commit(store, run)

    async def waiting(*page):
        return [waiter.item.step for waiter in await store.permits.waiting(*page)]

    assert await waiting("", 2, 2) == [4, 3, 1]
    assert await waiting(gate("b"), 2, 2) == [5]


async def test_a_slot_counts_while_its_attempt_lasts_and_a_rate_until_it_expires(store):
    run = new_run()
    for step in range(1, 5):
        run.put(Item(step=step, claim=step, lane=gate("a")))
    await commit(store, run)
    waiters = [Waiter(run.key, run.items[1])]

    async def grant(*permits):
        seen = []

        def choose(usage, held, now):
            seen.extend([dict(usage), {each for each in held if each[2] == 1}, now])
            return Grants(list(permits))

        await store.permits.grant({"slot", "rate"}, waiters, choose)
        return seen

    *_, now = await grant()
    slots = [Permit("slot", run.key, step, step, 1, None) for step in range(1, 5)]
    ends = {7: now - 1, 8: now + 3600, 9: now + 7200}
    await grant(*slots, *(Permit("rate", run.key, n, n, 2.5, end) for n, end in ends.items()))
    usage, held, _ = await grant()
    assert usage == {"slot": Usage(4), "rate": Usage(5, now + 3600)}
    assert held == {("slot", run.key, 1)}

    run.put(Item(step=1, claim=1, worker="running"))
    run.put(Item(step=2, claim=2, due=now + 60))  # pausing before a retry
    run.put(Item(step=3, claim=30, lane=gate("a")))  # its next attempt
    run.drop(4)
    await commit(store, run)
    await store.permits.sweep()
    assert (await grant())[0] == {"slot": Usage(1), "rate": Usage(5, now + 3600)}


async def test_grants_that_race_see_each_other(store):
    def choose(usage, held, now):
        taken = int(usage.get("rate", Usage()).used)
        return Grants([Permit("rate", b"run", taken, 1, 1, now + 3600)] if taken < 3 else [])

    grants = await asyncio.gather(*(store.permits.grant({"rate"}, [], choose) for _ in range(8)))
    assert sum(len(each.permits) for each in grants) == 3

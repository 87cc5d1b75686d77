"""What both stores do with permits, the keys at which attempts wait, and flows."""

import asyncio
from math import inf
from time import time

from retoma.v1.history_pb2 import Limit, Options
from retoma.v1.storage_pb2 import Item
from retoma_server.core import lanes
from retoma_server.core.granting import Usage
from retoma_server.core.permits import key_of
from retoma_server.store.permits import Looked
from retoma_server.store.stats import Backlog, LaneSpan
from tests.support.rows import commit, load, new_run

SLOT = Limit(name="slot", limit=2, cost=1)
RATE = Limit(name="rate", limit=10, per=3600, cost=2.5)
SLOT_KEY, RATE_KEY = key_of("default", SLOT), key_of("default", RATE)


def start(run, step, *limits, at=None, may_pass=False):
    item = Item(step=step, claim=step, worker="w", options=Options(limits=limits))
    run.put(item)
    run.permits.take(item, at or time(), may_pass=may_pass)
    return run


async def wait_at(store, key):
    run = new_run(f"waits {time()}")
    run.permits.touched[key] = True
    assert (await commit(store, run)).woke


async def used(store, key):
    return (await store.permits.usage([key]))[key].used


async def test_each_lane_gives_its_oldest_waiters(store):
    run = new_run()
    for step, lane in enumerate("baaact", 1):
        run.put(Item(step=step, lane=lane, since=100 - step))
    await commit(store, run)
    found = await store.permits.waiting({"a": 2, "b": 2, "empty": 2})
    assert {lane: [it.item.step for it in its] for lane, its in found.items()} == {
        "a": [4, 3],
        "b": [1],
    }


async def test_a_slot_counts_while_its_attempt_lasts_and_a_rate_until_it_expires(store):
    run, wide, now = new_run(), Limit(name="slot", limit=4, cost=1), time()
    for step in range(1, 5):
        start(run, step, wide)
    for step, at in {7: now - 7200, 8: now, 9: now + 100}.items():
        start(run, step, RATE, at=at)
    assert not (await commit(store, run)).lost
    rate = Usage(5, run.items[8].start_by + 3600)
    assert await store.permits.usage([SLOT_KEY, RATE_KEY]) == {SLOT_KEY: Usage(4), RATE_KEY: rate}

    run.put(Item(step=1, claim=1, lane="waits for a worker"))
    run.put(Item(step=2, claim=2, due=now + 60))  # pausing before a retry
    run.put(Item(step=3, claim=30, lane="its next attempt"))
    run.drop(4)
    run.drop(8)
    run.permits.refund(run.items[9])
    await commit(store, run)
    await store.permits.sweep()
    usage = await store.permits.usage([SLOT_KEY, RATE_KEY])
    assert usage == {SLOT_KEY: Usage(1), RATE_KEY: rate._replace(used=2.5)}


async def test_a_run_that_finds_no_room_is_not_written_and_the_others_are(store):
    old = new_run("old")
    await commit(store, old)
    await commit(store, start(start(new_run("full"), 1, SLOT), 2, SLOT))
    new, other = start(new_run("new"), 1, SLOT, RATE), start(new_run("other"), 1, RATE)
    committed = await commit(store, start(old, 1, SLOT), new, other)
    assert committed.refused == {old.key: {SLOT_KEY}, new.key: {SLOT_KEY}}
    assert committed.lost == {old.key, new.key}
    assert await load(store, new) is None
    assert not (await load(store, old)).items
    assert (await used(store, SLOT_KEY), await used(store, RATE_KEY)) == (2, 2.5)


async def test_a_run_may_take_the_slot_that_it_frees_in_the_same_commit(store):
    run = start(start(new_run(), 1, SLOT), 2, SLOT)
    await commit(store, run)
    run.drop(1)
    assert not (await commit(store, start(run, 3, SLOT))).lost
    assert await used(store, SLOT_KEY) == 2


async def test_commits_that_race_see_each_other(store):
    runs = [start(new_run(str(number)), 1, RATE) for number in range(9)]
    committed = await asyncio.gather(*(commit(store, run) for run in runs))
    assert sum(not each.lost for each in committed) == 4


async def test_only_one_who_has_had_its_turn_passes_those_who_wait(store):
    await wait_at(store, SLOT_KEY)
    assert (await commit(store, start(new_run("new"), 1, SLOT))).refused
    assert not (await commit(store, start(new_run("next"), 1, SLOT, may_pass=True))).lost


async def test_a_key_rests_until_it_is_due_or_woken_and_is_then_forgotten(store):
    holder = start(new_run(), 1, SLOT)
    assert not (await commit(store, holder)).woke
    await wait_at(store, SLOT_KEY)
    await wait_at(store, RATE_KEY)
    [first], due = await store.permits.take_due(1, 60)
    assert (first.key, first.namespace, due <= time()) == (SLOT_KEY, "default", True)
    [second], _ = await store.permits.take_due(9, 60)
    later = time() + 3600
    await store.permits.put_back(
        [Looked(SLOT_KEY, first.stamp, None, True, False), Looked(*second[::2], later, True, False)]
    )
    assert await store.permits.take_due(9, 60) == ([], later)

    holder.drop(1)
    assert (await commit(store, holder)).woke
    [woken], _ = await store.permits.take_due(9, 60)
    await store.permits.put_back([Looked(SLOT_KEY, woken.stamp, None, False, False)])
    holder.permits.touched[SLOT_KEY] = False
    assert not (await commit(store, holder)).woke


async def test_a_look_that_began_before_a_new_waiter_leaves_the_key_due(store):
    await wait_at(store, SLOT_KEY)
    [taken], _ = await store.permits.take_due(9, 60)
    await wait_at(store, SLOT_KEY)
    await store.permits.put_back([Looked(SLOT_KEY, taken.stamp, None, False, False)])
    [again], _ = await store.permits.take_due(9, 60)
    await store.permits.put_back([Looked(SLOT_KEY, again.stamp, None, False, True)])
    assert await store.permits.take_due(9, 60) == ([], inf)
    await store.permits.wake_unserved()
    assert len((await store.permits.take_due(9, 60))[0]) == 1


async def test_flows_are_listed_downwards_and_counted_with_their_stem(store):
    run, (a, b) = new_run(), (lanes.of_activity("ns", "q", name) for name in "ab")
    names = [a, *(lanes.in_flow(a, flow) for flow in ("1", "3x", "3x", "3y")), a + "b1"]
    for step, lane in enumerate([*names, lanes.in_flow(b, "5")], 1):
        run.put(Item(step=step, lane=lane, since=100 - step))
    await commit(store, run)
    spans = [LaneSpan(a, a + "~", 3), LaneSpan("x", "y", 3), LaneSpan(a, names[2], 9)]
    found = sorted(await store.stats.lanes_in(spans))
    assert found == [(0, names[2]), (0, names[4]), (0, names[5]), (2, a), (2, names[1])]
    assert await store.stats.backlogs(lanes.prefix("a", "ns"), 9, 9) == [
        Backlog(a, 5, 95),
        Backlog(a + "b1", 1, 94),
        Backlog(b, 1, 93),
    ]
    assert await store.stats.backlogs(lanes.flows_of(a), 9, 9) == [Backlog(a, 4, 95)]

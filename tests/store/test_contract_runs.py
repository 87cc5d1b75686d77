"""What both stores do with runs."""

from math import inf

import pytest

from retoma.v1.history_pb2 import (
    STATUS_BLOCKED,
    STATUS_COMPLETED,
    STATUS_FAILED,
    Event,
    Payload,
    Record,
)
from retoma.v1.run_service_pb2 import ListRequest
from retoma.v1.storage_pb2 import Item, Message, RunState
from retoma_server.core.run import PAGE_BYTES, PAGE_SIZE, SMALL_INPUT
from retoma_server.store.base import FEW_ITEMS, HISTORY_PAGE_BYTES, SHORT_RECORD
from retoma_server.store.errors import Rejected
from retoma_server.store.keys import LAST_KEY
from tests.support.rows import by_stored_size, commit, copy_of, load, new_run


def fill(run, token):
    """One row of every kind."""
    step = run.state.item_count + 1
    run.append(Record(at=step))
    run.put(Item(step=step, name=token))
    run.set_input(step, token.encode())
    run.enqueue(Event(name=token))
    run.send(Message(target_id=token))
    run.remember(token)
    run.change().hooks[token] = step, None


def sized(size):
    return Event(payload=Payload(json="x" * size))


async def test_a_commit_is_read_back_and_shares_nothing_with_its_run(store):
    run = new_run(labels={"team": "é"})
    fill(run, "a")
    await commit(store, run)
    stored = run.state.SerializeToString()
    run.state.workflow = run.items[1].name = run.inbox[1].name = "changed afterwards"

    loaded = await load(store, run, dedupe_keys={"a", "unseen"})
    assert (loaded.version, loaded.header) == (run.version, stored)
    assert Item.FromString(loaded.items[1]).name == Event.FromString(loaded.inbox[1]).name == "a"
    assert (loaded.inputs, loaded.dedupe_keys) == ({1: b"a"}, {"a"})
    assert loaded.messages() == [(1, Message(target_id="a"))]
    assert await store.runs.find("default", "r") == (run.key, "w")
    assert await store.runs.get(run.key) == (run.key, RunState.FromString(stored), {"team": "é"})


async def test_a_run_that_was_never_stored_is_nowhere(store):
    run = new_run()
    assert await load(store, run) is None
    assert await store.runs.find("default", "r") is None
    assert await store.runs.get(run.key) is None
    assert await store.runs.history(run.key, 0, 10) == []
    assert await store.runs.unsettled([run.key]) == set()
    assert await store.runs.short_endings([run.key]) == []
    run.committed(1)
    assert (await commit(store, run)).lost == {run.key}


async def test_a_stale_run_writes_nothing_and_the_rest_of_its_batch_goes_ahead(store):
    run, bystander = new_run("r"), new_run("bystander")
    fill(run, "first")
    await commit(store, run)
    stale, reader = await copy_of(store, run), await copy_of(store, run)
    run.change()
    await commit(store, run)
    before = await load(store, run, dedupe_keys={"second"})

    fill(stale, "second")
    stale.drop(1)
    stale.dequeue()
    assert (await commit(store, stale, bystander)).lost == {run.key}
    assert await load(store, run, dedupe_keys={"second"}) == before
    assert len(await store.runs.history(run.key, 0, 10)) == 1
    assert await store.runs.hook("default", "second") is None
    assert await load(store, bystander) is not None

    assert (await commit(store, reader)).lost == {run.key}
    assert (await commit(store, run)).lost == set()
    assert await load(store, run, dedupe_keys={"second"}) == before


async def test_an_id_is_taken_once_in_each_namespace(store):
    first, twin, abroad, late = new_run(), new_run(), new_run(namespace="other"), new_run()
    lost = (await commit(store, first, twin, abroad)).lost
    assert lost in ({first.key}, {twin.key})
    fill(late, "late")
    assert (await commit(store, late)).lost == {late.key}
    assert await store.runs.undelivered(inf) == []
    assert (await store.runs.find("other", "r")).key == abroad.key


@by_stored_size
async def test_a_load_has_the_first_the_due_and_the_wanted_items(store):
    run, last = new_run(), FEW_ITEMS + 10
    for step in range(-2, last + 1):
        run.put(Item(step=step, due={last: 50, last - 1: 51}.get(step, 0)))
    run.set_input(1, b"s" * SMALL_INPUT)
    run.set_input(2, b"L" * (SMALL_INPUT + 1))
    await commit(store, run)

    loaded = await load(store, run, due_before=50, steps={last - 2, last + 1})
    assert loaded.items.keys() == {*range(-2, FEW_ITEMS + 1), last - 2, last}
    assert loaded.inputs.keys() == {1}
    assert (await load(store, run, steps={2})).inputs.keys() == {1, 2}
    assert len((await load(store, run, whole=True)).items) == last + 3


async def test_an_item_keeps_its_input_until_it_is_dropped(store):
    run = new_run()
    fill(run, "a")
    await commit(store, run)
    run.put(Item(step=1, claim=7, worker="w1", since=3))
    await commit(store, run)
    assert (await load(store, run)).inputs == {1: b"a"}
    assert await store.runs.held_by("w1") == [(run.key, 1, 7, 3)]
    assert await store.runs.held_by("w2") == []
    run.drop(1)
    await commit(store, run)
    loaded = await load(store, run)
    assert (loaded.items, loaded.inputs, await store.runs.held_by("w1")) == ({}, {}, [])


@pytest.mark.parametrize(
    ("count", "size", "page"), [(PAGE_SIZE + 5, 1, PAGE_SIZE), (5, PAGE_BYTES // 2, 2)]
)
@by_stored_size
async def test_the_inbox_is_loaded_a_page_at_a_time(store, count, size, page):
    run = new_run()
    for _ in range(count):
        run.enqueue(sized(size))
    run.dequeue()
    await commit(store, run)
    run.dequeue()
    await commit(store, run)
    assert sorted((await load(store, run)).inbox) == list(range(3, 3 + page))
    assert sorted((await load(store, run, whole=True)).inbox) == list(range(3, count + 1))


@by_stored_size
async def test_history_is_read_in_pages_of_at_least_one_record(store):
    run = new_run()
    for number, size in enumerate([1, 1, HISTORY_PAGE_BYTES, 1]):
        run.append(Record(at=number, events=[sized(size)]))
        await commit(store, run)

    async def numbers(start, end):
        return [Record.FromString(row).at for row in await store.runs.history(run.key, start, end)]

    assert await numbers(0, 2) == [0, 1]
    assert await numbers(0, 2**31 - 1) == [0, 1, 2]
    assert await numbers(2, 4) == [2]
    assert await numbers(3, 9) == [3]
    assert await numbers(4, 9) == []


async def test_a_hook_token_has_one_open_owner(store):
    first, second = new_run("first"), new_run("second")
    first.change().hooks["t"] = 1, None
    await commit(store, first, second)
    second.change().hooks["t"] = 2, None
    refused = await commit(store, second)
    assert (refused.lost, refused.taken) == ({second.key}, {second.key: {"t": "first"}})
    assert await store.runs.hook("other", "t") is None

    first.change().hooks["t"] = 1, "expired"
    await commit(store, first)
    assert await store.runs.hook("default", "t") == (first.key, 1, "expired")
    await commit(store, second)
    first.change().hooks["t"] = 3, "was closed"
    await commit(store, first)
    assert await store.runs.hook("default", "t") == (second.key, 2, None)


async def test_a_batch_that_takes_a_token_twice_is_rejected_whole(store):
    runs = new_run("first"), new_run("second")
    for run in runs:
        run.change().hooks["t"] = 1, None
    with pytest.raises(Rejected):
        await commit(store, *runs)
    assert [await load(store, run) for run in runs] == [None, None]


async def test_queued_items_come_oldest_first_and_can_be_reserved(store):
    run = new_run()
    for step, (lane, since) in enumerate([("a", 30), ("a", 10), ("a", 20), ("b", 5), ("", 1)], 1):
        run.put(Item(step=step, lane=lane, since=since))
    await commit(store, run)

    async def steps(*lanes, reserve_for=0):
        return {row.step for row in await store.runs.queued(lanes, reserve_for)}

    assert await store.runs.queued([("b", 0, 9)], 0) == [("b", run.key, 4, 5)]
    assert await steps(("a", 0, 2), ("b", 0, 2)) == {2, 3, 4}
    assert await steps(("a", 20, 9)) == {1, 3}
    assert await steps(("a", 0, 2), reserve_for=600) == {2, 3}
    assert await steps(("a", 0, 2), reserve_for=600) == {1}
    assert await steps(("a", 0, 9)) == {1, 2, 3}
    run.put(run.items[2])
    await commit(store, run)
    assert await steps(("a", 0, 9), reserve_for=600) == {2}


async def test_due_items_come_earliest_first_within_their_span(store):
    run = new_run()
    for step, due in enumerate([30, 10, 20, 0, 40], 1):
        run.put(Item(step=step, due=due))
    await commit(store, run)
    assert await store.runs.due(0, 40, 9) == [(10, run.key, 2), (20, run.key, 3), (30, run.key, 1)]
    assert await store.runs.due(20, inf, 1) == [(20, run.key, 3)]


async def test_an_old_message_brings_its_whole_outbox(store):
    run = new_run()
    run.send(Message(target_id="a"))
    sent_at = (await commit(store, run)).now
    run.send(Message(target_id="b"))
    await commit(store, run)
    assert await store.runs.undelivered(sent_at) == []
    assert [row[1] for row in await store.runs.undelivered(sent_at + 1e-5)] == [1, 2]
    await store.runs.delivered([(run.key, 1), (run.key, 99)])
    rest = Message(target_id="b").SerializeToString()
    assert await store.runs.undelivered(inf) == [(run.key, 2, rest)]


@by_stored_size
async def test_only_short_endings_are_read_together(store):
    ended = {"status": STATUS_COMPLETED, "closed_at": 5}
    runs = short, _, long_record, long_header = [
        new_run(name, **({} if name == "open" else ended)) for name in ("a", "open", "b", "c")
    ]
    for run in runs:
        run.append(Record(events=[sized(SHORT_RECORD)]))
        run.append(Record(at=2))
    long_record.append(Record(events=[sized(SHORT_RECORD)]))
    long_header.state.cancel.message = "x" * SHORT_RECORD
    await commit(store, *runs)

    assert await store.runs.short_endings([run.key for run in runs]) == [
        (short.key, short.state.SerializeToString(), Record(at=2).SerializeToString())
    ]


async def test_search(store):
    await commit(store, above := new_run("parent", namespace="apart"))
    day, parent = 86_400, above.key
    runs = [
        new_run("a", created_at=1 * day, labels={"team": "x", "tier": "1"}),
        new_run("b", created_at=2 * day, labels={"team": "x"}, status=STATUS_FAILED),
        new_run("c", created_at=3 * day, workflow="other", parent=parent),
        new_run("d", created_at=4 * day, status=STATUS_BLOCKED),
        new_run("e", created_at=5 * day, status=STATUS_COMPLETED, namespace="abroad"),
    ]
    await commit(store, *runs)

    async def ids(parent=None, before=LAST_KEY, limit=9, **request):
        found = await store.runs.search("default", ListRequest(**request), parent, before, limit)
        return "".join(run.state.id for run in found)

    assert await ids() == "dcba"
    assert await ids(before=runs[3].key, limit=2) == "cb"
    assert await ids(statuses=[STATUS_FAILED, STATUS_BLOCKED]) == "db"
    assert await ids(workflow="w") == "dba"
    assert await ids(labels={"team": "x"}) == "ba"
    assert await ids(labels={"team": "x", "tier": "1"}) == "a"
    assert await ids(parent=parent) == "c"
    assert await ids(created_after=2 * day, created_before=3 * day) == "cb"
    assert await store.runs.blocked("default", ["w"]) == [runs[3].key]
    assert await store.runs.blocked("default", ["other"]) == []
    assert await store.runs.unsettled([run.key for run in runs]) == {
        run.key for run in runs if run.state.id in "acd"
    }

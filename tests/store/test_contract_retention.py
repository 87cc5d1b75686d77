from math import inf
from time import time

from retoma.v1.history_pb2 import STATUS_COMPLETED, Record
from retoma.v1.storage_pb2 import Message
from tests.support.rows import commit, load, new_run


def ended(run_id, closed_at, **header):
    return new_run(run_id, status=STATUS_COMPLETED, closed_at=closed_at, **header)


async def test_runs_expire_oldest_first_and_in_batches(store):
    runs = [ended("a", 30), ended("b", 10), ended("c", 20), ended("d", 50), new_run("open")]
    await commit(store, *runs)
    assert await store.retention.expire_runs(40, 2) == 2
    assert [run.state.id for run in runs if await load(store, run)] == ["a", "d", "open"]
    assert await store.retention.expire_runs(40, 2) == 1
    assert not await store.retention.delete(runs[-1].key)
    assert await store.runs.find("default", "a") is None
    assert not (await commit(store, new_run("a"))).lost


async def test_an_undelivered_message_keeps_its_sender_and_the_child_that_it_starts(store):
    parent = ended("parent", 10)
    parent.send(Message())
    child = ended("child", time() + 60, parent=parent.key)
    await commit(store, parent)
    await commit(store, child)
    assert await store.retention.expire_runs(inf, 10) == 0
    assert not await store.retention.delete(parent.key)
    assert not await store.retention.delete(child.key)
    await store.runs.delivered([(parent.key, 1)])
    assert await store.retention.expire_runs(inf, 10) == 2


async def test_old_generations_go_but_for_record_zero_and_a_page_stops_at_the_gap(store):
    run = new_run()
    for turn in range(10):
        run.append(Record(turn=turn))
    run.change().generations += [4, 8]
    await commit(store, run)
    assert await store.retention.trim_history(0, 3) == 0
    while await store.retention.trim_history(inf, 3) == 3:
        pass
    pages = [len(await store.runs.history(run.key, start, 10)) for start in range(10)]
    assert pages == [1, 0, 0, 0, 0, 0, 0, 0, 2, 1]
    assert await store.retention.trim_history(inf, 3) == 0


async def test_old_receipts_go(store):
    run = new_run()
    for key in "abc":
        run.remember(key)
    await commit(store, run)
    assert await store.retention.expire_dedupe_keys(0, 2) == 0
    assert [await store.retention.expire_dedupe_keys(inf, 2) for _ in range(2)] == [2, 1]
    assert not (await load(store, run, dedupe_keys=set("abc"))).dedupe_keys

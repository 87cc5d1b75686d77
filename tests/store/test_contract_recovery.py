"""Restarts, forks, labels and the lists of bulk operations, on every store."""

from time import time

from retoma.v1 import run_service_pb2 as service
from retoma.v1.history_pb2 import STATUS_FAILED
from retoma.v1.run_service_pb2 import BulkDescription, BulkRequest, ListRequest
from retoma_server.store.bulks import Progress
from retoma_server.store.keys import LAST_KEY
from tests.support.rows import commit, copy_of, load, new_run


def ended(run_id="r", **header):
    return new_run(run_id, status=STATUS_FAILED, closed_at=time(), **header)


def coming_from(source, run_id, replaces=0):
    run = new_run(run_id)
    run.change().source = source.key, replaces
    return run


async def test_of_a_restart_and_a_change_to_the_old_run_only_one_is_written(store):
    old = ended()
    old.remember("s:lasting")
    old.remember("k:own")
    await commit(store, old)
    stale, rivals = await copy_of(store, old), [coming_from(old, "r", old.version) for _ in "ab"]
    stale.change()
    lost = (await commit(store, stale, *rivals)).lost
    [new] = [run for run in rivals if run.key not in lost]
    assert stale.key in lost
    assert (await store.runs.find("default", "r")).key == new.key
    assert (await load(store, new, dedupe_keys={"s:lasting", "k:own"})).dedupe_keys == {"s:lasting"}
    listed = await store.runs.search("default", ListRequest(), None, LAST_KEY, 10)
    assert [run.key for run in listed] == [new.key]
    assert await store.retention.delete(old.key)
    assert (await store.runs.find("default", "r")).key == new.key


async def test_a_restart_that_is_lost_leaves_the_id_where_it_was(store):
    old, owner = ended(), new_run("owner")
    owner.change().hooks["token"] = 1, None
    await commit(store, old, owner)
    stale, clashing = coming_from(old, "r", old.version + 1), coming_from(old, "r", old.version)
    clashing.change().hooks["token"] = 1, None
    for run in (stale, clashing, coming_from(owner, "owner", owner.version)):
        assert (await commit(store, run)).lost == {run.key}
    assert (await store.runs.find("default", "r")).key == old.key
    assert not (await commit(store, old)).lost


async def test_a_fork_is_not_stored_without_its_source(store):
    await commit(store, source := ended())
    await store.retention.delete(source.key)
    assert (await commit(store, fork := coming_from(source, "fork"))).lost == {fork.key}


async def test_a_child_is_not_stored_without_its_parent(store):
    assert (await commit(store, child := new_run(parent=b"gone"))).lost == {child.key}


async def test_labels_change_only_with_their_run(store):
    await commit(store, run := new_run(labels={"a": "1", "b": "1"}))
    stale = await copy_of(store, run)
    run.change().relabelled, stale.change().relabelled = {"a": None, "c": ""}, {"b": "2"}
    await commit(store, run)
    await commit(store, stale)
    assert (await store.runs.get(run.key)).labels == {"b": "1", "c": ""}


async def test_a_run_is_counted_once_however_often_it_is_reported(store):
    bulks, runs = store.bulks, [ended(name) for name in "abc"]
    await commit(store, *runs, new_run("open"), ended("foreign", namespace="other"))
    request = BulkRequest(action=service.ACTION_DELETE, statuses=[STATUS_FAILED], reason="why")
    for _ in range(2):
        await bulks.add(
            b"id", "default", BulkDescription(request=request, phase=service.PHASE_RUNNING), 0
        )
    [taken], _ = await bulks.take_due(5, 60)
    assert (taken.described.request, taken.described.total) == (request, 3)
    assert (await bulks.take_due(5, 60))[0] == []
    keys = [it.key for it in await bulks.targets(b"id", b"", 10)]
    assert keys == sorted(run.key for run in runs)
    for _ in range(2):
        await bulks.advance(b"id", Progress(keys[1], 0, [keys[0]], [], {keys[1]: "no"}))
    [taken], _ = await bulks.take_due(5, 60)
    assert (taken.after, taken.described.done, taken.described.problems) == (keys[1], 1, ["no"])
    assert [it.key for it in await bulks.targets(b"id", b"", 10)] == keys[2:]
    await bulks.forget(time() + 1)
    await bulks.finish(b"id")
    assert (await bulks.get(b"id", "default")).phase == service.PHASE_FINISHED
    assert await bulks.get(b"id", "other") is None
    await bulks.forget(time() + 1)
    assert await bulks.newest("default", 5) == []

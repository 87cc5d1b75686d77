"""What both stores do with chunks."""

from math import inf

from retoma.v1.history_pb2 import STATUS_COMPLETED, Chunk, Payload
from retoma.v1.storage_pb2 import Chunks
from retoma_server.store.streams import PAGE_BYTES
from tests.support.rows import by_stored_size, commit, copy_of, new_run


def add(run, count, size=1):
    for _ in range(count):
        run.state.chunks += 1
        run.change().chunks.append(Chunk(offset=run.state.chunks, value=Payload(json="1" * size)))


async def offsets(store, run, after):
    batches = map(Chunks.FromString, await store.streams.read(run.key, after))
    return [[chunk.offset for chunk in batch.chunks] for batch in batches]


async def test_each_commit_is_one_batch_and_a_lost_commit_is_none(store):
    run, quiet = new_run(), new_run("quiet")
    add(run, 2)
    await commit(store, run, quiet)
    stale = await copy_of(store, run)
    add(run, 1)
    await commit(store, run)
    add(stale, 5)
    assert (await commit(store, stale)).lost == {run.key}

    assert await offsets(store, run, 0) == await offsets(store, run, 1) == [[1, 2], [3]]
    assert await offsets(store, run, 2) == [[3]]
    assert await offsets(store, run, 3) == await offsets(store, quiet, 0) == []
    assert await store.streams.ends([run.key, quiet.key, b"none"]) == {run.key: 3}


@by_stored_size
async def test_a_page_ends_with_the_batch_that_fills_it(store):
    run = new_run()
    for size in (1, PAGE_BYTES, 1):
        add(run, 1, size)
        await commit(store, run)

    assert await offsets(store, run, 0) == [[1], [2]]


async def test_chunks_go_with_their_run(store):
    run = new_run(status=STATUS_COMPLETED, closed_at=1)
    add(run, 1)
    await commit(store, run)

    assert await store.retention.expire_runs(inf, 10) == 1
    assert await offsets(store, run, 0) == []

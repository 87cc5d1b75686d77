"""What both stores do with the replies to updates."""

from math import inf

from retoma.v1.history_pb2 import STATUS_COMPLETED
from retoma.v1.run_service_pb2 import ReplyDescription
from retoma.v1.storage_pb2 import StoredReply
from retoma_server.core.replies import dedupe_key_of
from tests.support.rows import commit, copy_of, new_run


def add(run, number, key, until=0):
    reply = StoredReply(described=ReplyDescription(key=key), number=number, until=until)
    run.change().replies[number] = reply
    return reply.SerializeToString()


async def test_the_last_reply_of_a_number_or_a_key_is_found_and_a_lost_one_is_not(store):
    run = new_run()
    add(run, 1, "a")
    first = add(run, 2, "b")
    await commit(store, run)
    stale = await copy_of(store, run)
    rewritten, reused = add(run, 1, "a", until=5), add(run, 3, "b")
    await commit(store, run)
    add(stale, 4, "c")
    assert (await commit(store, stale)).lost == {run.key}

    by_key = [await store.replies.by_key(run.key, dedupe_key_of(key)) for key in "abc"]
    assert by_key == [rewritten, reused, None]
    assert await store.replies.by_number([(run.key, 2), (run.key, 4)]) == {(run.key, 2): first}


async def test_replies_go_with_their_run(store):
    run = new_run(status=STATUS_COMPLETED, closed_at=1)
    add(run, 1, "a")
    await commit(store, run)

    assert await store.retention.expire_runs(inf, 10) == 1
    assert await store.replies.by_key(run.key, dedupe_key_of("a")) is None
    assert await store.replies.by_number([(run.key, 1)]) == {(run.key, 1): None}

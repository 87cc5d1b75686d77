"""What both stores do with published events, and the waits for them."""

from time import time

from retoma.v1.history_pb2 import Event
from retoma.v1.storage_pb2 import Item, LookBack
from retoma_server.core import events
from retoma_server.store.events import NewEvent
from retoma_server.store.keys import new_key
from tests.support.rows import commit, new_run


async def publish(store, terms=(), *, namespace="default", name="paid", key=None):
    event = Event(name=name)
    new = NewEvent(new_key(time()), namespace, name, key, list(terms), event.SerializeToString())
    at = await store.events.add(new)
    return at and events.Published(new.id, at, event)


async def test_a_key_is_used_once_for_each_name_and_namespace(store):
    assert await publish(store, key="k")
    assert await publish(store, key="k") is None
    assert await publish(store, key="k", name="sent")
    assert await publish(store, key="k", namespace="other")
    assert all([await publish(store), await publish(store)])


async def test_the_first_event_has_all_terms_lies_in_the_span_and_is_unseen(store):
    run = new_run()
    await commit(store, run)
    await publish(store, [1, -2], namespace="other")
    await publish(store, [1, -2], name="sent")
    partly, whole, later = [await publish(store, terms) for terms in ([1], [1, -2], [-2, 1, 3])]

    async def first(**look):
        look = LookBack(name="paid", receipt="e:", **look)
        return await store.events.first("default", run.key, look)

    assert await first() == await first(terms=[1]) == partly
    assert await first(terms=[1, -2]) == await first(since=whole.at, until=whole.at) == whole
    assert await first(terms=[3], until=whole.at) is None
    run.remember("e:" + whole.id.hex())
    await commit(store, run)
    assert await first(terms=[1, -2]) == await first(since=whole.at) == later


async def test_waits_are_listed_by_shape_and_paged_by_lane(store):
    def lane(name, **fields):
        return events.lane_of(events.topic_of("default", name), sorted(fields), fields)

    run, crowded = new_run(), lane("paid", id="1")
    others = [lane("paid", id="2"), lane("paid", id="1", é="2"), lane("paid"), lane("sent", x="1")]
    for step, name in enumerate([crowded] * 3 + others, 1):
        run.put(Item(step=step, lane=name, since=5 if step > 1 else 6))
    await commit(store, run)

    shapes = await store.events.shapes(events.topic_of("default", "paid"))
    assert sorted(map(events.paths_of, shapes)) == [[], ["id"], ["id", "é"]]
    assert await store.events.shapes(events.topic_of("other", "paid")) == []
    [head] = await store.events.waits(crowded, None, 1)
    assert [wait.step for wait in [head, *await store.events.waits(crowded, head, 9)]] == [2, 3, 1]


async def test_an_event_is_kept_until_it_is_spread_and_old(store):
    done, left = await publish(store), await publish(store, key="k")
    await store.events.fan_out(done.id)
    assert await store.events.not_fanned_out(done.at - 60) == []
    assert await store.events.not_fanned_out(left.at + 60) == [("default", left)]
    assert await store.events.forget(done.at - 60, 9) == 0
    assert await store.events.forget(left.at + 60, 9) == 1
    await store.events.fan_out(left.id)
    assert await store.events.forget(left.at + 60, 9) == 1
    assert await publish(store, key="k")

"""What both stores do with reactions and webhooks."""

from math import inf
from time import time

from retoma.v1.history_pb2 import Event
from retoma.v1.triggers_pb2 import REACTION_STATE_DONE, REACTION_STATE_PENDING
from retoma_server.store.events import NewEvent
from retoma_server.store.keys import new_key
from retoma_server.store.reactions import NewReaction, Subject
from retoma_server.store.webhooks import WebhookRow
from tests.support.rows import commit, copy_of, load, new_run

SUBJECT = Subject("default", "w", "r")


async def publish(store, *delays, key=None, triggers=None):
    """Store an event with a reaction for each delay, and return it unless it is refused."""
    reactions = [
        NewReaction(new_key(time()), "w", "r", REACTION_STATE_PENDING, it, b"plan") for it in delays
    ]
    body = Event(name="paid").SerializeToString()
    new = NewEvent(new_key(time()), "default", "paid", key, [], body, {}, reactions, triggers)
    return new if await store.events.add(new) else None


async def test_reactions_are_stored_with_their_event_or_not_at_all(store):
    await store.members.define("default", {("workflow", "w"): b"a"})  # as a server of 0.1.0 does
    await store.members.define("default", {("workflow", "w"): b"a"}, {("workflow", "w"): 5})
    await store.members.define("other", {("workflow", "w"): b"a"}, {("workflow", "w"): 6})
    first = await publish(store, 9, 1, key="k", triggers=5)
    assert await publish(store, 1, key="k", triggers=5) is None
    assert [await publish(store, 1, triggers=0), await publish(store, triggers=0)] == [None, None]
    await store.members.define("default", {("workflow", "w"): b"b"})
    second = await publish(store, 5, triggers=0)
    rows = await store.reactions.pending(SUBJECT, 9)
    assert [row.id for row in rows] == [it.id for it in (*first.reactions, *second.reactions)]
    assert await store.reactions.of_events([first.id]) == rows[:2]
    assert await store.reactions.soonest(1) == [(rows[1].at + 1, SUBJECT)]
    await store.reactions.postpone(SUBJECT, rows[1].number, 7.0)
    assert [row.due for row in await store.reactions.pending(SUBJECT, 9)] == [7, 7, rows[2].due]
    newest = await store.events.newest("default", "paid", (inf, b""), 9)
    assert {it.published.id for it in newest} == {first.id, second.id}
    assert newest[0].published == await store.events.get(newest[0].published.id)


async def test_a_reaction_is_settled_once_by_a_commit_or_a_skip(store):
    event = await publish(store, 1, 1, 1)
    start, cancel, skipped = (it.id for it in event.reactions)

    async def acts(run, reaction):
        run.change().reactions = (reaction,)
        return run.key not in (await commit(store, run)).lost

    assert await store.reactions.skip(skipped, b"why")
    assert not await acts(new_run("r"), skipped)
    await commit(store, new_run("taken"))
    assert not await acts(new_run("taken"), start)
    assert await acts(run := new_run("r"), start)
    assert not await acts(late := new_run("again"), start)
    assert await load(store, late) is None
    assert await acts(run, cancel)
    assert not await acts(await copy_of(store, run), cancel)
    assert (await load(store, run)).version == run.version
    assert not await store.reactions.skip(start, b"why")
    rows = await store.reactions.of_events([event.id])
    assert [row.state == REACTION_STATE_DONE for row in rows] == [True, True, False]
    assert [row.body for row in rows] == [b"plan", b"plan", b"why"]


async def test_an_event_is_kept_while_a_reaction_is_pending_and_then_goes_with_it(store):
    event = await publish(store, 1)
    await store.events.fan_out(event.id)
    assert await store.events.forget(time() + 60, 9) == 0
    await store.reactions.skip(event.reactions[0].id, b"why")
    assert await store.events.forget(time() + 60, 9) == 1
    assert await store.reactions.of_events([event.id]) == []


async def test_a_webhook_is_written_only_over_the_version_that_was_read(store):
    first, webhooks = WebhookRow("default", "b", b"1", b"body"), store.webhooks
    assert [await webhooks.put(first, None), await webhooks.put(first, None)] == [True, False]
    second = first._replace(version=b"2", body=b"new")
    assert [await webhooks.put(second, b"1"), await webhooks.put(first, b"1")] == [True, False]
    await webhooks.put(other := first._replace(id="a"), None)
    await webhooks.put(first._replace(namespace="other"), None)
    assert await webhooks.all("default") == [other, second]
    await webhooks.delete("default", "b")
    assert await webhooks.get("default", "b") is None
    assert await webhooks.get("other", "b")

"""Both stores refuse the same text, and a refusal stores nothing."""

import pytest

from retoma.v1.run_service_pb2 import ListRequest
from retoma.v1.storage_pb2 import Item
from retoma_server.store.errors import Rejected
from retoma_server.store.keys import LAST_KEY
from tests.support.rows import commit, load, new_run

SPOILERS = {
    "id": lambda run: setattr(run.state, "id", "a\0"),
    "build": lambda run: setattr(run.state, "build", "a\0"),
    "label": lambda run: setattr(run, "labels", {"a": "\0"}),
    "lane": lambda run: run.put(Item(step=1, lane="a\0")),
    "receipt": lambda run: run.remember("a\0"),
    "surrogate": lambda run: run.remember("a\ud800"),
    "ending": lambda run: run.change().hooks.update(token=(1, "user left\0")),
}


@pytest.mark.parametrize("where", SPOILERS)
@pytest.mark.parametrize("store", ["memory", "postgres"], indirect=True)  # these are not hashed
async def test_a_commit_with_unstorable_text_is_refused_whole(store, where):
    good, bad = new_run("good"), new_run("bad")
    SPOILERS[where](bad)
    with pytest.raises(Rejected):
        await commit(store, good, bad)
    assert (await load(store, good), await load(store, bad)) == (None, None)


async def test_other_calls_with_unstorable_text_are_refused(store):
    calls = [
        lambda: store.runs.find("default", "a\0"),
        lambda: store.runs.hook("default", "a\0"),
        lambda: store.runs.search("default", ListRequest(workflow="a\0"), None, LAST_KEY, 1),
        lambda: store.members.define("default", {("workflow", "a\0"): b""}),
        lambda: store.schedules.get("default", "a\0"),
        lambda: store.query_relay.post("a\0", "lane", b""),
    ]
    for call in calls:
        with pytest.raises(Rejected):
            await call()

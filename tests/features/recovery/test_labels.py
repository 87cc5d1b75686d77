"""A run's code can change its labels, and label its children."""

import pytest

from retoma import RetomaError, RunFailed, continue_as_new, set_labels, workflow
from tests.features.recovery.app import approve, chain, do, failed
from tests.support.waiting import until_explained


@workflow
async def labelling(is_new: bool) -> None:
    if is_new:
        set_labels({"order": await do("a-1"), "stage": "new", "draft": None})
        await approve.receive()
        continue_as_new(False)
    set_labels({"stage": None})
    await chain.options(labels={"kind": "child"})(["b"])


@workflow
async def greedy(labels: dict) -> None:
    set_labels(labels)


async def ids(client, **labels):
    return [run.id async for run in client.runs(labels=labels)]


async def test_labels_are_set_removed_and_found(client):
    run = await client.start(labelling, True, labels={"team": "x", "draft": "yes"})
    await until_explained(run, "signal")
    assert (await run.describe()).labels == {"team": "x", "order": "A-1", "stage": "new"}
    assert (await ids(client, order="A-1"), await ids(client, draft="yes")) == ([run.id], [])
    await run.signal(approve, "go")
    await run.result()
    assert (await run.describe()).labels == {"team": "x", "order": "A-1"}
    assert await ids(client, kind="child") == [it.id async for it in client.runs(parent=run.id)]


async def test_a_retry_ends_with_the_same_labels(env):
    run = await failed(env.client, labelling, True, at="b", signal=(approve, "go"))
    await run.retry()
    await run.result()
    assert (await run.describe()).labels == {"order": "A-1"}


async def test_a_workflow_s_labels_join_its_caller_s(env):
    run = await env.client.start(chain.options(labels={"a": "1", "b": "1"}), [], labels={"b": "2"})
    assert (await run.describe()).labels == {"a": "1", "b": "2"}


@pytest.mark.parametrize(
    ("labels", "said"),
    [
        ({"n": 7}, "label 'n'"),
        ({"": "x"}, "a label's name"),
        ({str(n): "" for n in range(99)}, "limit"),
    ],
)
async def test_labels_that_a_caller_could_not_give_are_refused(env, labels, said):
    with pytest.raises(RunFailed, match=said):
        await env.client.execute(greedy, labels)


def test_it_is_for_workflow_code():
    with pytest.raises(RetomaError, match="set_labels"):
        set_labels({"a": "b"})

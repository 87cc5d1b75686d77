"""Exception groups keep their members, and the strictest member decides about a retry."""

import asyncio

import pytest

from retoma import (
    ActivityError,
    FatalError,
    Retry,
    RetryableError,
    RunFailed,
    activity,
    activity_info,
    workflow,
)
from retoma._payloads.failures import failure_of


async def raising(error):
    raise error


async def in_a_group(*errors):
    async with asyncio.TaskGroup() as group:
        for error in errors:
            group.create_task(raising(error))


async def failure(cluster, body, **retry):
    """Run `body` as an activity. Returns its attempts, and the error that its run ends with."""
    attempts = []

    @activity(retry=Retry(attempts=3, first_delay=0, **retry))
    async def work() -> None:
        attempts.append(activity_info().attempt)
        await body()

    @workflow
    async def flow() -> None:
        await work()

    await cluster.worker(flow, work)
    with pytest.raises(RunFailed) as caught:
        await cluster.client.execute(flow)
    return attempts, caught.value


async def test_a_fatal_error_in_a_group_is_tried_once(served):
    attempts, error = await failure(served, lambda: in_a_group(FatalError("no", details=[1])))
    assert (attempts, error.type, error.details) == ([1], "FatalError", [1])


async def test_a_class_that_the_policy_calls_fatal_is_found_at_any_depth(served):
    def nested():
        return in_a_group(OSError("first"), ExceptionGroup("inner", [KeyError("second")]))

    attempts, error = await failure(served, nested, fatal=[LookupError])
    assert attempts == [1]
    assert [it.type for it in error.exceptions] == ["KeyError", "OSError"]


async def test_nothing_in_a_group_is_lost(served):
    def three():
        return in_a_group(OSError("disk"), RetryableError("busy", details=7), ValueError("odd"))

    attempts, error = await failure(served, three)
    assert attempts == [1, 2, 3]
    assert all(word in error.message for word in ("disk", "busy", "odd"))
    assert [(it.type, it.message, it.details) for it in error.exceptions] == [
        ("OSError", "disk", None),
        ("RetryableError", "busy", 7),
        ("ValueError", "odd", None),
    ]


async def test_a_workflows_own_group_keeps_its_members(app):
    @activity
    async def refuse(why: str) -> None:
        raise FatalError(why)

    @workflow
    async def flow() -> None:
        found = await asyncio.gather(refuse("a"), refuse("b"), return_exceptions=True)
        assert all(isinstance(each, ActivityError) for each in found)
        raise ExceptionGroup("both", found)

    await app.worker(flow, refuse)
    with pytest.raises(RunFailed) as caught:
        await app.client.execute(flow)
    assert [it.message for it in caught.value.exceptions] == ["a", "b"]


def test_a_huge_group_is_counted_and_bounded():
    described = failure_of(ExceptionGroup("many", [OSError("x" * 5000) for _ in range(3000)]))
    assert len(described.exceptions) == 1000 and described.ByteSize() < 1_000_000

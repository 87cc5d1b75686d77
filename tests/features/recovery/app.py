"""A provider that can be down, and remembers every request with its idempotency key."""

import asyncio
import re

import pytest

from retoma import (
    ActivityError,
    DeadlineExceeded,
    InvalidArgument,
    Retry,
    RunFailed,
    Signal,
    activity,
    activity_info,
    sleep,
    workflow,
)

approve = Signal("approve", str)


class World:
    def reset(self):
        self.down, self.hanging, self.requests, self.done = set(), set(), [], []

    def keys_of(self, name):
        return {key for asked, key in self.requests if asked == name}


world = World()


@activity(retry=Retry(attempts=1))
async def do(name: str) -> str:
    world.requests.append((name, activity_info().idempotency_key))
    if name in world.down:
        raise ConnectionError(f"{name} is down")
    if name in world.hanging:
        await asyncio.Event().wait()
    world.done.append(name)
    return name.upper()


@workflow
async def chain(names: list[str]) -> list[str]:
    return [await do(name) for name in names]


@workflow
async def waiter(note: str = "") -> str:
    return note + await approve.receive()


async def failed(client, flow, *args, at, **options):
    """Start a run while `at` is down, and return it once it has failed and `at` is up."""
    world.down.update(at)
    run = await client.start(flow, *args, **options)
    with pytest.raises((RunFailed, DeadlineExceeded)):
        await run.result()
    world.down.clear()
    return run


async def outcome(env, run, after=0):
    """The run's result once nothing more happens, or else its status."""
    await env.settle()
    await env.advance(after)
    described = await run.describe()
    return described.result if described.status == "completed" else described.status


async def retry_in_vain(run, down, **options):
    world.down.add(down)
    await run.retry(**options)
    with pytest.raises(RunFailed):
        await run.result()
    world.down.clear()


async def retry_as_advised(run):
    with pytest.raises(InvalidArgument) as refusal:
        await run.retry()
    await run.retry(step=int(re.search(r"step=(\d+)$", str(refusal.value))[1]))


async def charge_or_release(*more):
    try:
        return await do("charge")
    except ActivityError:
        for name in ("release", *more):
            await do(name)
        raise


@workflow
async def later(name: str) -> str:
    await sleep(60)
    return await do(name)

"""A provider that can be down, and remembers every request with its idempotency key."""

import asyncio

import pytest

from retoma import DeadlineExceeded, Retry, RunFailed, Signal, activity, activity_info, workflow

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

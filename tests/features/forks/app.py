"""A world in which chosen steps fail, and which remembers what was done."""

import asyncio

from retoma import FatalError, Retry, Signal, activity, activity_info, workflow

go = Signal("go", str)


class World:
    done: list[str]
    broken: set[str]
    # The provider's view: the keys of all requests.
    keys: list[str]

    def reset(self):
        self.done, self.broken, self.keys = [], set(), []

    def mend(self):
        self.done.clear()
        self.broken.clear()


world = World()


@activity
async def do(name: str) -> str:
    world.done.append(name)
    if name in world.broken:
        raise FatalError(f"{name} is broken")
    return name.upper()


@activity(retry=Retry(attempts=1))
async def pay(reference: str) -> int:
    """The payment goes through. While it is broken, its answer never comes."""
    world.keys.append(activity_info().idempotency_key)
    if "pay" in world.broken:
        await asyncio.Event().wait()
    return len(set(world.keys))


@workflow
async def chain(names: list[str]) -> list[str]:
    return [await do(name) for name in names]


@workflow
async def listener() -> str:
    heard = await go.receive()
    await go.receive()
    return heard

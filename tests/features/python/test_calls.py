"""A call reaches a decorator, an object and a limiter as it would in plain Python."""

import asyncio
import functools

import anyio
import pytest

from retoma import activity, workflow
from tests.features.deploys.deploying import why_blocked
from tests.support.waiting import until_explained


def honours_dry_run(fn):
    @functools.wraps(fn)
    async def wrapper(*args, **kwargs):
        return "skipped" if kwargs.get("dry_run") else await fn(*args, **kwargs)

    return wrapper


@activity
@honours_dry_run
async def wipe(table: str, dry_run: bool = False) -> str:
    return "wiped"


async def test_a_decorator_sees_a_keyword_as_a_keyword(served):
    @workflow
    async def tidy() -> str:
        return await wipe("users", dry_run=True)

    await served.worker(tidy, wipe)
    assert await served.client.execute(tidy) == await wipe("users", dry_run=True)


class Gateway:
    @activity
    async def charge(self) -> str:
        return type(self).__name__


class Live(Gateway): ...


class Sandbox(Gateway): ...


@pytest.mark.parametrize("on", ["class", "object"])
async def test_a_method_does_not_run_on_a_sibling_class(served, on):
    target = Sandbox if on == "class" else Sandbox()

    @workflow
    async def trial() -> str:
        return await target.charge()

    await served.worker(trial)
    await served.worker(Live())
    assert "Sandbox.charge" in await why_blocked(await served.client.start(trial))


async def test_a_shared_capacity_limiter_leaves_no_run_hanging(served):
    limiter = anyio.CapacityLimiter(1)

    @workflow
    async def limited() -> None:
        async with limiter:
            await asyncio.sleep(3600)

    await served.worker(limited)
    await until_explained(await served.client.start(limited), "a timer")
    assert "CapacityLimiter" in await why_blocked(await served.client.start(limited))

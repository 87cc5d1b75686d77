"""Waiting on a condition, never for a time."""

import asyncio
import inspect
from time import monotonic

from retoma import RunNotFound


async def until(check, *, timeout=30.0, pause=0.01):
    """The first true value of `check()`, which may be async."""
    end = monotonic() + timeout
    while True:
        value = check()
        if value := (await value if inspect.isawaitable(value) else value):
            return value
        assert monotonic() < end, f"still false after {timeout}s: {inspect.getsource(check)}"
        await asyncio.sleep(pause)


async def exists(run):
    try:
        return await run.describe()
    except RunNotFound:
        return None


async def until_described(run, check, **options):
    """The first description of `run` for which `check` holds."""

    async def described():
        description = await run.describe()
        return description if check(description) else None

    return await until(described, **options)


async def until_status(run, status, **options):
    return await until_described(run, lambda it: it.status == status, **options)


async def until_explained(run, text, **options):
    """Wait until the sentence on what the run is doing has `text` in it."""
    return await until_described(run, lambda it: text in it.explanation, **options)

"""Work that kills its worker, and work that does not."""

import asyncio
import os

from retoma import Retry, activity, workflow

TWICE = Retry(attempts=2, first_delay=0)


def die():
    if not os.environ.get("MENDED"):
        os._exit(1)


@activity(retry=TWICE)
async def crash() -> None:
    await asyncio.sleep(0.1)
    die()


@activity(retry=TWICE)
async def work(number: int) -> int:
    await asyncio.sleep(0.6)
    return number


@workflow
async def crashing() -> None:
    await crash()


@workflow
async def working(number: int) -> int:
    return await work(number)


@workflow
async def fatal_at_once() -> str:
    die()
    return "mended"


@workflow
async def fatal_later() -> str:
    await work(0)
    die()
    return "mended"

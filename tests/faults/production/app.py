"""What the workers in processes of their own run."""

import asyncio
import os
import time
from contextlib import suppress

from retoma import ActivityError, Retry, activity, activity_info, sleep, workflow
from tests.faults.chaos import ledger


@activity
async def note(number: int, step: str) -> int:
    ledger.write(number, step)
    return os.getpid()


@workflow
async def noting(number: int) -> int:
    return await note(number, "note")


@activity(retry=Retry(attempts=None))
async def wait_for_file(path: str) -> int:
    ledger.write(0, "wait")
    while not os.path.exists(path):  # noqa: ASYNC110, ASYNC240
        await asyncio.sleep(0.02)
    return os.getpid()


@workflow
async def two_steps(path: str) -> list[int]:
    return [await wait_for_file(path), await note(0, "after")]


@activity(timeout=0.5, retry=Retry(attempts=1))
async def hog(path: str) -> int:
    while not os.path.exists(path):  # noqa: ASYNC240
        time.sleep(0.02)  # noqa: ASYNC251
    return activity_info().attempt


@workflow
async def hogging(path: str) -> str:
    try:
        return f"returned {await hog(path)}"
    except ActivityError as error:
        return error.type


@workflow
async def spinning() -> None:
    while True:
        pass


@workflow
async def swallowing() -> None:
    while True:
        with suppress(BaseException):
            await sleep(-1)

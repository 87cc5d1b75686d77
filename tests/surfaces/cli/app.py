"""The app that the command line is tested with."""

import asyncio
import os
import time
from pathlib import Path
from typing import Any

from retoma import Query, Retry, Signal, activity, activity_info, sleep, workflow


@activity
async def mirror(value: Any) -> Any:
    return value


@workflow
async def echo(value: Any) -> Any:
    return await mirror(value)


@activity
async def hold(folder: str, block: bool) -> str:
    """Marks its start, and ends once the test has made the file `go`."""
    Path(folder, "started").touch()  # noqa: ASYNC240
    while not Path(folder, "go").exists():  # noqa: ASYNC240
        if block:
            time.sleep(0.02)  # noqa: ASYNC251
        else:
            await asyncio.sleep(0.02)
    return "released"


@workflow
async def held(folder: str, block: bool = False) -> str:
    return await hold(folder, block)


answer = Signal("answer", int)
total = Query("total", int)


@workflow(signals=[answer])
async def asks() -> int:
    total.on(lambda: 2**70)
    return await answer.receive(timeout="2 days", prompt="How many?") or 0


@activity(retry=Retry(attempts=2, first_delay=0.01))
async def refuse(message: str) -> None:
    raise ValueError(message)


@workflow
async def fails(message: str) -> None:
    await mirror(1)
    await refuse(message)


@workflow
async def leaf() -> None:
    await sleep("1 day")


@workflow
async def branch() -> None:
    await leaf.options(id="leaf", deadline="1h")()


@workflow
async def trunk() -> None:
    await branch.options(id="branch")()


@workflow
async def long(steps: int) -> None:
    await asyncio.gather(*(mirror(step) for step in range(steps)))


@workflow(pinned=True)
async def pinned() -> int:
    return await answer.receive() or 0


@activity(retry=Retry(first_delay=0.01))
async def crash_once() -> int:
    if activity_info().attempt == 1:
        os._exit(9)
    return activity_info().attempt


@workflow
async def crashes() -> int:
    return await crash_once()

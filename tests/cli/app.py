"""The app that the command line is tested with."""

import asyncio
import time
from pathlib import Path
from typing import Any

from retoma import activity, workflow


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

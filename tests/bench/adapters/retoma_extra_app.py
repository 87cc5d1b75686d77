"""Workflows that the usual worker does not serve, and workers for them that a workload starts."""

import asyncio
import sys
from collections import Counter
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from retoma import Signal, activity, emit, now, workflow

from .. import probe

resume = Signal("resume", int)
_seen = Counter()


@activity
async def count_on(number: int) -> int:
    return number + 1


@workflow
async def ping() -> int:
    return await count_on(0)


@workflow(signals=[resume])
async def long_history(steps: int, window: int) -> tuple[int, list[float], list[float]]:
    """Returns its count plus the signal, and the seconds that its first and last steps took."""
    number, timed = 0, []
    for step in range(steps):
        began = now() if step < window or step >= steps - window else None
        number = await count_on(number)
        if began:
            timed.append((now() - began).total_seconds())
    await emit("waiting")
    return number + await resume.receive(), timed[:window], timed[window:]


@activity(timeout=probe.HANG_SECONDS)
async def hang_together(leaf: str, width: int) -> None:
    """Only the last to start and the last to stop tell the probe: a burst would overflow it."""

    def note(event):
        _seen[leaf, event] += 1
        if _seen[leaf, event] == width:
            probe.tell(leaf, event)

    note("started")
    try:
        await asyncio.sleep(probe.HANG_SECONDS)
    except asyncio.CancelledError:
        note("cancelled")
        raise


@workflow
async def branch(leaf: str, width: int) -> None:
    await hang_together(leaf, width)


@workflow
async def tree(leaf: str, width: int) -> None:
    await asyncio.gather(*(branch(leaf, width) for _ in range(width)))


@asynccontextmanager
async def fresh_worker(trial, *flags, app=__name__, client=None, address=None):
    """A process that has joined and served one short run. It shares the client's process group."""
    program, address = Path(sys.executable).with_name("retoma"), address or trial.target.address
    command = [program, "worker", *{__name__, app}, "--address", address, *flags]
    process = await asyncio.create_subprocess_exec(*command)
    try:
        await (client or trial.adapter.client).execute(ping)
        yield process
    finally:
        with suppress(ProcessLookupError):
            process.terminate()
        await process.wait()

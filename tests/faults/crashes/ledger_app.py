"""An app for real worker processes. Its activities write what they do to a file."""

import asyncio
import os
from pathlib import Path

from retoma import Retry, Signal, activity, activity_info, heartbeat, sleep, workflow

approve = Signal("approve")
number = Signal("number", int)


def write(name):
    info = activity_info()
    with open(os.environ["LEDGER"], "a") as ledger:
        print(info.run_id, name, info.attempt, info.idempotency_key, file=ledger)


def is_open(gate):
    return Path(os.environ["LEDGER"]).with_name(gate).exists()


@activity
def act(name: str) -> str:
    write(name)
    return name


@activity
async def gated(name: str) -> list:
    """Goes on once there is a file called `name` beside the ledger."""
    write(name)
    heartbeat(f"attempt {activity_info().attempt} was here")
    while not is_open(name):  # noqa: ASYNC110
        await asyncio.sleep(0.01)
    return [name, activity_info().progress]


@workflow
async def refund() -> str:
    try:
        await act("propose")
        if not await approve.receive(timeout="2 days"):
            return "closed"
        return await act("pay")
    finally:
        await act("clean")


@workflow
async def interrupted(at_most_once: bool) -> list:
    await act("before")
    return await gated.options(retry=Retry(attempts=1 if at_most_once else 5))("during")


@workflow
async def branches() -> list[str]:
    async def branch(letter):
        return [(await gated(f"{letter}{depth}"))[0] for depth in (1, 2)]

    return [name for names in await asyncio.gather(*map(branch, "abc")) for name in names]


@workflow
async def nap(seconds: float) -> str:
    await sleep(seconds)
    return await act("woke")


@workflow
async def collect() -> list[int]:
    numbers = []
    while (received := await number.receive()) >= 0:
        numbers.append(received)
    return numbers

"""Orders that use activities, timers, signals, children and continue_as_new, and pay once."""

import asyncio
from hashlib import shake_128

from pydantic import BaseModel

from retoma import (
    Concurrency,
    Retry,
    Signal,
    activity,
    activity_info,
    continue_as_new,
    sleep,
    workflow,
)
from tests.faults.chaos import ledger

TIMER = 0.5
NOTES = [0, 1, 2]
_LOG_LINES = {"reserve": 2, "pay": 4, "confirm": 5}

note = Signal("note", int)


class Done(BaseModel):
    # For each stage, in order: its steps' receipts.
    stages: list[dict[str, str]] = []
    notes: list[int] = []


def way_of(number: int) -> str:
    return ("timer", "signals", "child", "parallel", "continue")[number % 5]


@activity(retry=Retry(attempts=None))
async def work(number: int, step: str, log: list[str]) -> str:
    if log != log_of(number, len(log)):
        return "another input"
    receipt = ledger.write(number, step)
    await asyncio.sleep(number * 7 % 11 / 20)  # long enough for faults to catch many midway
    return receipt


limited = work.options(limits=[Concurrency("shared", 40)], priority=2)


def log_of(number: int, length: int) -> list[str]:
    return [shake_128(b"%d %d" % (number, line)).hexdigest(1500) for line in range(length)]


async def stage(number: int, *steps: str) -> dict[str, str]:
    """Some orders pass a log that grows with each stage, and some work under a limit."""
    log = log_of(number, _LOG_LINES.get(steps[0], 3) if number % 3 == 0 else 0)
    do = limited if number % 4 == 0 else work
    receipts = await asyncio.gather(*(do(number, step, log) for step in steps))
    return dict(zip(steps, receipts, strict=True))


@workflow
async def inspection(number: int) -> dict[str, str]:
    return await stage(number, "inspect")


@workflow(signals=[note])
async def order(number: int, done: Done) -> Done:
    if not done.stages:
        done.stages.append(await stage(number, "reserve"))
        match way_of(number):
            case "timer":
                await sleep(TIMER)
            case "signals":
                done.notes = [await note.receive() for _ in NOTES]
            case "child":
                done.stages.append(await inspection(number))
            case "parallel":
                done.stages.append(await stage(number, "pick", "pack", "label"))
            case "continue":
                continue_as_new(number, done)
    done.stages.append(await stage(number, "pay"))
    done.stages.append(await stage(number, "confirm"))
    return done


@activity
async def hold(number: int) -> None:
    """The first attempt never ends, so its worker is sure to be holding it."""
    ledger.write(number, "hold")
    if activity_info().attempt == 1:
        await asyncio.Event().wait()


@workflow
async def held(number: int) -> None:
    await hold(number)

"""Workflows for the HTTP and console tests."""

import asyncio
from typing import Any

from pydantic import BaseModel

from retoma import (
    FatalError,
    Query,
    Retry,
    Signal,
    activity,
    activity_info,
    emit,
    remaining,
    sleep,
    wait_for_event,
    workflow,
)


class Decision(BaseModel):
    approved: bool
    comment: str | None = None


class Count(BaseModel):
    units: int


approve = Signal("approve", Decision)
counted = Signal("counted", Count)
seen = Query("seen", list[int])

QUICKLY = Retry(first_delay=0.01)


@activity(retry=QUICKLY)
async def propose_refund(order: str) -> int:
    if activity_info().attempt == 1:
        raise ConnectionError("the model is busy")
    return 4200


@activity
async def issue_refund(order: str, cents: int) -> str:
    return f"refunded {cents}"


@workflow(signals=[approve])
async def refund(order: str) -> str:
    cents = await propose_refund(order)
    hook = approve.hook(f"refund:{order}", prompt=f"Refund 42.00 EUR for {order}?", expires="2d")
    decision = await hook.receive()
    if decision is None or not decision.approved:
        return f"closed: {decision and decision.comment}"
    return await issue_refund(order, cents)


@workflow
async def echo(value: Any) -> Any:
    return value


@workflow(signals=[counted])
async def tally(how_many: int) -> list[int]:
    units: list[int] = []
    seen.on(lambda: units)
    while len(units) < how_many:
        units.append((await counted.receive()).units)
    return units


@workflow
async def budget() -> float | None:
    return remaining()


@workflow
async def naps() -> None:
    await sleep("1h")


@workflow
async def listens() -> Count | None:
    return await wait_for_event(counted, match={"units": 7})


@activity
async def refuse(why: str) -> None:
    raise FatalError(why, details={"why": why})


@workflow
async def fails(why: str) -> None:
    await issue_refund("first", 1)
    await refuse(why)


@workflow
async def fans_out(count: int) -> None:
    await asyncio.gather(*(sleep(0.001) for _ in range(count)))


@activity(retry=QUICKLY)
async def answer() -> None:
    if activity_info().attempt == 1:
        await emit("Half an ans")
        raise ConnectionError("cut off")
    await emit("A <b>whole</b> answer")


@workflow(signals=[counted])
async def talks() -> int:
    await answer()
    units = (await counted.receive()).units
    await emit({"units": units}, stream="usage")
    return units

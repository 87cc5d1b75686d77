"""The workflows that the tests of `retoma.testing` run."""

import asyncio

from pydantic import BaseModel

from retoma import Retry, Signal, activity, deadline, now, resource, sleep, workflow


class Decision(BaseModel):
    approved: bool


approve = Signal("approve", Decision)


@resource
async def bank():
    yield "the real bank"


@activity(retry=Retry(attempts=3, first_delay="1h", max_delay="1d", jitter=False))
async def pay(decision: Decision) -> int:
    raise ConnectionError(f"{bank.get()} is closed")


@workflow(signals=[approve])
async def refund() -> str:
    decision = await approve.receive(timeout="2 days")
    return "expired" if decision is None else f"paid {await pay(decision)}"


@workflow
async def ask() -> str:
    hook = approve.hook("question", expires="1 day", allow=["ana"])
    return hook.sender.name if await hook.receive() else "expired"


@workflow
async def nap(hours: float) -> float:
    began = now()
    await sleep(hours * 3600)
    return (now() - began).total_seconds() / 3600


@workflow
async def naps() -> list[float]:
    async with deadline("10h"):
        return await asyncio.gather(nap(3), nap(1), nap(2))

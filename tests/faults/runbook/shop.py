"""Orders that ask a model, wait for approval and pay. Variables and files say what is wrong."""

import asyncio
import os
from pathlib import Path

from retoma import Retry, Signal, activity, workflow
from tests.faults.chaos import ledger

approve = Signal("approve", dict)


def _is(fault):
    return Path(os.environ[ledger.VARIABLE]).with_name(fault).exists()


@activity
async def ask_model(number: int) -> int:
    ledger.write(number, "model")
    return number


@activity(retry=Retry(attempts=2, first_delay=0, then=os.environ.get("THEN", "fail")))
async def pay(number: int) -> str:
    if _is("down"):
        raise ConnectionError("the provider is down")
    if _is("hanging"):
        await asyncio.Event().wait()
    ledger.write(number, "pay")
    return "paid"


@workflow(signals=[approve])
async def order(number: int) -> str:
    await ask_model(number)
    decision = await approve.receive(timeout="2 days")
    return await pay(number) if decision[os.environ.get("FIELD", "approved")] else "closed"

"""The workflows of the scenes in `scenes.py`. A worker with `RELEASE=2` has the changed code."""

import asyncio
import os
from pathlib import Path

from pydantic import BaseModel

from retoma import ActivityError, FatalError, Retry, Signal, activity, emit, sleep, uuid4, workflow
from tests.faults.chaos import ledger

RELEASE = "RELEASE"
# While a file of this name lies beside the ledger, the provider is down.
OUTAGE = "outage"
CHANGED = os.environ.get(RELEASE) == "2"

go = Signal("go")
verdict = Signal("verdict", str)


# A child that ends while its parent's row is locked


@workflow(signals=[go])
async def child() -> str:
    await go.receive()
    return "the child's result"


@workflow
async def parent(child_id: str) -> str:
    return await child.options(id=child_id)()


# An activity that kills its worker, beside others that have no attempt to spare


@activity(retry=Retry(attempts=2, first_delay=0))
async def harmless(number: int) -> None:
    ledger.write(number, "harmless")
    await asyncio.sleep(1)


@activity(retry=Retry(attempts=2, first_delay=0))
async def deadly(number: int) -> None:
    await asyncio.sleep(0.3)
    os._exit(1)


@workflow
async def errand(number: int, kills: bool) -> str:
    try:
        await (deadly if kills else harmless)(number)
    except ActivityError as error:
        return f"{error.type}: {error}"
    return "done"


# A token that one run takes after another


@workflow
async def approval(token: str) -> str | None:
    return await verdict.hook(token).receive()


# A tree that fails in an outage, and a customer whose runs keep starting others


@activity(retry=Retry(attempts=None))
async def call(number: int, step: str) -> str:
    ledger.write(number, step)
    if step == "charge" and (Path(os.environ[ledger.VARIABLE]).parent / OUTAGE).exists():
        raise FatalError("the provider is down")
    return step


@workflow
async def checkout(number: int) -> list[str]:
    return [await call(number, "quote"), await call(number, "charge")]


@workflow
async def sale(number: int) -> list[str]:
    return [await verdict.receive(), *await checkout(number)]


@workflow
async def account(secret: str, depth: int) -> None:
    for _ in range(4 * bool(depth)):
        await account.options(detached=True).start(secret, depth - 1)
        await emit(secret)
        await sleep(0.2)
    await verdict.receive(prompt=secret)


# A deploy that reorders two parameters, and adds a required field to a signal

if CHANGED:

    class Refund(BaseModel):
        cents: int
        currency: str

    @activity(retry=Retry(attempts=None, first_delay=0.5, backoff=1))
    async def pay(number: int, *, target: str, source: str) -> None:
        ledger.write(number, f"{source} pays {target}")

else:

    class Refund(BaseModel):
        cents: int

    @activity(retry=Retry(attempts=None, first_delay=0.5, backoff=1))
    async def pay(number: int, *, source: str, target: str) -> None:
        ledger.write(number, f"{source} pays {target}")
        raise ConnectionError("it is retried until the deploy")


refund = Signal("refund", Refund)


@activity(retry=Retry(attempts=None))
async def book(number: int, reference: str) -> None:
    ledger.write(number, f"books {reference}")


@workflow(signals=[refund])
async def transfer(number: int) -> tuple[str, list[int]]:
    refunds = []
    refund.on(lambda it: refunds.append(it.cents))
    await book(number, reference := str(uuid4()))
    await pay(number, source="buyer", target="seller")
    return reference, refunds

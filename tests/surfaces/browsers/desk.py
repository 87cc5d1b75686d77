"""A chat whose replies go as their message says, and wait until the test opens a gate."""

import asyncio

from retoma import (
    FatalError,
    Retry,
    Signal,
    Update,
    activity,
    activity_info,
    condition,
    emit,
    run_info,
    workflow,
)
from tests.support.waiting import until

SECRET = "password=hunter2"
opened: set[str] = set()
paid: list[int] = []

ask = Update("ask", str, str)
decision = Signal("decision", dict[str, bool])


async def gate(name):
    await until(lambda: name in opened, timeout=600)


@activity
async def say(text: str, then_wait: str = "") -> None:
    await emit(text)
    if then_wait:
        await gate(then_wait)
        await emit(" at last")


@activity(retry=Retry(first_delay=0.01))
async def stumble() -> None:
    if activity_info().attempt > 1:
        return await emit("right")
    await emit("wrong")
    await emit({"id": "lost", "name": "guess"}, "tools")
    await gate("stumble")
    raise ConnectionError(SECRET)


@activity
async def crash() -> None:
    await emit("doomed")
    raise FatalError(SECRET)


@activity
async def pay(cents: int) -> str:
    paid.append(cents)
    return "paid"


@activity
async def wait_for(name: str) -> None:
    await gate(name)


async def answer(text: str) -> str:
    if text == "quiet":
        await emit(SECRET, "audit")
        await emit({"debug": SECRET})
        return "only returned"
    await say("first")
    if text == "slow":
        await say("slow", "slow")
    elif text == "crash":
        await crash()
    elif text == "stumble":
        await emit({"id": "1", "name": "look", "input": {"order": 7}}, "tools")
        await emit({"id": "1", "output": [4200]}, "tools")

        async def beside():
            await wait_for("beside")
            await say("beside", "slow")

        await asyncio.gather(stumble(), beside())
    elif text in ("refund", "for staff"):
        allow = None if text == "refund" else ["ana"]
        hook = decision.hook(f"refund-{run_info().id}", allow=allow)
        await emit({"id": "1", "name": "pay", "input": 42, "approval": hook.token}, "tools")
        approved = (await hook.receive())["approved"]
        await emit({"id": "1", "approved": approved}, "tools")
        if approved:
            await emit({"id": "1", "output": await pay(42)}, "tools")
    return "not shown"


def validate(text: str) -> None:
    if text == "rude":
        raise ValueError(SECRET)


@workflow(updates=[ask])
async def chat(history: list[str]) -> None:
    ask.on(answer, validate=validate)
    await condition(lambda: False)

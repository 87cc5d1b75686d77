"""Workflows whose activities count their attempts."""

import asyncio
from collections import Counter, defaultdict

import retoma
from retoma import Query, Signal, activity, workflow

attempts = Counter()
gates = defaultdict(asyncio.Event)
go = Signal("go", str)
held = Query("held", str)


def reset():
    attempts.clear()
    gates.clear()


@activity
async def add_one(name: str, number: int) -> int:
    attempts[name, number] += 1
    return number + 1


@workflow
async def three_steps(name: str) -> int:
    return await add_one(name, await add_one(name, await add_one(name, 0)))


@activity
async def make(name: str, size: int) -> str:
    attempts[name] += 1
    return "x" * size


@activity
async def length(text: str) -> int:
    return len(text)


@workflow
async def makes(name: str, size: int) -> int:
    return len(await make(name, size))


@activity
async def make_at_gate(name: str, size: int) -> str:
    attempts[name] += 1
    await gates[name].wait()
    return "x" * size


@workflow
async def makes_later(name: str, size: int) -> int:
    return len(await make_at_gate(name, size))


@workflow
async def passes(size: int) -> int:
    return await length("y" * size)


@workflow(signals=[go])
async def keeps(text: str, size: int = 0) -> int:
    held.on(lambda: "z" * size)
    return len(text + await go.receive())


@activity
async def wait_at_gate(name: str) -> str:
    attempts[name] += 1
    await retoma.emit("before")
    await gates[name].wait()
    await retoma.emit("after")
    return name


@workflow
async def gated(name: str) -> str:
    return await wait_at_gate(name)


@activity
async def beat(size: int) -> None:
    while not gates["beats"].is_set():
        attempts["beats"] += 1
        retoma.heartbeat(f"{attempts['beats']} {'x' * size}")
        await asyncio.sleep(0.02)


@workflow
async def beats(size: int, count: int) -> None:
    await asyncio.gather(*(beat(size) for _ in range(count)))


@activity
async def fail_once(size: int) -> int:
    if (attempt := retoma.activity_info().attempt) == 1:
        retoma.heartbeat("x" * size)
        raise ConnectionError("try again")
    return attempt


@workflow
async def retried(size: int) -> int:
    return await fail_once(size)


@activity
async def emit_and_wait(size: int) -> None:
    try:
        await retoma.emit("x" * size)
        await gates["never"].wait()
    finally:
        gates["stopped"].set()


@workflow
async def emits(size: int) -> None:
    await emit_and_wait(size)

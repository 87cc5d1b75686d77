"""The benchmark's workflows on DBOS."""

import time

from dbos import DBOS

from .. import probe, texts

TWO_DAYS = 2 * 24 * 3600


@DBOS.step()
async def add_one(number: int) -> int:
    return number + 1


@DBOS.step()
async def read_clock() -> float:
    return time.time()


@DBOS.step(preemptible=True)
async def hang(leaf: str) -> None:
    await probe.hang(leaf)


@DBOS.workflow()
async def three_steps(number: int) -> int:
    for _ in range(3):
        number = await add_one(number)
    return number


@DBOS.workflow()
async def many_steps(steps: int) -> int:
    number = 0
    for _ in range(steps):
        number = await add_one(number)
    return number


@DBOS.workflow()
async def approval(number: int) -> int:
    return await add_one(number + await DBOS.recv_async("approve", timeout_seconds=TWO_DAYS))


@DBOS.workflow()
async def timer(due: float) -> list[float]:
    seconds = due - time.time()  # DBOS records the wake-up time itself.
    await DBOS.sleep_async(seconds)
    return [seconds, await read_clock()]


@DBOS.workflow()
async def parent(leaf: str) -> None:
    await child(leaf)


@DBOS.workflow()
async def child(leaf: str) -> None:
    await grandchild(leaf)


@DBOS.workflow()
async def grandchild(leaf: str) -> None:
    await hang(leaf)


@DBOS.step()
async def call_model(conversation: list[str]) -> str:
    return texts.reply_to(conversation)


@DBOS.step()
async def fetch(size: int) -> str:
    return texts.text(size)


@DBOS.step()
async def measure(document: str) -> int:
    return len(document)


@DBOS.workflow()
async def agent(turns: int) -> int:
    conversation = []
    for _ in range(turns):
        conversation.append(await call_model(conversation))
    return texts.count_right(conversation)


@DBOS.workflow()
async def document(size: int) -> int:
    return await measure(await fetch(size))

"""Doing first what the other side waits for."""

from asyncio import sleep

# From a message to its answer, work passes through at most this many callbacks in a row.
_HOPS = 3


async def after_the_work() -> None:
    """Call before asking gRPC for the next message, which costs as much as handling the last.

    The asking then happens while the other side is busy with the answer.
    """
    for _ in range(_HOPS):
        await sleep(0)

"""Doing first what the other side waits for."""

from asyncio import sleep

# From a message to its answer, work passes through at most this many callbacks in a row.
_HOPS = 3
_LITTLE_WORK = 8


async def after_the_work(pieces: int = 0) -> None:
    """Call before asking gRPC for the next message, which costs as much as handling the last.

    The asking then happens while the other side is busy with the answer. With many pieces of work
    in hand, reading must not fall behind, and this does not wait.
    """
    for _ in range(_HOPS if pieces <= _LITTLE_WORK else 0):
        await sleep(0)

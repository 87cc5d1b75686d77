"""Yields to the event loop, so that replies go out before the next gRPC read."""

from asyncio import sleep

# From a message to its answer, work passes through at most this many callbacks in a row.
_HOPS = 3
_LITTLE_WORK = 8


async def after_the_work(pieces: int = 0) -> None:
    """Let pending work run before the next gRPC read, which costs as much as handling a message.

    The asking then happens while the other side is busy with the answer. With many pieces of work
    in hand, reading must not fall behind, and this does not wait.
    """
    for _ in range(_HOPS if pieces <= _LITTLE_WORK else 0):
        await sleep(0)

"""Reads a run's stream, and resumes it after a broken connection."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass
from itertools import count
from typing import Any, Generic, TypeVar

from retoma._client.connection import Backoff, Connection
from retoma._payloads.codec import Codec
from retoma._payloads.wire import body_of
from retoma._shared.errors import InvalidArgument, Unavailable
from retoma._shared.methods import METHODS
from retoma.v1 import history_pb2 as history
from retoma.v1.run_service_pb2 import ReplyStreamRequest, StreamPage, StreamRequest

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Chunk(Generic[T]):
    """Holds one value of a run's stream, or a reset that withdraws earlier values."""

    # Pass it as `after=` to go on from here.
    offset: int
    # None in a reset.
    value: T
    # `"workflow"`, or a name for the one attempt that emitted it.
    source: str
    # Withdraws every earlier chunk of this `source`.
    reset: bool = False


def chunk_of(chunk: history.Chunk, codec: Codec, run_id: str) -> Chunk[Any]:
    what = f"chunk {chunk.offset} of run {run_id!r}"
    value = None if chunk.reset else codec.decode(body_of(chunk.value), what)
    return Chunk(chunk.offset, value, chunk.source, chunk.reset)


def checked_offset(after: object) -> int:
    if after is None:
        return 0
    if not isinstance(after, int) or not 0 <= after < 2**63:
        raise InvalidArgument(f"after is {after!r:.40}: give a chunk's offset, as a number")
    return after


async def pages_of(
    connection: Connection, method: str, request: StreamRequest | ReplyStreamRequest
) -> AsyncGenerator[Any, None]:
    """Yield a stream's pages, up to the one with the outcome.

    After an outage, it goes on from its last chunk.
    """
    tries = count()

    async def connect() -> AsyncGenerator[bytes, None]:
        if isinstance(request, StreamRequest):
            request.retries = next(tries)
        pages = connection.stream(method, request)
        first = await anext(pages)  # it has no chunks, and says that the run is there
        if isinstance(request, StreamRequest):
            request.execution, request.follow_reuse = StreamPage.FromString(first).execution, False
        return pages

    while True:
        async with aclosing(await connection.repeat(connect, forever=True)) as pages:
            try:
                async for body in pages:
                    yield (page := METHODS[method].response.FromString(body))
                    if page.HasField("outcome"):
                        return
                    request.after = page.chunks[-1].offset if page.chunks else request.after
            except Unavailable:
                pass
        await Backoff().wait()

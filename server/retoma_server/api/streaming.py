"""Serves the Stream call, which sends a run's chunks as they commit, and then its outcome."""

import asyncio
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from math import inf
from typing import TypeVar

from retoma.v1.history_pb2 import Chunk
from retoma.v1.run_service_pb2 import StreamPage, StreamRequest
from retoma_server.api import executions, waiting
from retoma_server.api.caller import Caller
from retoma_server.api.checks import Checks
from retoma_server.engine.engine import Engine

T = TypeVar("T")


class Streaming:
    """Follows one of a run's streams for a caller, from the offset that the caller gives."""

    def __init__(self, engine: Engine, checks: Checks) -> None:
        self._engine = engine
        self._checks = checks

    async def stream(
        self, caller: Caller, request: StreamRequest
    ) -> AsyncGenerator[StreamPage, None]:
        engine, checks = self._engine, self._checks
        name = checks.name(request.name or "default", "the stream's name")
        after = checks.offset(request.after)
        latest = await engine.find(caller.namespace, checks.name(request.id, "the run's id"))
        key = await executions.key_of(engine, caller.namespace, request, latest)
        is_restart = bool(await executions.predecessor_of(engine, key))
        first_page = StreamPage(execution=key.hex(), is_restart=is_restart)
        ending = asyncio.create_task(
            waiting.outcome(engine, key)
            if request.observe
            else waiting.outcome_for(engine, key, caller, request)
        )
        pages = chunks_until(
            engine, key, after, ending, lambda it: request.all or it.stream == name
        )
        async with aclosing(pages):
            async for chunks in pages:
                yield StreamPage(chunks=chunks) if chunks else first_page
        yield StreamPage(outcome=ending.result())


async def chunks_until(
    engine: Engine,
    key: bytes,
    after: int,
    ending: "asyncio.Task[T]",
    is_wanted: Callable[[Chunk], bool],
    last_offset: Callable[[T], float] = lambda _: inf,
) -> AsyncGenerator[list[Chunk], None]:
    """Yield an empty page, and then a run's chunks until `ending` is done, which this then owns.

    `last_offset` says from its result where the chunks end, in a run that goes on emitting.
    """
    try:
        with engine.streams.follow(key, after) as follower:
            yield []
            ending.add_done_callback(lambda _: follower.fall_behind())
            while True:
                # Whatever was committed before the ending is read after it is known.
                last = inf
                if ended := ending.done():
                    last = last if ending.exception() else last_offset(ending.result())
                    if after >= last:
                        return
                    follower.fall_behind()
                if chunks := await follower.take():
                    after = chunks[-1].offset
                    if wanted := [it for it in chunks if it.offset <= last and is_wanted(it)]:
                        yield wanted
                elif ended:
                    return
                else:
                    await follower.wait()
    finally:
        if not ending.cancel() and not ending.cancelled():
            ending.exception()  # nobody may be left to hear of it

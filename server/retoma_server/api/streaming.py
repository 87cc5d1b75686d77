"""Serves the Stream call, which sends a run's chunks as they commit, and then its outcome."""

import asyncio
from collections.abc import AsyncGenerator

from retoma._shared.errors import InvalidArgument
from retoma.v1.run_service_pb2 import StreamPage, StreamRequest
from retoma_server.api import waiting
from retoma_server.api.caller import Caller
from retoma_server.api.checks import Checks
from retoma_server.engine.engine import Engine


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
        if request.after < 0:
            raise InvalidArgument(f"after is {request.after}: give a chunk's offset, or zero")
        key = (await engine.find(caller.namespace, checks.name(request.id, "the run's id"))).key
        with engine.streams.follow(key, request.after) as follower:
            ending = asyncio.create_task(
                waiting.outcome(engine, key)
                if request.observe
                else waiting.outcome_for(engine, key, caller, request)
            )
            try:
                yield StreamPage()
                ending.add_done_callback(lambda _: follower.fall_behind())
                while True:
                    # Whatever was committed before the ending is read after it is known.
                    if ended := ending.done():
                        follower.fall_behind()
                    if chunks := await follower.take():
                        if wanted := [it for it in chunks if request.all or it.stream == name]:
                            yield StreamPage(chunks=wanted)
                    elif ended:
                        break
                    else:
                        await follower.wait()
                yield StreamPage(outcome=ending.result())
            finally:
                if not ending.cancel() and not ending.cancelled():
                    ending.exception()  # nobody is left to hear of it

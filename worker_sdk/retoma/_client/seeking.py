"""Looks behind a balancer for a server that has workers.

A run costs less where its worker polls: any other server queues it, and reads its outcome back.
"""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from time import monotonic

from retoma._client.call_stream import CallStream
from retoma._shared.errors import RetomaError
from retoma._shared.methods import PING

# A client that makes fewer calls than this would gain less than the search costs.
_CALLS_BEFORE = 4
_STREAMS = 8
_SEARCH_SECONDS = 5.0
# The pause between two searches doubles while they fail, since there may be no balancer.
_SHORTEST_PAUSE, _LONGEST_PAUSE = 1.0, 300.0


class Seeker:
    """Opens streams in the background until one reaches a server with workers."""

    def __init__(
        self, open_stream: Callable[[], CallStream], found: Callable[[CallStream], None]
    ) -> None:
        self._open_stream = open_stream
        self._found = found
        self._calls = 0
        self._pause = _SHORTEST_PAUSE
        self._not_before = 0.0
        self._search: asyncio.Task[None] | None = None

    def note_call(self) -> None:
        """Count a call to a server that has no workers, and search if it is time to."""
        self._calls += 1
        if self._calls >= _CALLS_BEFORE and monotonic() >= self._not_before:
            self._calls, self._not_before = 0, monotonic() + _SEARCH_SECONDS + self._pause
            self._search = asyncio.create_task(self._seek())

    async def stop(self) -> None:
        search, self._search = self._search, None
        if search is not None and search.get_loop() is asyncio.get_running_loop():
            search.cancel()
            await asyncio.wait([search])

    async def _seek(self) -> None:
        # All stay open to the end, or a balancer that picks the least busy would repeat its choice.
        streams: list[CallStream] = []
        self._pause = min(2 * self._pause, _LONGEST_PAUSE)
        try:
            with suppress(RetomaError, TimeoutError):
                async with asyncio.timeout(_SEARCH_SECONDS):
                    while len(streams) < _STREAMS:
                        streams.append(stream := self._open_stream())
                        await stream.call(PING, b"")
                        if not stream.workers_are_elsewhere:
                            self._pause = _SHORTEST_PAUSE
                            self._found(streams.pop())
                            break
        finally:
            self._not_before = monotonic() + self._pause
            for stream in streams:
                stream.end(RetomaError("the stream was not needed"))

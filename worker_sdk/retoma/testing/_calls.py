"""Watches the server's API for calls in progress, and for callers who wait for a run."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any

from retoma._shared.errors import RetomaError
from retoma._shared.methods import METHODS
from retoma_server.api.caller import Caller
from retoma_server.api.router import Api
from retoma_server.engine.engine import Engine

_WAITS = frozenset({"Execute", "Result", "Update", "ReplyResult"})
# A worker makes these whether or not anything happens.
_ROUTINE = frozenset({"Poll", "Renew"})


@dataclass(eq=False)
class Wait:
    """Stands for a caller who waits for a result, or for a stream's next chunk."""

    interruption: asyncio.Timeout
    skips: int = 0
    # Those of the skips at which nothing but a schedule was due.
    firings: int = 0
    reason: str = ""

    def fail(self, reason: str) -> None:
        if not self.reason:
            self.reason = reason
            self.interruption.reschedule(0)


class WatchedApi(Api):
    """Serves the API, and counts its calls so that the environment knows when to skip time."""

    def __init__(self, engine: Engine) -> None:
        super().__init__(engine)
        self.waits: list[Wait] = []
        self.waited_for = asyncio.Event()
        # Calls that will end by themselves.
        self.busy = 0
        # Rises whenever a call begins or ends.
        self.moves = 0

    def call(self, method: str, caller: Caller, request: Any) -> Any:
        call = super().call(method, caller, request)
        if METHODS[method].streams_back:
            return self._stream(call)
        if method in _ROUTINE:
            return call
        return self._wait(call) if method in _WAITS else self._serve(call)

    async def _serve(self, call: Awaitable[Any]) -> Any:
        self.busy += 1
        try:
            return await call
        finally:
            self.busy -= 1
            self.moves += 1

    async def _wait(self, call: Awaitable[Any]) -> Any:
        wait = Wait(asyncio.timeout(None))
        self.waits.append(wait)
        self.waited_for.set()
        self.moves += 1
        try:
            async with wait.interruption:
                return await call
        except TimeoutError:
            if not wait.reason:
                raise
            raise RetomaError(wait.reason) from None
        finally:
            self.waits.remove(wait)
            self.moves += 1

    async def _stream(self, pages: AsyncGenerator[Any, None]) -> AsyncGenerator[Any, None]:
        async with aclosing(pages):
            while (page := await self._wait(anext(pages, None))) is not None:
                yield page

"""Defines a transport that calls a server's `Api` in the same event loop."""

import asyncio
from collections.abc import Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from retoma._client.transport import Duplex
from retoma._shared.errors import DeadlineExceeded, RetomaError, Unavailable
from retoma_server.api.caller import Caller
from retoma_server.api.channels import Channel, as_refusal
from retoma_server.api.router import Api


class LocalTransport:
    """Calls the API directly. It copies messages, so that the two ends share nothing."""

    def __init__(self, api: Api, caller: Caller) -> None:
        self._api = api
        self._caller = caller
        self._loop = asyncio.get_running_loop()
        self._limits: set[asyncio.Timeout] = set()

    async def call(self, method: str, request: Any, timeout: float | None) -> Any:
        self._check_loop()
        caller = replace(self._caller, timeout=timeout)
        limit = asyncio.timeout(timeout)
        try:
            async with limit:
                self._limits.add(limit)
                with _refusing():
                    return _copy(await self._api.call(method, caller, _copy(request)))
        except TimeoutError as error:
            raise DeadlineExceeded(str(error) or f"{method} was not answered in time") from None
        finally:
            self._limits.discard(limit)

    def call_blocking(self, method: str, request: Any, timeout: float) -> Any:
        reply = asyncio.run_coroutine_threadsafe(self.call(method, request, timeout), self._loop)
        try:
            return reply.result(timeout)
        except (TimeoutError, CancelledError):
            raise Unavailable("the event loop is blocked, or has stopped") from None

    def duplex(self, method: str) -> Duplex:
        self._check_loop()
        return _LocalDuplex(self._api.open(method, self._caller), self._caller)

    async def close(self) -> None:
        """End the calls that still wait."""
        for limit in self._limits:
            if not limit.expired():
                limit.reschedule(self._loop.time())

    def _check_loop(self) -> None:
        if asyncio.get_running_loop() is not self._loop:
            raise RetomaError(
                "this Environment was entered in another event loop: enter it in the test itself, "
                "or in a fixture that shares the test's loop"
            )


class _LocalDuplex:
    """Carries a two-way stream to the API in the same event loop."""

    def __init__(self, channel: Channel[Any], caller: Caller) -> None:
        self._channel = channel
        self._caller = caller

    async def write(self, message: Any) -> None:
        self._channel.take(self._caller, _copy(message))

    async def read(self) -> Any:
        return _copy(await self._channel.next())

    def close(self) -> None:
        self._channel.close()


@contextmanager
def _refusing() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise as_refusal(error) from None


def _copy(message: Any) -> Any:
    return type(message).FromString(message.SerializeToString())

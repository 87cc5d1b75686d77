"""Defines `Environment`, which runs a server and a worker inside a test."""

import asyncio
from collections.abc import Callable, Mapping
from contextlib import AsyncExitStack
from datetime import UTC, datetime
from math import inf
from typing import Any, Self

from retoma._client.client import Client
from retoma._shared.durations import Duration, seconds
from retoma._shared.errors import RetomaError
from retoma._shared.names import check_name
from retoma._worker.worker import Worker
from retoma.testing import _fakes
from retoma.testing._calls import WatchedApi
from retoma.testing._time import TimeSkipper
from retoma.testing._transport import LocalTransport
from retoma_server.api.caller import Caller
from retoma_server.engine.config import Config
from retoma_server.engine.engine import Engine
from retoma_server.store.memory import MemoryStore

# A pause at a breakpoint costs no turn.
_CONFIG = Config(turn_timeout=inf)


class Environment:
    """Runs a server and a worker for these modules and functions, with no database or network.

    `replace` maps activities, workflows and resources to fakes. Awaiting a result or a stream
    skips the time in which nothing happens. If nothing is due either, the wait fails after
    `patience` of real time.
    """

    def __init__(
        self,
        *sources: object,
        replace: Mapping[Any, Callable[..., Any]] | None = None,
        patience: Duration = 10,
    ) -> None:
        self._fakes = dict(replace or {})
        self._sources = (*sources, *map(_fakes.check_replaceable, self._fakes))
        self._patience = seconds(patience, "patience")
        self._stack: AsyncExitStack | None = None

    async def __aenter__(self) -> Self:
        if self._stack is not None:
            raise RetomaError("this Environment is entered already: make another")
        self._stack = AsyncExitStack()
        try:
            await self._start(self._stack)
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        stack, self._stack = self._stack, None
        if stack is not None:
            await stack.aclose()

    @property
    def client(self) -> Client:
        """Return a client of this environment's server."""
        self._check_entered()
        return self._client

    def client_as(self, name: str) -> Client:
        """Return a client whose token has this name, as a hook's `allow` and `sender` see it."""
        return self._connect(Caller(name=check_name(name, "the client's name")))

    def now(self) -> datetime:
        """Return the time that runs see, in UTC."""
        self._check_entered()
        return datetime.fromtimestamp(self._store.clock.now(), UTC)

    async def settle(self) -> None:
        """Wait until every run has ended, or waits for a time or a caller. No time is skipped."""
        self._check_entered()
        await self._time.settle()

    async def advance(self, duration: Duration) -> None:
        """Skip this much time. Timers fire in order, and the runs settle after each."""
        self._check_entered()
        await self._time.advance(seconds(duration, "advance's duration"))

    async def _start(self, stack: AsyncExitStack) -> None:
        store = self._store = MemoryStore()
        engine = Engine(store, _CONFIG, store.clock)
        api = self._api = WatchedApi(engine)
        stack.push_async_callback(engine.stop)
        await engine.start()

        self._clients = await stack.enter_async_context(AsyncExitStack())
        self._client = self._connect(Caller())
        worker = Worker(self._connect(Caller()), *self._sources, build="test", grace=0, verify=True)
        worker._clock = store.clock
        for real, fake in self._fakes.items():
            _fakes.install(worker._registry, real, fake)
        await stack.enter_async_context(worker)

        def worker_idle() -> bool:
            if worker._serving.done():
                raise RetomaError("the worker has stopped") from worker._serving.exception()
            session = worker._session
            return session is not None and session.idle and session.id in engine.dispatcher.sessions

        self._time = TimeSkipper(store, api, worker_idle, self._patience)
        skipping = asyncio.create_task(self._serve_waits())
        stack.push_async_callback(asyncio.wait, [skipping])
        stack.callback(skipping.cancel)

    async def _serve_waits(self) -> None:
        while True:
            try:
                await self._time.serve_waits()
            except Exception as error:
                for wait in self._api.waits:
                    wait.fail(f"the Environment has failed: {error!r}")

    def _connect(self, caller: Caller) -> Client:
        self._check_entered()
        client = Client._over(LocalTransport(self._api, caller))
        self._clients.push_async_callback(client.close)
        return client

    def _check_entered(self) -> None:
        if self._stack is None:
            raise RetomaError("this Environment is not running: use it inside `async with`")

"""Holds the parts of a server that every service and every API call is built on."""

import asyncio
import os
import socket
from collections.abc import Awaitable, Callable
from math import inf
from secrets import token_hex
from typing import TypeVar, cast

from retoma._shared.clock import Clock
from retoma._shared.errors import Overloaded, RetomaError, RunNotFound, Unavailable
from retoma_server.core.decision import Operation
from retoma_server.engine.cache import RunCache
from retoma_server.engine.catalog import Catalog
from retoma_server.engine.committer import Committer
from retoma_server.engine.config import Config
from retoma_server.engine.contention import Contention
from retoma_server.engine.database_errors import DatabaseErrors
from retoma_server.engine.dispatch import Dispatcher
from retoma_server.engine.effects import Effects
from retoma_server.engine.hints import HintSender
from retoma_server.engine.jobs import Job
from retoma_server.engine.membership import Membership
from retoma_server.engine.metrics import Metrics
from retoma_server.engine.service import Service
from retoma_server.engine.tasks import Tasks
from retoma_server.engine.world import ServerWorld
from retoma_server.store.base import Found, Store

T = TypeVar("T")

STOPPING = "the server is shutting down: call another, or try again shortly"
CUT_OFF = "the server has lost its database: call another, or try again shortly"

# However short the retention, a call that is repeated within a day is still known as a repeat.
KEYS_LAST_AT_LEAST = 24 * 3600.0


class Runtime:
    """Holds the store, the commit loop and the workers, and applies operations to runs."""

    def __init__(self, store: Store, config: Config, clock: Clock) -> None:
        self.store = store
        self.config = config
        self.limits = config.limits
        # For how long ended runs are kept. The service that deletes them sets this.
        self.retention = inf
        self.clock = clock
        self.id = f"{socket.gethostname()}-{os.getpid()}-{token_hex(4)}"
        self.tasks = Tasks()
        self.metrics = Metrics()
        self.database_errors = DatabaseErrors(self.metrics)
        self.cache = RunCache(config.cache_size)
        self.catalog = Catalog(store.members)
        self.membership = Membership(store.members, clock, config, self.id)
        self.hints = HintSender(store, self.membership)
        self.dispatcher = Dispatcher(store, clock, self.membership, self.hints)
        self.services: list[Service] = [self.dispatcher]
        self.effects = Effects(self.dispatcher, self.hints, self.metrics)
        self.effects.tell(self.dispatcher)
        self.contention = Contention()
        world = ServerWorld(
            config, clock, self.membership, self.dispatcher, self.contention, self.catalog
        )
        self.new_key = world.new_key
        self.committer = Committer(store, clock, self.cache, world, self.effects)
        # A stopping server's callers have not left: they are about to call another.
        self.stopping = False
        # The last heartbeat did not reach the database.
        self.outage = False

    @property
    def keys_last(self) -> float:
        """For how many seconds a dedupe key is kept."""
        return max(self.retention, KEYS_LAST_AT_LEAST)

    def apply(
        self,
        key: bytes,
        operation: Operation[T],
        *,
        namespace: str = "",
        size: int = 0,
        may_speculate: bool = False,
    ) -> "asyncio.Future[T]":
        """Apply an operation to a run. The future resolves once the decision is committed.

        Cancelling the wait does not stop it.
        """
        job = Job(key, operation, namespace=namespace, size=size, may_speculate=may_speculate)
        return cast("asyncio.Future[T]", self.committer.apply(job))

    def check_staying(self) -> None:
        if self.stopping:
            raise Unavailable(STOPPING)

    @property
    def cut_off(self) -> bool:
        """Return whether this server has lost the database, while others may still have it."""
        return self.outage and bool(self.membership.peers)

    def check_connected(self) -> None:
        if self.cut_off:
            raise Unavailable(CUT_OFF)

    def admit(self) -> None:
        """Refuse new work while too much waits. Work that finishes runs is never refused."""
        self.check_staying()
        if self.committer.backlog >= self.config.max_backlog:
            self.metrics.overloaded.inc()
            raise Overloaded(
                f"the server has {self.committer.backlog:,} commands waiting, and admits "
                f"{self.config.max_backlog:,}: try again shortly"
            )

    async def find(self, namespace: str, run_id: str) -> Found:
        found = await self.store.runs.find(namespace, run_id)
        if found is None:
            raise RunNotFound(f"no run has the id {run_id!r}: `retoma runs` lists those there are")
        return found

    async def by_id(self, namespace: str, run_id: str, act: Callable[[Found], Awaitable[T]]) -> T:
        """Find a run by its id and call `act` on it, without a read if the run is cached.

        The run may have been restarted since it was found, or deleted and its id used again. Then
        `act` is refused, having changed nothing, and is called on the run that now has the id. A
        cached run that another server has restarted would refuse nothing, so beside other servers
        the id is always read.
        """
        cached = None if self.membership.was_shared else self.cache.find(namespace, run_id)
        found = cached or await self.find(namespace, run_id)
        while True:
            try:
                return await act(tried := found)
            except Unavailable:
                raise
            except RetomaError:
                if (found := await self.find(namespace, run_id)).key == tried.key:
                    raise
            self.cache.drop(tried.key)

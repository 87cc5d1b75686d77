"""Renews a server's lease, listens to other servers, and prompts its services."""

import asyncio

from retoma._shared.errors import Unavailable
from retoma.v1.storage_pb2 import Hints
from retoma_server.engine.runtime import Runtime
from retoma_server.engine.service import Occasion
from retoma_server.engine.tasks import log

# How often to look for other servers' work when their hints cannot be heard.
_FALLBACK_POLL = 0.1


class Heartbeat:
    """Keeps this server a member, and tells the services of all that other servers do."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._refreshing = asyncio.Lock()
        # Whether other servers' hints can be heard.
        self.listening = False

    async def start(self) -> None:
        runtime = self._runtime
        self._refresh_soon = runtime.tasks.when(self.refresh)
        await runtime.catalog.refresh()
        await self._renew()
        runtime.hints.send(Hints(members=True))
        runtime.tasks.every(runtime.config.heartbeat, self._renew)
        # Apart from the renewal, so that a slow one holds up no service.
        runtime.tasks.every(runtime.config.heartbeat, self._prompt_services)
        runtime.tasks.every(runtime.config.heartbeat, self._poll_while_not_listening)

    async def refresh(self, *, definitions: bool = False) -> None:
        """Learn who is there and, if that has changed or with `definitions`, what is registered."""
        membership = self._runtime.membership
        async with self._refreshing:
            await membership.heartbeat()
            self.rescan(Occasion.MEMBERSHIP)
            if membership.workers_changed or definitions:
                await self._runtime.catalog.refresh(membership.workers.values())
                membership.workers_changed = False

    def rescan(self, occasion: Occasion) -> None:
        for service in self._runtime.services:
            service.rescan(occasion)

    async def _prompt_services(self) -> None:
        self.rescan(Occasion.HEARTBEAT)

    async def _renew(self) -> None:
        runtime = self._runtime
        try:
            await self.refresh()
        except Unavailable as error:
            if not runtime.outage:
                log.warning("lost the database", reason=str(error))
            runtime.outage = True
            raise
        if runtime.outage:
            log.info("the database is back")
            runtime.dispatcher.rewind()
        runtime.outage = False
        self.listening = runtime.dispatcher.hinted = await runtime.store.listen(self._hear)

    async def _poll_while_not_listening(self) -> None:
        runtime = self._runtime
        while runtime.membership.peers and not self.listening and not runtime.outage:
            self.rescan(Occasion.POLL_FALLBACK)
            await asyncio.sleep(_FALLBACK_POLL)

    def _hear(self, body: bytes) -> None:
        hints = Hints.FromString(body)
        if hints.server == self._runtime.id:
            return
        if hints.members:
            self._refresh_soon()
        for service in self._runtime.services:
            service.on_hint(hints)

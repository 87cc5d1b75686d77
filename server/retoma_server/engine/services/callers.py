"""Keeps the store's record of attached callers in line with who really waits here."""

import asyncio

from retoma._shared.errors import Unavailable
from retoma_server.core.attachments import Attach, Detach
from retoma_server.engine.jobs import Job
from retoma_server.engine.runtime import Runtime
from retoma_server.engine.service import Occasion, Service

_AUDIT_HEARTBEATS = 10


class Callers(Service):
    """Attaches waiting callers again after a lost lease, and detaches those who have gone."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        # The callers who wait here for runs that care, by call number.
        self.attached: dict[int, tuple[bytes, Attach]] = {}

    def start(self) -> None:
        pause = _AUDIT_HEARTBEATS * self._runtime.config.heartbeat
        self._runtime.tasks.every(pause, self._detach_the_gone)

    def rescan(self, occasion: Occasion) -> None:
        membership = self._runtime.membership
        if occasion is Occasion.MEMBERSHIP and membership.revived:
            membership.revived = False
            for key, attach in self.attached.values():
                self._runtime.committer.submit(Job(key, attach, self._attached_again))

    def _attached_again(self, result: object) -> None:
        self._runtime.membership.revived |= isinstance(result, Unavailable)

    async def _detach_the_gone(self) -> None:
        """Undo commits that were given up for lost, and stored a caller after it had left."""
        runtime = self._runtime
        held = await runtime.store.runs.held_by(runtime.id)
        gone = [row for row in held if row.claim not in self.attached]
        await asyncio.sleep(0)  # a hang-up of this moment goes first, and gets no time to return
        for row in gone if not runtime.stopping else ():
            runtime.committer.submit(Job(row.run, Detach(row.step, row.claim, lost=True)))

"""Hands on the work of workers and servers whose lease has ended."""

import asyncio

from retoma.v1.worker_service_pb2 import WorkerInfo
from retoma_server.core.leases import TakeBack
from retoma_server.core.suspects import QUIET_SECONDS, Death
from retoma_server.engine.jobs import Job
from retoma_server.engine.membership import version_of
from retoma_server.engine.runtime import Runtime
from retoma_server.engine.service import Occasion, Service
from retoma_server.engine.tasks import log
from retoma_server.store.base import Holding, Member

# An ended member is swept for this many leases: a server that has not heard may still give it work.
_SWEPT_LEASES = 5


class Takeover(Service):
    """Takes back what ended members hold, and names the work that is found to kill workers."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._store = runtime.store
        self._clock = runtime.clock
        self._lease = runtime.config.lease
        self._membership = runtime.membership
        self._dispatcher = runtime.dispatcher
        self._committer = runtime.committer
        self._metrics = runtime.metrics

    def start(self) -> None:
        self._sweep_soon = self._runtime.tasks.when(self._sweep)

    def rescan(self, occasion: Occasion) -> None:
        if occasion is Occasion.MEMBERSHIP and self._membership.ended:
            self._sweep_soon()

    async def _sweep(self) -> None:
        swept = [member for member in self._membership.ended if await self.take_back(member)]
        long_ago = self._clock.now() - _SWEPT_LEASES * self._lease
        if old := [member.id for member in swept if member.expires_at < long_ago]:
            await self._store.members.forget(old)

    async def take_back(self, member: Member) -> bool:
        """Hand on an ended member's work. Returns True if it had none left."""
        self._dispatcher.close(member.id)
        if not (held := await self._store.runs.held_by(member.id)):
            return True
        death = None if member.graceful else await self._death_of(member, held)
        self._metrics.leases_lost.inc(0 if member.graceful else len(held))
        jobs = [Job(row.run, TakeBack(member.id, row.step, member.graceful, death)) for row in held]
        # What fails here is still held, and is found by the next sweep.
        results = await asyncio.gather(*map(self._committer.apply, jobs), return_exceptions=True)
        for verdict in results:
            if isinstance(verdict, str):
                self._metrics.culprits.inc()
                log.error("found what kills workers", worker=member.id, culprit=verdict)
        return False

    async def _death_of(self, member: Member, held: list[Holding]) -> Death:
        info = (await self._store.members.infos([member.id])).get(member.id, b"")
        latest = max(row.since for row in held)
        return Death(
            # It renews six times in a lease, but may be well late with that on a busy machine.
            at=member.expires_at - self._lease / 2,
            held=len(held),
            recent=sum(row.since > latest - QUIET_SECONDS for row in held),
            code=version_of(WorkerInfo.FromString(info)),
        )
